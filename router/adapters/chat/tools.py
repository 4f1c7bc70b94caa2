"""The tools of a Chat Completions request, which editors such as Cursor spell as any of the three APIs does.

{"type": "function", "function": {"name": "ls", "parameters": ...}}     Chat Completions
{"type": "function", "name": "ls", "parameters": ...}                   Responses
{"name": "ls", "input_schema": ...}                                     Messages
"""

from msgspec.structs import replace

from thinkroute.router.adapters.exchange import Callee
from thinkroute.router.adapters.fields import REQUIRED, Unreadable, type_of, typed
from thinkroute.router.adapters.messages.reader import MODES, read_choice, read_tool
from thinkroute.router.adapters.toolbox import Toolbox
from thinkroute.router.adapters.tools import Mode, OfferedTools, offer
from thinkroute.schemas import Tool
from thinkroute.schemas.wire import messages
from thinkroute.schemas.wire.common import Json


class ChatToolbox(Toolbox):
    default_type = "function"
    parallel_calls = True
    """False once a `tool_choice` of Messages has ruled them out."""

    def choose(self, choice: Mode | Json) -> OfferedTools:
        if not isinstance(choice, dict) or type_of(choice, "tool_choice", self.default_type) not in MODES:
            return super().choose(choice)
        asked = typed(choice, messages.ToolChoice, "tool_choice")
        self.parallel_calls = not asked.disable_parallel_tool_use
        return offer(tuple(self._tools.values()), *read_choice(asked))

    def _is_left_out(self, kind: str) -> bool:
        # A response shows that its web search was left out. A chat reply can't, so the tool is refused.
        return False

    def _fields(self, kind: str, entry: Json, at: str) -> tuple[object, str]:
        if entry.get(kind) is not None:
            return entry[kind], f"{at}.{kind}"
        if "name" in entry or "tools" in entry:
            return entry, at
        raise Unreadable(f"{at}.{kind}", REQUIRED)

    def _read(self, kind: str, entry: Json, at: str, namespace: str | None) -> tuple[Tool, Callee]:
        if kind in ("function", "custom") and entry.get("input_schema") is not None and kind not in entry:
            tool = read_tool("custom", entry, at)
            return tool, Callee(tool.name, namespace)
        tool, callee = super()._read(kind, entry, at, namespace)
        # Gateways that translate from Responses leave `strict` beside `function`.
        if kind == "function" and entry.get("strict") is True:
            tool = replace(tool, strict=True)
        return tool, callee

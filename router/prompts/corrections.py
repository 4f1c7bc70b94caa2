"""Corrects a chat template that writes results or tools otherwise than its model was trained to read them.

The dialect says what the model expects, and a trial at start says whether this template has the fault. So
a template that has been mended, or that has a format of its own, is left as it is.
"""

import secrets
from collections.abc import Callable, Sequence
from typing import TypeAlias

from thinkroute.actors.parser.lexicon import markers_of
from thinkroute.router.prompts.typescript import declare
from thinkroute.schemas import Dialect, Message, PastCall, Tool

RenderTools: TypeAlias = Callable[[Sequence[Tool]], str]
"""Renders one conversation with the given tools."""

_RESULT = "Qresult"
_FIELDS = {f"Qfield{number}": {"type": "string"} for number in range(8)}
_ROWS = {"type": "array", "items": {"type": "object", "properties": _FIELDS}}
_TOOL = Tool(name="add", description="Adds.", parameters={"type": "object", "properties": {"rows": _ROWS}})

TOOL_LOOP = (
    Message(role="user", content="Hello"),
    Message(role="assistant", tool_calls=(PastCall(id="call00001", name="add", arguments="{}"),)),
    Message(role="tool", content=_RESULT, tool_call_id="call00001"),
)
"""The conversation that `render` must write for `quotes_results` and `abridges_types`."""


def quotes_results(render: RenderTools, dialect: Dialect) -> bool:
    """Whether the template writes a result as a JSON string, alone between two markers.

    A result inside a larger JSON value needs its quotes.
    """
    before, _, after = render([_TOOL]).partition(f'"{_RESULT}"')
    markers = markers_of(dialect)
    return before.endswith(markers) and after.startswith(markers)


def abridges_types(render: RenderTools) -> bool:
    """Whether the template declares tools in our notation, but leaves fields out, as by writing `any[]`."""
    own = render([_TOOL])
    return any(field not in own for field in _FIELDS) and with_our_declarations(render, [_TOOL]) is not None


def with_our_declarations(render: RenderTools, tools: Sequence[Tool]) -> str | None:
    """The prompt with `declare`'s text for each tool, or `None` if the template writes one in another way.

    The template gets a blank for each tool: its name, a random description and no parameters. It frames the
    blanks as it would the tools, and each is then replaced. No client can guess a blank and type it.
    Nothing in a declaration is marked, so all of it is encoded as text.
    """
    secret = secrets.token_hex(16)
    blanks = [Tool(name=tool.name, description=secret, parameters={}) for tool in tools]
    text = render(blanks)
    if text.count(secret) != len(tools):
        return None
    parts: list[str] = []
    done = 0
    for tool, blank in zip(tools, map(declare, blanks), strict=True):
        if (start := text.find(blank, done)) < 0:
            return None
        parts += text[done:start], declare(tool)
        done = start + len(blank)
    return "".join([*parts, text[done:]])

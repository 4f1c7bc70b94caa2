"""Second tries: how to change a request's body when an upstream refuses something that it can do without.

Each function returns the changed body, or `None` if the refusal stands. There is no I/O here, and no memory,
so one request's refusal never changes another request.
"""

import re

from thinkroute.router.engines.sampling import ALL_SAMPLING
from thinkroute.router.engines.upstream.refusals import Refusal
from thinkroute.router.engines.upstream.servers import STANDARD_SAMPLING
from thinkroute.schemas.wire.common import Json

# SGLang keeps some of the context back for speculative decoding, and doesn't say how much.
RESERVED_TOKENS = 256
# The fields that only some servers have, or that a server has only in some of its modes.
_OPTIONAL = sorted(ALL_SAMPLING - STANDARD_SAMPLING)
_OPTIONAL_IN_COMPLETIONS = [*_OPTIONAL, "stream_interval"]
_OPTIONAL_IN_CHAT = [*_OPTIONAL, "stream_options", "parallel_tool_calls", "chat_template_kwargs"]
_TOO_HIGH = re.compile(
    r"max_(completion_)?tokens.{0,80}(not be greater|too large|be less than|at most|valid range)",
    re.IGNORECASE,
)


def amend_completion(body: Json, refusal: Refusal) -> Json | None:
    if not refusal.context_length:
        return _without(body, [name for name in _OPTIONAL_IN_COMPLETIONS if name in refusal.message])
    # The prompt may fit, with only the limit on the output too high.
    room = refusal.context_length - len(body["prompt"])
    limit = room if room < body["max_tokens"] else max(1, room - RESERVED_TOKENS)
    if room < 1 or limit >= body["max_tokens"]:
        return None
    return body | {"max_tokens": limit} | ({"min_tokens": limit} if body.get("min_tokens", 0) > limit else {})


def amend_chat(body: Json, refusal: Refusal) -> Json | None:
    message = refusal.message
    if refusal.context_length or _TOO_HIGH.search(message):
        # With no limit of ours, the upstream writes as much as it has room for.
        hopeless = (refusal.prompt_tokens or 0) >= (refusal.context_length or float("inf"))
        return None if hopeless else _without(body, ["max_tokens", "max_completion_tokens"])
    if "max_completion_tokens" in message and "max_tokens" in body:
        return {("max_completion_tokens" if name == "max_tokens" else name): body[name] for name in body}
    if "--enable-auto-tool-choice" in message and "tool_choice" not in body:
        # A vLLM with no tool parser still shows the model its tools, and then leaks the calls for us to read.
        return body | {"tool_choice": "none"}
    for field in ("reasoning_content", "reasoning"):
        if re.search(rf"\b{field}\b", message) and any(field in entry for entry in body["messages"]):
            return body | {"messages": [_without(entry, [field]) or entry for entry in body["messages"]]}
    if body.get("response_format", {}).get("type") == "structural_tag":
        return _without(body, ["response_format"])  # the stream's policies still check the calls
    named = [name for name in _OPTIONAL_IN_CHAT if name in message]
    # Ollama's refusal of an effort speaks only of thinking.
    return _without(
        body, [*named, "reasoning_effort", "think"] if re.search("reasoning|think", message) else named
    )


def _without(body: Json, names: list[str]) -> Json | None:
    rest = {name: value for name, value in body.items() if name not in names}
    return rest if len(rest) < len(body) else None

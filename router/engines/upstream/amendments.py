"""Second tries: how to change a request's body when an upstream refuses something that it can do without.

There is no I/O here. What worked is remembered, but only for the same caller's requests with the same
settings, which the upstream would refuse alike. So one request's refusal never changes another's result.
"""

import hashlib
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import msgspec
from cachetools import TTLCache

from thinkroute.router.engines.sampling import ALL_SAMPLING
from thinkroute.router.engines.upstream.refusals import Refusal
from thinkroute.router.engines.upstream.servers import STANDARD_SAMPLING
from thinkroute.router.models.engine import REFUSAL_ENTRIES, REFUSAL_SECONDS
from thinkroute.schemas.wire.common import Json

# SGLang keeps some of the context back for speculative decoding, and its refusal doesn't say how much.
RESERVED_TOKENS = 256
# The fields that only some servers have, or that a server has only in some of its modes.
_OPTIONAL = sorted(ALL_SAMPLING - STANDARD_SAMPLING)
_OPTIONAL_IN_COMPLETIONS = [*_OPTIONAL, "stream_interval", "return_tokens_as_token_ids"]
_OPTIONAL_IN_CHAT = [*_OPTIONAL, "stream_options", "parallel_tool_calls", "chat_template_kwargs"]
_LIMITS = ("max_tokens", "max_completion_tokens")
_VARYING = {"prompt", "messages", "options", *_LIMITS, *STANDARD_SAMPLING}
_TOO_HIGH = re.compile(
    r"max_(completion_)?tokens.{0,80}(not be greater|too large|be less than|at most|valid range)",
    re.IGNORECASE,
)


class Amendment(NamedTuple):
    apply: Callable[[Json], Json]
    is_lasting: bool = True
    """The refusal didn't depend on the prompt, so later requests will meet it too."""


class RememberedAmendments:
    """The amendments with which an upstream has taken a request. `caller` is whatever tells callers apart."""

    def __init__(self) -> None:
        self._known: TTLCache[bytes, list[Amendment]] = TTLCache(REFUSAL_ENTRIES, REFUSAL_SECONDS)

    def recall(self, body: Json, caller: str | None) -> list[Amendment]:
        return self._known.get(_settings_of(body, caller), []) if self._known else []

    def add(self, body: Json, caller: str | None, amendments: Sequence[Amendment]) -> None:
        if lasting := [amendment for amendment in amendments if amendment.is_lasting]:
            self._known[_settings_of(body, caller)] = [*self.recall(body, caller), *lasting]

    def clear(self) -> None:
        self._known.clear()


def _settings_of(body: Json, caller: str | None) -> bytes:
    settings = {name: value for name, value in body.items() if name not in _VARYING}
    return hashlib.sha256(msgspec.json.encode([caller, settings])).digest()


def amendment_for(body: Json, refusal: Refusal) -> Amendment | None:
    """The change that may overcome a refusal, or `None` if the refusal stands."""
    if refusal.status not in (400, 422):
        return None
    candidates = _for_completion(body, refusal) if "prompt" in body else _for_chat(body, refusal)
    return next((amendment for amendment in candidates if amendment.apply(body) != body), None)


def _for_completion(body: Json, refusal: Refusal) -> Iterator[Amendment]:
    # The prompt may fit, with only the limit on the output too high.
    prompt = len(body["prompt"])
    if context := refusal.context_length:
        if context > prompt:
            yield Amendment(partial(_within, context))
            yield Amendment(partial(_within, max(context - RESERVED_TOKENS, prompt + 1)))
        return
    yield Amendment(partial(_without, [name for name in _OPTIONAL_IN_COMPLETIONS if name in refusal.message]))
    # In a wording that we don't know, the context is a number between the prompt's length and the total.
    total = prompt + body["max_tokens"]
    between = {count for count in _token_counts(refusal) if prompt + RESERVED_TOKENS < count <= total}
    if context := max(between - {body["max_tokens"], total} or between & {total}, default=None):
        yield Amendment(partial(_within, context - RESERVED_TOKENS))


def _for_chat(body: Json, refusal: Refusal) -> Iterator[Amendment]:
    message, limit = refusal.message, _limit_of(body)
    # With no limit of ours, the upstream writes as much as it has room for.
    unlimited = partial(_without_limit_from, limit)
    if refusal.context_length:
        if (refusal.prompt_tokens or 0) < refusal.context_length:
            yield Amendment(unlimited, is_lasting=False)
        return
    if _TOO_HIGH.search(message):
        yield Amendment(unlimited, is_lasting=not re.search("context|input|prompt", message))
    if "max_completion_tokens" in message:
        yield Amendment(_with_newer_limit)
    if "--enable-auto-tool-choice" in message:
        # A vLLM with no tool parser still shows the model its tools, and then leaks the calls for us to read.
        yield Amendment(lambda body: {"tool_choice": "none"} | body)
    for field in ("reasoning_content", "reasoning"):
        if re.search(rf"\b{field}\b", message):
            yield Amendment(partial(_without_in_messages, field))
    named = [name for name in _OPTIONAL_IN_CHAT if name in message]
    # Ollama's refusal of an effort speaks only of thinking.
    efforts = ["reasoning_effort", "think"] if re.search("reasoning|think", message) else []
    yield Amendment(partial(_without, [*named, *efforts]))
    if limit > RESERVED_TOKENS and limit in _token_counts(refusal):
        yield Amendment(unlimited, is_lasting=False)
    yield Amendment(_without_grammars)


def _token_counts(refusal: Refusal) -> set[int]:
    """The numbers in a refusal that speaks of tokens."""
    numbers = re.findall(r"\b\d{1,9}\b", refusal.message) if "token" in refusal.message.lower() else []
    return set(map(int, numbers))


def _within(context: int, body: Json) -> Json:
    room = context - len(body["prompt"])
    if room < 1:
        return body
    return body | {name: min(body[name], room) for name in ("max_tokens", "min_tokens") if name in body}


def _limit_of(body: Json) -> int:
    return max(int(body.get(name, 0)) for name in _LIMITS)


def _without_limit_from(refused: int, body: Json) -> Json:
    return _without(_LIMITS, body) if _limit_of(body) >= refused else body


def _with_newer_limit(body: Json) -> Json:
    return {("max_completion_tokens" if name == "max_tokens" else name): body[name] for name in body}


def _without_in_messages(field: str, body: Json) -> Json:
    return body | {"messages": [_without([field], message) for message in body["messages"]]}


def _without_grammars(body: Json) -> Json:
    """The prompt still has the schemas, and the stream's policies still check the answer and the calls."""
    tools = [tool | {"function": _without(["strict"], tool["function"])} for tool in body.get("tools", ())]
    return _without(["response_format", "format"], body) | ({"tools": tools} if tools else {})


def _without(names: Collection[str], body: Json) -> Json:
    return {name: value for name, value in body.items() if name not in names}

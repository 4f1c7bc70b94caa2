"""Whether and how hard the model should think, from any of the fields and words that clients say it with."""

from msgspec.structs import replace

from thinkroute.schemas import Request
from thinkroute.schemas.wire.extensions import Hints

# Words that stand in an effort's place and only switch thinking, or leave it to the model.
_SWITCHES: dict[str, bool | None] = {
    **dict.fromkeys(("none", "off", "disable", "disabled", "false"), False),
    **dict.fromkeys(("on", "enable", "enabled", "true"), True),
    **dict.fromkeys(("", "auto", "default"), None),
}


def thinking_of(effort: str | None) -> tuple[bool | None, str | None]:
    """The thinking switch and the level that an effort stands for, such as `(False, None)` for "off"."""
    word = (effort or "").lower()
    return (_SWITCHES[word], None) if word in _SWITCHES else (True, word)


def with_thinking(request: Request, hints: Hints) -> Request:
    """Settle a request's thinking. Template variables win, and otherwise any field that switches it off."""
    # An effort of Messages is in the request already. Unlike OpenAI's, its level doesn't switch thinking on.
    switch, effort = thinking_of(request.effort or _openai_effort(hints))
    thinking, budget = None if effort and request.effort else switch, None
    if hints.thinking and switch is not False:
        thinking = hints.thinking.type != "disabled"
        budget = hints.thinking.budget_tokens if thinking else None

    variables = hints.chat_template_kwargs or {}
    if isinstance(word := variables.get("reasoning_effort"), str):
        # A level stays as it was written, since it may be a word of this template's own.
        switch, level = thinking_of(word)
        thinking, effort = (thinking, word) if level else (thinking if switch is None else switch, None)
    switches = (variables.get("enable_thinking"), variables.get("thinking"), thinking)
    return replace(
        request,
        thinking=next((on for on in switches if isinstance(on, bool)), None),
        effort=effort,
        # vLLM takes -1 for no limit.
        thinking_budget=budget if hints.thinking_token_budget in (None, -1) else hints.thinking_token_budget,
    )


def _openai_effort(hints: Hints) -> str | None:
    return hints.reasoning_effort or (hints.reasoning.effort if hints.reasoning else None)

"""What can be wrong with any reply, whichever probe asked for it, and whose fault that is. No I/O."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from thinkroute.actors import parse
from thinkroute.actors.dialects.names import BUILT_IN
from thinkroute.actors.parser.lexicon import first_token, markers_of
from thinkroute.router.check.bench import Bench, ProbeReply
from thinkroute.router.check.results import Finding, ProbeEnded, model_fault, not_applicable, setup_fault
from thinkroute.schemas import (
    EngineBusy,
    EngineError,
    EngineLost,
    Ids,
    InvalidRequest,
    Options,
    PromptTooLong,
    Text,
    ThinkrouteError,
)

LONGEST_QUOTE = 60
# Engines keep a few tokens of the context back, and so may end a reply just short of its limit.
LIMIT_MARGIN = 8
READ_ITS_LOG = "Read the engine's log for the cause."
PICK_ANOTHER = "If your clients need this, choose a model that is trained for it."
ENFORCE_GRAMMARS = (
    "The engine doesn't enforce the grammar that it is sent. Turn on its structured outputs, and see that no "
    "proxy drops them from the request."
)


def quote(text: str | None) -> str:
    words = " ".join((text or "").split())
    return f'"{words[:LONGEST_QUOTE]}{"…" * (len(words) > LONGEST_QUOTE)}"' if words else "nothing"


def stated_fault(message: str) -> ProbeEnded:
    """A fault of the set-up that stops every probe, from an error whose last sentence is the remedy."""
    cause, _, remedy = message.rpartition(". ")
    if not cause:
        return setup_fault(message, "Correct that, and check again.", is_fatal=True)
    return setup_fault(f"{cause}.", remedy, is_fatal=True)


def unreachable_fault(bench: Bench, detail: str) -> ProbeEnded:
    urls = " or ".join(bench.model.engine.upstream_states())
    return setup_fault(detail, f"Start the engine at {urls}, or correct --upstream.", is_fatal=True)


def refusal_fault(bench: Bench, error: ThinkrouteError) -> ProbeEnded:
    """What a refused request means for its probe."""
    detail = str(error)
    if isinstance(error, InvalidRequest) and error.param in ("tools", "tool_choice", "output_schema"):
        return not_applicable(detail.partition(". ")[0].rstrip(".") + ".")
    if isinstance(error, PromptTooLong):
        return setup_fault(
            detail, "Give the engine a longer context, and raise --context-length if it is set."
        )
    if isinstance(error, EngineLost):
        return unreachable_fault(bench, detail)
    if isinstance(error, EngineBusy):
        return setup_fault(detail, "Check again once the engine has loaded and has room.", is_fatal=True)
    if isinstance(error, EngineError) and "API key" in detail:
        return setup_fault(detail, "Give the engine's key with --upstream-api-key.", is_fatal=True)
    if isinstance(error, InvalidRequest) and "tool" in detail and not bench.has_tokenizer:
        return setup_fault(detail, "Turn on tools in the upstream, with a chat template that has them.")
    return setup_fault(detail, f"Compare the model's flags with the engine's. {READ_ITS_LOG}")


def require_engine_ran(bench: Bench, reply: ProbeReply) -> None:
    """Raise unless the engine wrote the reply to an end, within its limit."""
    finished, written, limit = reply.finished, reply.summary.output_tokens, reply.prompt.max_tokens
    if finished.cause == "idle":
        raise setup_fault(
            f"The engine sent nothing for {bench.settings.timeout:g} seconds.",
            f"{READ_ITS_LOG} If it is only slow, or still loading, raise --timeout.",
            is_fatal=True,
        )
    if written > limit and not (finished.usage and finished.usage.estimated and finished.reason == "length"):
        raise setup_fault(
            f"The engine wrote {written} tokens, though the limit was {limit}.",
            "See that no proxy drops max_tokens from the request.",
        )
    # The engine's own ending is the last item. An error that it didn't give is a policy's objection.
    ending = (reply.summary.items or [finished])[-1]
    if getattr(ending, "reason", None) in ("error", "cancelled"):
        raise setup_fault(finished.error or "The engine aborted the reply.", READ_ITS_LOG)


def require_whole(bench: Bench, reply: ProbeReply) -> None:
    """Raise unless the reply ended by itself, with no markup in its answer and no bad call."""
    require_engine_ran(bench, reply)
    bench.warnings += _rescues_and_repairs(bench, reply)
    _require_no_markup(bench, reply)
    _require_no_cut(bench, reply)


def _require_no_markup(bench: Bench, reply: ProbeReply) -> None:
    content, dialect = reply.turn.content or "", bench.model.dialect
    marker = leaked_marker(bench, content)
    if not reply.turn.tool_calls and (reader := _dialect_that_reads(content, reply)):
        detail = f"A call was left in the answer as text: {quote(content)}."
        if marker or bench.config.dialect or not bench.has_tokenizer:
            raise setup_fault(detail, _name_dialect(reader))
        # The dialect was proved on the template, and this call has no markers of another.
        if not bench.config.repairs:
            raise setup_fault(detail, "Leave out --no-repairs, so that a call without markers is read too.")
        raise model_fault(detail, PICK_ANOTHER)
    call_markers = set(markers_of(dialect)) - set(markers_of(replace(dialect, calls=None)))
    if marker and bench.has_tokenizer and marker in map(first_token, call_markers):
        raise model_fault(f"It wrote {marker} outside any call: {quote(content)}.", PICK_ANOTHER)
    if marker and bench.has_tokenizer:
        raise setup_fault(
            f"The marker {marker} leaked into the answer, which was read as {dialect.name}.",
            "The dialect or the chat template isn't this model's. `thinkroute detect MODEL --explain` shows "
            "what its template writes. Correct --dialect or --chat-template.",
        )
    if marker:
        raise setup_fault(
            f"The marker {marker} leaked into the answer.",
            "Name the model's format with --dialect, or turn on the upstream's own parsers.",
        )


def leaked_marker(bench: Bench, content: str) -> str | None:
    """The first marker of any dialect, or control token, in an answer. No probe asks for markup."""
    markers = {first_token(marker) for one in (*BUILT_IN, bench.model.dialect) for marker in markers_of(one)}
    markers |= set(bench.model.tokenizer.get_added_vocab()) if bench.has_tokenizer else set()
    if bench.model.dialect.inline_think and (think := bench.model.dialect.think):
        content = content.rpartition(think.close)[2]
    # A marker without a bracket, such as `call:`, may as well be prose.
    found = [one for one in markers if len(one) > 3 and one[0] in "<[]◁" and one in content]
    return min(found, key=lambda marker: (content.index(marker), -len(marker)), default=None)


def _require_no_cut(bench: Bench, reply: ProbeReply) -> None:
    if reply.finished.reason != "length":
        return
    written, turn = reply.summary.output_tokens, reply.turn
    if reply.finished.cause == "context":
        raise setup_fault(
            f"The context was full after {written} tokens of the reply.",
            "Give the engine a longer context, and raise --context-length if it is set.",
        )
    if written + LIMIT_MARGIN < reply.prompt.max_tokens and not (turn.usage and turn.usage.estimated):
        raise setup_fault(
            f"The engine cut the reply after {written} of the {reply.prompt.max_tokens} tokens allowed.",
            "Raise the engine's own limit on a reply, or its context.",
        )
    if bench.may_think and not (turn.content or turn.tool_calls):
        raise model_fault(
            f"It thought until the limit of {written} tokens.",
            "Raise --max-tokens, or bound its thinking with --thinking-budget.",
        )
    last = turn.tool_calls[-1].arguments if turn.tool_calls else turn.content
    raise model_fault(
        f"It wrote on until the limit of {written} tokens: {quote(last)}.",
        "If it went on past its answer, see that it is a chat model, and has its own template.",
    )


def require_good_calls(bench: Bench, reply: ProbeReply) -> None:
    """Raise if a call can't be run."""
    for call in reply.turn.tool_calls:
        if call.status == "ok":
            continue
        detail = f"Its call of {quote(call.name)} is {call.status}."
        if reader := _better_dialect(bench, reply):
            raise setup_fault(detail, _name_dialect(reader))
        raise model_fault(detail, "Have the engine hold calls to their schemas, with --strict-tools.")


def _rescues_and_repairs(bench: Bench, reply: ProbeReply) -> Iterator[Finding]:
    """The faults that we made up for, so that a client wouldn't see them."""
    if cause := reply.summary.rescued:
        slip = "repeated itself" if cause == "loop" else "ended the turn"
        yield Finding(
            "warn",
            f"It {slip} in its thinking, and answered only after a rescue.",
            "model",
            "Keep --rescue on. If every probe needs it, the dialect's think markers aren't this model's.",
        )
    if repairs := sorted({name for call in reply.turn.tool_calls for name in call.repairs}):
        detail = f"A call needed a repair: {', '.join(repairs)}."
        if reader := _better_dialect(bench, reply):
            yield Finding("warn", detail, "setup", _name_dialect(reader))
        else:
            yield Finding("warn", detail, "model", "Keep --repairs on, or prevent slips with --strict-tools.")
    if reply.summary.retries:
        yield Finding("warn", "The engine broke off, and the reply was continued.", "setup", READ_ITS_LOG)
    if fallbacks := reply.prompt.fallbacks:
        yield Finding(
            "warn",
            f"The chat template failed on the {' and the '.join(fallbacks)}, and got a plainer form.",
            "setup",
            "Give a corrected template with --chat-template.",
        )


def logged_warnings(lines: Sequence[Mapping[str, Any]]) -> Iterator[Finding]:
    """The faults that we made up for, and that only the log tells of."""
    for line in lines:
        if line["event"] == "grammar refused by the engine":
            detail = "The engine refused our grammar, so the reply was written without one."
            yield Finding("warn", detail, "setup", f"Turn on the engine's structured outputs. {READ_ITS_LOG}")
        elif line["event"] == "fields refused by the upstream":
            detail = f"The engine refused {', '.join(line['fields'])}, so the request was sent again without."
            yield Finding("warn", detail, "setup", "Upgrade the engine, if your clients need that.")
        elif line["event"] == "upstream passed over":
            detail = f"The replica {line['upstream']} failed, and was passed over."
            yield Finding("warn", detail, "setup", "Check that replica by itself.")


def _better_dialect(bench: Bench, reply: ProbeReply) -> str | None:
    """Another dialect in which the reply's calls are flawless. A detected one was proved on the template."""
    if not (bench.config.dialect and bench.has_tokenizer):
        return None
    pieces = []
    for item in reply.summary.items or ():
        if isinstance(item, str | Text):
            pieces.append(item if isinstance(item, str) else item.text)
        elif isinstance(item, Ids | list | tuple):
            pieces.append(bench.decode(list(item.ids if isinstance(item, Ids) else item)))
    think = bench.model.dialect.think
    output = "".join(pieces)
    reader = _dialect_that_reads(output.rpartition(think.close)[2] if think else output, reply)
    return None if reader == bench.model.dialect.name else reader


def _dialect_that_reads(text: str, reply: ProbeReply) -> str | None:
    """A built-in dialect in which this text calls the request's tools, with no repair."""
    tools = reply.prompt.request.tools
    names, options = {tool.name for tool in tools}, Options(thinking=False, repairs=False)
    for dialect in BUILT_IN if any(name in text for name in names) else ():
        calls = parse(dialect, text, tools=tools, options=options).tool_calls
        if calls and all(call.status == "ok" and call.name in names for call in calls):
            return dialect.name
    return None


def _name_dialect(name: str) -> str:
    return f"The dialect isn't this model's. It writes calls as --dialect {name} reads them."

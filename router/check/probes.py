"""The probes. Each returns what it saw, or raises `ProbeEnded`. Their order is that of `PROBES`."""

import json
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from thinkroute.actors.parser.writing import describe_calls
from thinkroute.router.check.bench import Bench, ProbeReply
from thinkroute.router.check.faults import (
    ENFORCE_GRAMMARS,
    PICK_ANOTHER,
    leaked_marker,
    quote,
    require_engine_ran,
    require_good_calls,
    require_whole,
    stated_fault,
)
from thinkroute.router.check.results import Finding, model_fault, not_applicable, setup_fault
from thinkroute.router.check.upstream import compare_tokenizers, reports_cache_hits
from thinkroute.router.models.prompt import TokenPrompt
from thinkroute.router.prompts.prefixes import shared_length
from thinkroute.schemas import Ids, Message, PastCall, Tool, ToolCall, Turn

CUT_TOKENS = 16
# Some caches keep nothing shorter than about 1,000 tokens. A line of the list has about ten.
STOCK_LINES = 140


def _object(**properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


CITY = _object(city={"type": "string", "description": "The city's name."})
WEATHER = Tool(name="get_weather", description="Get the current weather in a city.", parameters=CITY)
CLOCK = Tool(name="get_time", description="Get the current time in a city.", parameters=CITY)
# The request names a room in other words than the schema, which tempts a model that no grammar holds.
HEATING = Tool(
    name="set_heating",
    description="Set the temperature of a room.",
    parameters=_object(
        room={"type": "string", "enum": ["LIVING_ROOM", "KITCHEN"]}, degrees={"type": "integer"}
    ),
    strict=True,
)
CAPITAL = _object(city={"type": "string"}, continent={"type": "string", "enum": ["EUROPE", "ASIA", "OTHER"]})

ASK_CAPITAL = "What is the capital of France? Answer in one sentence."
ASK_SUM = "A train leaves at 9:40 and arrives at 13:05. How many minutes does it take? Answer briefly."
ASK_WEATHER = "What is the weather in Oslo right now? Use the tool, then tell me the temperature."
ASK_TWO_CITIES = "What is the weather in Oslo and in Lima? Call the tool for both cities at once."
SAY_GOODBYE = "I am flying to Oslo tomorrow. Wish me a good trip."
ASK_HEATING = "Set the heating in the living room to twenty-one degrees."
ASK_COUNT = "Count from 1 to 200, separated by commas."
ASK_STOCK = "How many boxes are on shelf 2? Answer briefly."
TEMPERATURE = "23"


async def engine(bench: Bench) -> str:
    """The engine is up, takes our key, and runs a job."""
    reply = await bench.send(bench.request("Hi.", max_tokens=CUT_TOKENS))
    if reply.finished.reason == "error":
        require_engine_ran(bench, reply)
    states = bench.model.engine.upstream_states()
    if len(states) > 1 and (down := [url for url, is_up in states.items() if not is_up]):
        raise setup_fault(f"Of {len(states)} replicas, these are down: {', '.join(down)}.", "Start them.")
    context = bench.model.context_length
    return (
        f"It runs {bench.model.engine.served_name or bench.model.name}"
        + (f", with a context of {context} tokens" if context else "")
        + (f". The dialect is {bench.model.dialect.name}." if bench.has_tokenizer else ".")
    )


async def tokenizer(bench: Bench) -> str:
    """Token ids mean the same to us and to the engine."""
    if not bench.has_tokenizer:
        raise not_applicable("On the chat protocol, only the upstream tokenizes.")
    if not bench.config.upstream:
        raise not_applicable("The embedded engine has no tokenizer but ours.")
    mismatch, was_compared = await compare_tokenizers(bench)
    if mismatch:
        raise stated_fault(mismatch)
    if not was_compared:
        raise not_applicable("The engine doesn't answer on /tokenize, so the two can't be compared.")
    return "Token ids mean the same to the engine."


async def answer(bench: Bench) -> str:
    reply = await _ask(bench, ASK_CAPITAL)
    _require_answer(reply)
    if "paris" not in (reply.turn.content or "").lower():
        raise model_fault(
            f"Asked for the capital of France, it answered {quote(reply.turn.content)}.",
            "If that is gibberish, suspect the weights, their quantization or the chat template.",
        )
    return f"It answered {quote(reply.turn.content)}"


async def thinking_on(bench: Bench) -> str:
    if not bench.may_think:
        raise not_applicable(f"The dialect {bench.model.dialect.name} has no thinking.")
    if bench.model.dialect.inline_think:
        raise not_applicable(f"The dialect {bench.model.dialect.name} leaves thinking in the answer.")
    reply = await _ask(bench, ASK_SUM, thinking=True)
    if reply.has_thought:
        _require_answer(reply)
        return f"Its thinking came apart from its answer, in a reply of {reply.summary.output_tokens} tokens."
    if _has_switch(bench):
        raise model_fault(
            "It didn't think, though its chat template asked it to.",
            "Some models skip thinking for an easy question. Try one of your own before you rely on it.",
        )
    bench.may_think = bench.has_thought
    if bench.has_tokenizer:
        raise not_applicable("It wrote no reasoning, and its chat template has no switch for thinking.")
    raise not_applicable("The upstream gave no reasoning: the model doesn't think, or the upstream hides it.")


async def thinking_off(bench: Bench) -> str:
    if not bench.has_thought:
        raise not_applicable("There is no thinking to switch off.")
    request = bench.request(ASK_SUM, thinking=False)
    if "thinking" in bench.model.prepare(request).ignored:
        raise not_applicable("This upstream can't be told to switch thinking off.")
    reply = await bench.send(request)
    require_engine_ran(bench, reply)
    think = bench.model.dialect.think
    if reply.has_thought or (think and think.close.strip() in (reply.turn.content or "")):
        if not _has_switch(bench):
            raise not_applicable("It still thinks, so its chat template has no switch for thinking.")
        raise model_fault("It still thinks, though its chat template asked it not to.", PICK_ANOTHER)
    require_whole(bench, reply)
    _require_answer(reply)
    return "It answered without thinking."


async def one_call(bench: Bench) -> str:
    calls = await _ask_for_calls(bench, ASK_WEATHER, WEATHER)
    if not any(_asks_about(call, "oslo") for call in calls):
        raise model_fault(f"Asked about Oslo, it called {_shown(calls[0])}.", PICK_ANOTHER)
    return f"It called {_shown(calls[0])}"


async def several_calls(bench: Bench) -> str:
    calls = await _ask_for_calls(bench, ASK_TWO_CITIES, WEATHER)
    if len(calls) == 1:
        raise model_fault(
            f"It made one call of two: {_shown(calls[0])}.",
            "Agents still work, with one call in each turn. For fewer turns, choose another model.",
        )
    if not all(any(_asks_about(call, city) for call in calls) for city in ("oslo", "lima")):
        raise model_fault(f"Its {len(calls)} calls don't cover both Oslo and Lima.", PICK_ANOTHER)
    return f"It made {len(calls)} calls in one turn."


async def tool_result(bench: Bench) -> str:
    """The model reads a result. The call before it is the model's own, if it has made one."""
    first = _good_call_reply(bench)
    made_up = ToolCall(index=0, id="call00001", name=WEATHER.name, arguments='{"city": "Oslo"}', status="ok")
    turn = first.turn if first else Turn(tool_calls=[made_up])
    text = f'{{"city": "Oslo", "temperature_celsius": {TEMPERATURE}, "sky": "hail"}}'
    results = [Message(role="tool", tool_call_id=call.id, content=text) for call in turn.tool_calls]
    reply = await _ask(bench, ASK_WEATHER, _as_message(turn), *results, tools=(WEATHER,))
    if TEMPERATURE in (reply.turn.content or ""):
        return f"It answered {quote(reply.turn.content)}"
    if bench.has_tokenizer and "temperature_celsius" not in bench.decode(reply.prompt.ids):
        raise setup_fault("The tool's result isn't in the prompt.", "Give a corrected --chat-template.")
    did = "called a tool again" if reply.turn.tool_calls else f"answered {quote(reply.turn.content)}"
    doubt = "" if bench.has_tokenizer else "See that the upstream's chat template shows results. "
    raise model_fault(f"The result said {TEMPERATURE} degrees, and it {did}.", doubt + PICK_ANOTHER)


async def forced_call(bench: Bench) -> str:
    """The question needs no tool, so only `tool_choice` can bring a call."""
    tools = (WEATHER, CLOCK)
    reply = await bench.send(bench.request(SAY_GOODBYE, tools=tools, tool_choice="required"))
    require_engine_ran(bench, reply)
    content = reply.turn.content
    if content and not (bench.has_tokenizer or reply.turn.tool_calls or leaked_marker(bench, content)):
        raise setup_fault(
            f"The upstream gave no call, though tool_choice required one, but {quote(content)}.",
            "Turn on its tool parser. Or use the completions protocol, where we force the call ourselves.",
        )
    require_whole(bench, reply)
    # Steering's last resort is to write a call's opener for the model.
    was_opened = any(isinstance(item, Ids) and item.read_as for item in reply.summary.items or ())
    has_grammar = describe_calls(bench.model.dialect, tools, required=True, parallel=True) is not None
    if was_opened and has_grammar and bench.model.engine.grammars:
        detail = "No call came under our grammar, so one had to be opened for the model."
        bench.warnings.append(Finding("warn", detail, "setup", ENFORCE_GRAMMARS))
    if not reply.turn.tool_calls:
        raise setup_fault("No call came, though tool_choice required one.", ENFORCE_GRAMMARS)
    require_good_calls(bench, reply)
    return f"It was made to call {_shown(reply.turn.tool_calls[0])}"


async def strict_tool(bench: Bench) -> str:
    reply = await _ask(bench, ASK_HEATING, tools=(HEATING,))
    if bad := [call for call in reply.turn.tool_calls if call.status != "ok"]:
        raise setup_fault(f"A strict tool's call breaks its schema: {_shown(bad[0])}.", ENFORCE_GRAMMARS)
    _require_call(reply)
    return f"Its call follows the schema: {_shown(reply.turn.tool_calls[0])}"


async def schema(bench: Bench) -> str:
    reply = await _ask(bench, "What is the capital of France?", output_schema=CAPITAL)
    _require_answer(reply)
    if reply.finished.error:
        raise setup_fault(f"The answer breaks its schema: {quote(reply.turn.content)}.", ENFORCE_GRAMMARS)
    return f"Its answer follows the schema: {_one_line(reply.turn.content or '')}"


async def cut(bench: Bench) -> str:
    """A reply that reaches `max_tokens` ends there, and says so. Clients would else take it for whole."""
    reply = await bench.send(bench.request(ASK_COUNT, max_tokens=CUT_TOKENS))
    require_engine_ran(bench, reply)
    written = reply.summary.output_tokens
    if reply.finished.reason == "length":
        return f"The reply ended as `length`, after {written} tokens of {CUT_TOKENS}."
    if written < CUT_TOKENS:
        raise not_applicable(f"The model stopped by itself after {written} tokens, so nothing was cut.")
    raise setup_fault(
        f"The engine cut the reply at {CUT_TOKENS} tokens, but said that it had ended by itself.",
        "Clients would take a cut reply for a whole one. Upgrade the engine, or the proxy in front of it.",
    )


async def second_turn(bench: Bench) -> str:
    """A conversation's next prompt starts with its last one. No cache can hit otherwise."""
    if not bench.has_tokenizer:
        raise not_applicable("On the chat protocol, the upstream writes the prompt.")
    pairs = [("a user's message", *await _two_turns(bench))]
    called, answered = _good_call_reply(bench), bench.replies.get("tool result")
    if called and answered:
        pairs.append(("a tool's result", called, answered[-1]))
    for what, first, second in pairs:
        before = first.prompt.ids
        shared = shared_length(first.prompt.ids, second.prompt.ids)
        # A template may drop the think block that it opened, so only the conversation itself must stay.
        if first.prompt.request.messages[-1].content not in bench.decode(before[:shared]):
            raise setup_fault(
                f"After {what}, the prompt departs from the last one at token {shared} of {len(before)}.",
                "The chat template rewrites earlier turns, so the engine reads them again each time. The "
                "inspector shows where. Give a corrected template with --chat-template.",
            )
    return f"The prompt continues the last one, after {' and after '.join(what for what, *_ in pairs)}."


async def cache(bench: Bench) -> str:
    """The engine needn't read a conversation again for its second turn."""
    first, second = await _two_turns(bench)
    cached, known = second.summary.cached_tokens, first.summary.input_tokens or first.prompt.tokens
    if cached >= known / 2:
        return f"The second turn had {cached} of its {second.summary.input_tokens} prompt tokens cached."
    if not cached and not await reports_cache_hits(bench):
        raise not_applicable(
            "The engine reports no cached tokens, so a hit can't be told from a miss.",
            "If it is vLLM, add --enable-prompt-tokens-details; if SGLang, --enable-cache-report.",
        )
    detail = f"Of the first turn's {known} prompt tokens, the second turn had {cached} cached."
    if bench.has_tokenizer and shared_length(first.prompt.ids, second.prompt.ids) < known / 2:
        raise setup_fault(detail, "The second prompt doesn't continue the first. Correct that first.")
    raise setup_fault(
        detail, "Turn on the engine's prefix cache. Behind a balancer, keep a conversation on one engine."
    )


PROBES: dict[str, Callable[[Bench], Awaitable[str]]] = {
    probe.__name__.replace("_", " "): probe
    for probe in (
        *(engine, tokenizer, answer, thinking_on, thinking_off, one_call, several_calls, tool_result),
        *(forced_call, strict_tool, schema, cut, second_turn, cache),
    )
}


async def _ask(bench: Bench, *messages: str | Message, **fields: Any) -> ProbeReply:
    reply = await bench.send(bench.request(*messages, **fields))
    had_little_room = reply.finished.reason == "length" and not bench.may_think
    if had_little_room and (reply.has_thought or not (reply.turn.content or reply.turn.tool_calls)):
        # It thinks after all: only for some requests, or where the upstream neither shows nor counts it.
        bench.may_think = True
        reply = await bench.send(bench.request(*messages, **fields))
    require_whole(bench, reply)
    return reply


async def _ask_for_calls(bench: Bench, question: str, tool: Tool) -> list[ToolCall]:
    reply = await _ask(bench, question, tools=(tool,))
    _require_call(reply)
    require_good_calls(bench, reply)
    return reply.turn.tool_calls


def _require_call(reply: ProbeReply) -> None:
    if not reply.turn.tool_calls:
        # Only the upstream knows whether a prompt that it wrote has the tools in it.
        doubt = "" if reply.prompt.ids else "See that the upstream's chat template shows tools. "
        detail = f"It declined to call, and answered {quote(reply.turn.content)}."
        raise model_fault(detail, doubt + PICK_ANOTHER)


def _require_answer(reply: ProbeReply) -> None:
    if reply.turn.content:
        return
    if reply.turn.reasoning and not reply.prompt.ids:
        raise setup_fault(
            f"The whole reply came as reasoning: {quote(reply.turn.reasoning)}.",
            "See that the upstream's reasoning parser is this model's, or try --force-nonempty-content.",
        )
    raise model_fault(
        "It ended its turn without an answer.", "If it stops in its thinking, keep --rescue on."
    )


def _has_switch(bench: Bench) -> bool:
    """Whether the chat template has a switch for thinking. On the chat protocol, we can't know."""
    on, off = (bench.model.prepare(bench.request(ASK_SUM, thinking=value)) for value in (True, False))
    # Where the template leaves a think block open regardless, it is our own opening that closes it.
    return isinstance(off, TokenPrompt) and on.ids != off.ids and not off.plan.opening


def _good_call_reply(bench: Bench) -> ProbeReply | None:
    """The reply of the probe `one call`, if a client would have run its calls."""
    for reply in bench.replies.get("one call", ()):
        if reply.turn.tool_calls and all(call.status == "ok" for call in reply.turn.tool_calls):
            return reply
    return None


async def _two_turns(bench: Bench) -> tuple[ProbeReply, ProbeReply]:
    """The replies of a conversation whose first prompt no cache has seen. Two probes share them."""
    if len(replies := bench.replies.get("second turn", [])) == 2:
        bench.recording = bench.settings.folder / f"{replies[1].summary.id}.jsonl"
    else:
        lines = min(STOCK_LINES, (bench.model.context_length or 10**6) // 30)
        stock = [f"Shelf {shelf} holds {shelf * 7 % 90} boxes." for shelf in range(1, lines + 1)]
        system = Message(role="system", content="\n".join([f"Stock list {secrets.token_hex(4)}.", *stock]))
        first = await bench.send(bench.request(system, ASK_STOCK, max_tokens=CUT_TOKENS))
        require_engine_ran(bench, first)
        said = _as_message(replace(first.turn, content=first.turn.content or "14."))
        second = await bench.send(bench.request(system, ASK_STOCK, said, "And on 3?", max_tokens=CUT_TOKENS))
        replies = [first, second]
    require_engine_ran(bench, replies[1])
    return replies[0], replies[1]


def _as_message(turn: Turn) -> Message:
    """A turn as a client sends it back."""
    calls = tuple(PastCall(id=call.id, name=call.name, arguments=call.arguments) for call in turn.tool_calls)
    return Message(role="assistant", content=turn.content or "", reasoning=turn.reasoning, tool_calls=calls)


def _asks_about(call: ToolCall, city: str) -> bool:
    return call.name == WEATHER.name and city in str(json.loads(call.arguments).get("city")).lower()


def _shown(call: ToolCall) -> str:
    return _one_line(f"{call.name} {call.arguments}")


def _one_line(text: str) -> str:
    return quote(text).removeprefix('"').removesuffix('"')

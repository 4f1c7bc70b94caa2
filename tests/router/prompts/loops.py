"""Tool loops over real templates, in which a scripted model spells and splits its turns as it likes."""

import json
import re
from typing import NamedTuple

from msgspec.structs import replace

from tests.router.models.support import ScriptedEngine
from tests.router.prompts.support import byte_tokenizer, dialect_of, source_of, tags_of
from tests.support.asking import ask, request, result, user
from thinkroute import Message, Model, Parser, Request, Tool, get_dialect, parse
from thinkroute.actors.parser.writing import close_reasoning, next_message, open_answer, write_calls
from thinkroute.router.models.files import ModelFiles
from thinkroute.schemas import PastCall

KEYS = {"city": "string", "days": "array", "metric": "boolean"}
TOOL = Tool(
    name="get_weather",
    description="Today's weather.",
    parameters={
        "type": "object",
        "properties": {key: {"type": kind, "description": "A value."} for key, kind in KEYS.items()},
    },
)
_PAIRS = ("th", "er", "ci", "ty", "ay", "ea", "ri", "ou")
# What a family's generation_config.json adds to its dialect's ends.
_OWN_STOPS = {"apertus": ["<|tools_suffix|>"]}
_SPELLINGS = [
    ("[1, 2]", "[1,2]"),
    ("[1,2]", "[1, 2]"),
    ("true", "True"),
    ('": ', '":'),
    ("\n\n", "\n"),
    (">\n", ">\n\n"),
    ("therefore.", "therefore.\n"),
]


def model_of(name, *more):
    """A model with a real template. Its tokens are the template's tags, its dialect's ends and `more`."""
    dialect = get_dialect(dialect_of(name))
    markers = [dialect.result_end, *dialect.ends]
    tokens = [*tags_of(name), *(text for text in markers if re.fullmatch(r"<[^<>\s]+>|\[\S+\[", text))]
    tokenizer = byte_tokenizer(*tokens, *more, pairs=_PAIRS)
    files = ModelFiles(stop_ids=frozenset(tokenizer.convert_tokens_to_ids(_OWN_STOPS.get(dialect.name, []))))
    source = source_of(name)
    return Model(tokenizer, ScriptedEngine(), name=name, dialect=dialect, chat_template=source, files=files)


def as_message(turn, *, reasoning=True):
    """A turn as a client returns it, with its arguments written anew."""
    calls = tuple(
        PastCall(id=call.id, name=call.name, arguments=json.dumps(json.loads(call.arguments), sort_keys=True))
        for call in turn.tool_calls
    )
    thought = turn.reasoning if reasoning else None
    return Message(role="assistant", content=turn.content or "", reasoning=thought, tool_calls=calls)


def _written(dialect, phase, thought, text, calls):
    parts, border = [], next_message(dialect)
    if thought:
        parts += [] if phase == "reasoning" else [dialect.think.open, "" if border else "\n"]
        parts += [thought, border or close_reasoning(dialect)]
    elif phase == "reasoning":
        parts.append(border or close_reasoning(dialect))
    if text:
        parts += open_answer(dialect, "undecided"), text, dialect.answer[0].close if dialect.answer else ""
        parts.append((border or "\n") if calls else "")
    return "".join([*parts, write_calls(dialect, calls) if calls else ""])


class Step(NamedTuple):
    """What became of one turn in the next prompt."""

    is_kept: bool
    """The template, left alone, writes the prompt so far as it was, and then all that the turn said."""
    is_exact: bool
    is_as_before: bool
    """From the turn on, the prompt is that of a model with no memory."""
    says_all: bool
    prompt: list[int]
    reply: list[int]
    following: Request
    next_prompt: list[int]


async def loop(model, rng, turns=3):
    """Run a conversation, and give a `Step` for each turn up to the first that isn't exact."""
    dialect, tokenizer = model.dialect, model.tokenizer
    decode = lambda ids: tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)  # noqa: E731
    tools = (TOOL,) if dialect.calls else ()
    thinks = dialect.think is not None and not dialect.inline_think and rng.random() < 0.7
    asked = request(user(f"Q{rng.random()}"), tools=tools, thinking=thinks if dialect.think else None)
    discards, steps, last = rng.random() < 0.3, [], asked  # `last` has all the reasoning
    for number in range(turns):
        prompt = model.prepare(asked).ids
        phase = Parser(dialect, prompt=prompt, tokenizer=tokenizer).phase
        arguments = {"metric": True, "city": f"Bergen{number}", "days": [1, 2]}
        calls = [(TOOL.name, arguments)] if tools else []
        thought = f"Another thought{number}, therefore." if thinks and phase != "content" else None
        text = f"Your weather{number}." if not calls or rng.random() < 0.3 else None

        def read(output, prompt=prompt):
            turn = parse(dialect, output, prompt=decode(prompt), tools=tools)
            made = [
                (call.name, json.loads(call.arguments), call.repaired)
                for call in turn.tool_calls
                if call.status == "ok"
            ]
            return turn.reasoning, turn.content, made

        output = _written(dialect, phase, thought, text, calls)
        meant = (thought, text, [(*call, False) for call in calls])
        if read(output) != meant:
            break  # This dialect's models don't write such a turn.
        for old, new in rng.sample(_SPELLINGS, 3):
            if read(respelled := output.replace(old, new)) == meant:
                output = respelled
        ids = [
            part
            for id in tokenizer.encode(output, add_special_tokens=False)
            for part in _split(tokenizer, id, rng)
        ]

        # The model ends its turn with the token that its template writes there.
        draft = as_message(parse(dialect, output, prompt=decode(prompt), tools=tools))
        before = _forgetful(model, _followed(asked, draft))
        last_word = f"Bergen{number}" if calls else text
        ends = [*dialect.ends, "</s>"]
        after = decode(before).rpartition(last_word)[2]
        end = min(
            (end for end in ends if end in after),
            key=lambda end: (after.find(end), len(end)),
            default=ends[0],
        )
        if (border := next_message(dialect)) and after.partition(end)[0].endswith(dialect.calls.close[0]):
            end = border.removesuffix(dialect.turn.open) + end
        if not output.endswith(tuple(_OWN_STOPS.get(dialect.name, ()))):
            ids += tokenizer.encode(end, add_special_tokens=False)

        # Not every engine sends the stop token.
        model.engine = ScriptedEngine(
            ids[:-1] if rng.random() < 0.2 and decode(ids[-1:]) in ends else ids, batch=rng.choice([1, 16])
        )
        turn, _ = await ask(model, asked)
        whole = _followed(last, as_message(turn))
        earlier, mark = decode(_forgetful(model, last)), _last_said(asked)
        last = whole
        asked = _followed(asked, as_message(turn, reasoning=not (discards and calls)))
        now, before = model.prepare(asked).ids, _forgetful(model, whole)
        words = [word for word in (thought, text, calls and last_word, _last_said(asked)) if word]
        steps.append(
            Step(
                is_kept=decode(before).startswith(earlier[: earlier.rindex(mark)])
                and all(word in decode(before) for word in words),
                is_exact=now[: len(prompt) + len(ids)] == prompt + ids,
                is_as_before=_undated(decode(now).rpartition(mark)[2])
                == _undated(decode(before).rpartition(mark)[2]),
                says_all=all(word in decode(now) for word in words if word in decode(before)),
                prompt=prompt,
                reply=ids,
                following=asked,
                next_prompt=now,
            )
        )
        if not steps[-1].is_exact:
            break
    return steps


def _split(tokenizer, id, rng):
    piece = tokenizer.convert_ids_to_tokens(id)
    return tokenizer.convert_tokens_to_ids(list(piece)) if piece in _PAIRS and rng.random() < 0.5 else [id]


def _followed(asked, message):
    word = f"Next{len(asked.messages)}"
    following = [result(call.id, word) for call in message.tool_calls] or [user(word)]
    return replace(asked, messages=(*asked.messages, message, *following))


def _last_said(asked):
    return asked.messages[-1].content


def _forgetful(model, asked):
    return model.prepare(replace(asked, caller="another key")).ids


def _undated(text):
    return re.sub(r"\d", "0", text)

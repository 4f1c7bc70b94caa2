"""Coverage-guided fuzzing of the parser in every dialect: `make fuzz`.

An input chooses a dialect, options, a prompt, a finish reason and an output in chunks, which are fed as text
or as token ids. No output may raise, the events must be in order, and the turn must depend on neither the
chunks nor the fast path. Other inputs check that no wrong call comes of good calls with one marker dropped or
doubled, of a call that Markdown only shows, or of a value that holds markup.
Replay a finding with `python -m tests.fuzz FILE`.
"""

import sys
from functools import cache
from random import Random

import atheris
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

with atheris.instrument_imports(include=["thinkroute.actors.parser"]):
    from thinkroute.actors import Parser, dialect_names, get_dialect, parse

from tests.support import files
from tests.support.damage import STRINGS, damage, wrong_calls
from tests.support.parsing import SlowParser, by_feed, even_chunks, streamed
from tests.support.writing import SAMPLE, SHOWN, call_spec, calls_text, prompt_of, shown, tools_for
from thinkroute.actors.parser.lexicon import first_token, markers_of
from thinkroute.actors.parser.writing import open_answer
from thinkroute.schemas import Options, TagCalls

NAMES = dialect_names()
TOOLS = tools_for(SAMPLE)
WORDS = ["get", "now", "city", "tags", "item", "name", "arguments", "input", "final", "analysis", "word"]
WORDS += ["\n\n", "\n```\n", "```json\n", "~~~", "\u2003", "é", "🎉", '\\"', "\\u00", "\\ud83d", "'''"]
WORDS += ["NaN", "1e999", "None", "<tools>", '{"name": "now", "arguments": {}}', "[now()]"]
WORDS += ["\n> ", "\n    ", "``", "<parameter>", "</div>", "“", "”", "f'", "r'"]
VALUES = [*STRINGS, 0, -7, 2.5, True, [], ["x", "y"], [1, [2]], {"k": "x", "v": 2}, [{"k": "x"}, {"k": "y"}]]
MARKDOWN = [" word", "\n", "\n\n", "`", "> ", "    ", "``", "\t", "\n```\n```\n", "."]
KEYS = ["path", "limit", "text", "mode"]


@cache
def pieces_of(name):
    """Bytes from 128 up stand for these, since mutation would take long to spell a marker."""
    call = calls_text(name, SAMPLE)
    step = len(call) // 16
    cuts = range(step, len(call), step)
    slips = [text for text, _ in damage(name, call)]
    parts = [*(call[:n] for n in cuts), *(call[n:] for n in cuts), *slips[:: len(slips) // 24 + 1]]
    return [*markers_of(get_dialect(name)), *WORDS, call, *parts]


@cache
def tokenizer_of(name):
    """A tokenizer with a token for each byte, and a special one for the first token of each marker."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: number for number, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([first_token(marker) for marker in markers_of(get_dialect(name))])
    return tokenizer


def check(data):
    if len(data) < 6:
        return
    dialect, flags, setting, prefilled, size, *body = data
    name = NAMES[dialect % len(NAMES)]
    if setting >= 144:
        other = check_damage if setting >= 216 else check_file if setting >= 168 else check_shown
        if get_dialect(name).calls:
            other(name, flags, prefilled, size % 8 + 1, body)
        return
    pieces = pieces_of(name)
    chunks = [chr(byte) if byte < 128 else pieces[(byte - 128) % len(pieces)] for byte in body]
    options = Options(
        thinking=(None, True, False)[setting % 3],
        unclosed=(None, "reasoning", "content")[setting // 3 % 3],
        repairs=setting // 9 % 4 > 0,
        stream_reasoning=not flags & 1,
        include_reasoning=not flags & 2,
        force_nonempty_content=bool(flags & 4),
        whitespace="preserve" if flags & 8 else "trim",
    )
    prompt = None
    if flags & 16:
        prompt, chunks = prompt_of(name) + "".join(chunks[: prefilled % 8]), chunks[prefilled % 8 :]
    setup = {"prompt": prompt, "tools": None if flags & 32 else TOOLS, "options": options}
    finish, output = "length" if flags & 64 else "stop", "".join(chunks)
    if flags & 128:
        # Each chunk is encoded alone, so a marker that spans two is spelled from ordinary tokens.
        setup["tokenizer"] = tokenizer_of(name)
        chunks = [setup["tokenizer"].encode(chunk).ids for chunk in chunks]
        output = [token for chunk in chunks for token in chunk]

    whole = parse(name, output, finish=finish, **setup)
    even = even_chunks(output, size % 8 + 1)
    assert streamed(name, chunks, finish, **setup) == whole, (name, chunks, finish, setup)
    assert streamed(name, even, finish, **setup) == whole, (name, even, finish, setup)
    fast, slow = (by_feed(kind(name, **setup), even, finish) for kind in (Parser, SlowParser))
    assert fast == slow, (name, even, finish, setup)


def check_damage(name, flags, place, size, body):
    """Each byte adds an argument to one of two calls."""
    calls = [("read", {}), ("run", {})]
    for byte in body[:6]:
        calls[byte % 2][1][KEYS[byte // 2 % 4]] = VALUES[byte // 8 % len(VALUES)]
    slips = list(damage(name, calls_text(name, calls)))
    if not slips:
        return
    output, exempt = slips[place % len(slips)]
    setup = {"prompt": prompt_of(name), "tools": tools_for(calls)}
    if flags & 128:
        setup["tokenizer"] = tokenizer_of(name)
    turn = streamed(
        name, even_chunks(setup["tokenizer"].encode(output).ids if flags & 128 else output, size), **setup
    )
    assert exempt or not wrong_calls(turn, calls), (name, output)


def check_shown(name, flags, form, size, body):
    """Each byte adds a piece of Markdown to a paragraph before the example."""
    before = "".join(MARKDOWN[byte % len(MARKDOWN)] for byte in body)
    example = shown(name, list(SHOWN)[form % len(SHOWN)], files.EXAMPLES[: flags % 3 + 1])
    setup = files.setup_of(name)
    setup["prompt"] += open_answer(get_dialect(name), "undecided")
    output = f"So{before}.\n\n{example}"
    assert not streamed(name, even_chunks(output, size), **setup).tool_calls, (name, output)


def check_file(name, flags, place, size, body):
    """Each byte adds a whole call, an XML element or a word to a file, whose start or end is then cut off."""
    parts = [calls_text(name, [call]) for call in files.EXAMPLES] + MARKDOWN[:6]
    text = "".join(parts[byte % len(parts)] if byte < 192 else files.xml(Random(byte)) for byte in body[:8])
    text = text[: len(text) * place // 255] if flags & 1 else text[len(text) * place // 255 :]
    if has_two_readings(name, text):
        return
    arguments = [("path", "a"), ("text", text)]
    calls = [
        ("write", dict(arguments[:: 1 if flags & 2 else -1])),
        *[("shell", {"cmd": "ls"})] * (flags // 4 % 2),
    ]
    output = calls_text(name, calls)
    turn = streamed(name, even_chunks(output, size), **files.setup_of(name))
    assert files.verdict(calls, turn) != "wrong", (name, output)


def has_two_readings(name, text):
    """The file begins with the rest of a key's tag, which then looks doubled, or ends with a spare closer."""
    spec = call_spec(name)
    if not isinstance(spec, TagCalls):
        return False
    key_ends = tuple(filter(None, (spec.key.close, spec.string_key, spec.json_key, spec.type_end)))
    return text.startswith(key_ends) or text.rstrip().endswith(spec.value.close)


if __name__ == "__main__":
    atheris.Setup([sys.argv[0], "-max_len=48", *sys.argv[1:]], check)
    atheris.Fuzz()

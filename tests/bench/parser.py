"""The parser on its own: every dialect against qwen3, how time and memory grow, and the cost of opening."""

import gc
import tracemalloc
from functools import partial

from tests.bench import drivers
from tests.bench.workloads import TOOLS, best_times, load_tokenizer, workload
from tests.support.writing import FAMILIES, prompt_of
from thinkroute.actors import Parser, fold

TURN = "<|im_start|>assistant\n"
JSON_CALL = '<tool_call>\n{"name": "write_file", "arguments": {"content": '
TAG_CALL = "<tool_call>\n<function=write_file>\n<parameter="

# Dialect, beginning, the tokens that repeat, ending, and the calls' statuses that must come out.
GROWTH = {
    "prose": ("qwen3", "", [" word", " <", " b", ".\n"], "", []),
    "endless whitespace": ("qwen3", "a", [" ", "\n"], "b", []),
    "whitespace after an opener": ("qwen3", "<tool_call>", [" ", "\n"], "b", []),
    "whitespace in a value": (
        "qwen3_coder",
        TAG_CALL + "content>\na</parameter>",
        [" ", "\n"],
        "</function>",
        ["ok"],
    ),
    "half markers": ("qwen3", "<think>", ["</", "thi", "<tool", "_ca"], "", []),
    "false openers": ("qwen3", "a", ["<tool_call>", "{", "x"], "", []),
    "backticks": ("qwen3", "<think>", ["`", "``", "`</think>`"], "", []),
    "one endless fence": ("qwen3", "a\n", ["```"], "", []),
    "held draft": ("qwen3", f'<think>{JSON_CALL}"', [" word", '\\"', "\\n"], '"}}', ["ok"]),
    "huge JSON string": ("qwen3", f'{JSON_CALL}"', [" word", '\\"', "\\n"], '"}}', ["ok"]),
    "huge JSON array": ("qwen3", f"{JSON_CALL}[", ["12", ", ", '"', "a", '", '], "0]}}", ["ok"]),
    "huge raw string": (
        "qwen3_coder",
        TAG_CALL + "content>\n",
        [" word", "\n", "</parameter>", "x"],
        "</parameter>",
        ["ok"],
    ),
    "huge raw array": (
        "qwen3_coder",
        TAG_CALL + "rows>\n[",
        ["12", ", ", "'a'", ", "],
        "]</parameter>",
        ["ok"],
    ),
    "JSON answer that could be a call": (
        "qwen3",
        '{"name": "write_file", "arguments": {"content": "',
        [" word", "\\n"],
        '"}} So.',
        [],
    ),
    "nested objects that start lines": ("qwen3", "a", ["\n{", '"arguments"', ":", " ["], "", []),
    "many calls without markers": (
        "qwen3",
        "a",
        ["<tools>", '{"name": "read_file"', ', "arguments":', " {}}"],
        "",
        ["ok"] * 250,
    ),
    "unclosed values": (
        "minimax_m2",
        "</think><minimax:tool_call>",
        ['\n<invoke name="', "read_file", '">\n', '<parameter name="path">', "a\n</invoke>"],
        "",
        ["ok"] * 200,
    ),
    "calls inside a value": (
        "qwen3_coder",
        TAG_CALL + "content>\n",
        ["\n<function=", "read_file", ">", "\n</function>"],
        "\n</parameter>",
        ["ok"],
    ),
    "XML in a value": (
        "minimax_m2",
        '</think><minimax:tool_call><invoke name="write_file"><parameter name="content">',
        ['\n<parameter name="', "a", '">', "1", "</parameter>"],
        "</parameter></invoke>",
        ["ok"],
    ),
    "closing tags in a value": (
        "qwen3_coder",
        TAG_CALL + "content>\n<parameter>",
        ["</parameter>", "</a>"],
        "a\n</parameter>",
        ["ok"],
    ),
    "many calls with raw strings": (
        "gemma4",
        "",
        ["<|tool_call>", "call:read_file{", 'path:<|"|>a', '<|"|>}<tool_call|>'],
        "",
        ["ok"] * 250,
    ),
    "many calls in a sibling's tags": (
        "qwen3",
        "",
        ["<tool_call><function=", "read_file>", "<parameter=path>a", "</parameter></function></tool_call>"],
        "",
        ["ok"] * 250,
    ),
    "many shown calls": ("qwen3", "a", [" `", JSON_CALL.replace("\n", ""), '"a"}}', "`"], "", []),
    "shown message borders": ("gpt_oss", "<|channel|>final<|message|>\n> a", ["<|end|>"], "b", []),
    "closing think markers": ("qwen3", "a", ["</think>", "\n"], "b", []),
    "keys inside a raw string": (
        "gemma4",
        '<|tool_call>call:write_file{content:<|"|>',
        ["a", ",", "path", ":"],
        '.<|"|>}',
        ["ok"],
    ),
    "huge Python array": ("olmo3", "<function_calls>f(a=[", ["12", ", ", "'a'", ", "], "])", ["ok"]),
}


def dialects(tokenizer):
    print("\nµs of CPU a token at 2,000 tokens, and the ratio to qwen3")
    print(f"{'dialect':18}{'prose':>7}{'':7}{'call':>7}")
    costs = []
    for kind in ("tools", "json"):
        works, runs = {name: workload(tokenizer, kind, 2000, name) for name in FAMILIES}, {}
        for name, work in works.items():
            runs[name] = drivers.joined(drivers.ours, work, tokenizer)
        costs.append({name: time / len(works[name].ids) * 1e6 for name, time in best_times(runs, 30).items()})
    for name in FAMILIES:
        print(f"{name:18}", *(f"{cost[name]:6.2f} {cost[name] / cost['qwen3']:5.2f}×" for cost in costs))


def growth(tokenizer):
    print("\nTime for 100,000 tokens over time for 10,000")

    def text_run(dialect, begin, unit, end, statuses):
        def run(count):
            parser = Parser(dialect, prompt=prompt_of(dialect), tools=TOOLS)
            events = list(parser.feed(begin))
            for text in unit * (count // len(unit)):
                events += parser.feed(text)
            events += (*parser.feed(end), *parser.finish())
            return events

        assert [call.status for call in fold(run(1000)).tool_calls] == statuses
        return run

    def invalid_bytes(count):
        parser, token = Parser("qwen3", tokenizer=tokenizer), tokenizer.convert_tokens_to_ids("ð")
        return [event for _ in range(count) for event in parser.feed_ids([token])] + list(parser.finish())

    assert fold(invalid_bytes(1000)).content == "\ufffd" * 1000
    runs = {name: text_run(*spec) for name, spec in GROWTH.items()} | {"invalid bytes as ids": invalid_bytes}
    for name, run in runs.items():
        # Ten short runs against one long: a short one alone would more often find a quiet moment.
        sizes = {"short": [10000] * 10, "long": [100000]}
        times = best_times({key: partial(run_each, run, counts) for key, counts in sizes.items()}, 9, 6)
        print(f"{name:34}{times['long'] / times['short'] * 10:5.1f}×  {times['long'] * 10:6.2f} µs a token")


def run_each(run, counts):
    for count in counts:
        run(count)


def memory(tokenizer):
    work = workload(tokenizer, "tools", 80000)
    parser = Parser(work.dialect, prompt=work.prompt, tools=work.tools)
    drivers.ours(work, tokenizer)[0]()  # the dialect's tables are built once, and are not the stream's
    tracemalloc.start()
    for text in work.texts:
        parser.feed(text)
    kept, _ = tracemalloc.get_traced_memory()
    del parser
    gc.collect()
    shared, _ = tracemalloc.get_traced_memory()
    print(f"\nKept by a parser after {len(work.texts):,} tokens of prose: {kept - shared} bytes")
    print(f"Kept in the tables that streams share: {shared} bytes")
    tracemalloc.stop()


def opening(tokenizer):
    print("\nOpening with 100 tools: a prompt of 100,000 tokens over a short one")
    tools = [{"name": f"tool_{n}", "input_schema": TOOLS[0]["function"]["parameters"]} for n in range(100)]
    texts = {
        size: "<|im_start|>user\n" + " word" * size + f"<|im_end|>\n{TURN}<think>\n" for size in (10, 100000)
    }
    for form, prompts in (("text", texts), ("ids", {n: tokenizer.encode(text) for n, text in texts.items()})):

        def open_many(prompt):
            return [Parser("qwen3", prompt=prompt, tools=tools, tokenizer=tokenizer) for _ in range(200)]

        assert open_many(prompts[100000])[0].phase == "reasoning"
        times = best_times({n: lambda prompt=prompt: open_many(prompt) for n, prompt in prompts.items()}, 9)
        print(f"{form:28}{times[100000] / times[10]:5.2f}×  {times[100000] / 200 * 1e6:6.0f} µs")


if __name__ == "__main__":
    loaded = load_tokenizer()
    for part in (dialects, growth, memory, opening):
        part(loaded)

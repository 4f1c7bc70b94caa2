"""Record the example streams from a real model: python examples/record.py [NAME...]

Needs the `embedded` extra, and on a CPU 12 GB of memory.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import anyio

from thinkroute import EmbeddedEngine, Message, Model, Request, Router, Sampling, Tool
from thinkroute.router.recordings import Recorder

MODEL = "HuggingFaceTB/SmolLM3-3B"


class Example(NamedTuple):
    system: str
    question: str
    max_tokens: int
    thinking: bool = False
    tools: tuple[Tool, ...] = ()

    def request(self) -> Request:
        return Request(
            model=MODEL,
            messages=(
                Message(role="system", content=self.system),
                Message(role="user", content=self.question),
            ),
            tools=self.tools,
            thinking=self.thinking,
            sampling=Sampling(max_tokens=self.max_tokens, seed=1),
        )


def tool(name: str, description: str, *strings: str) -> Tool:
    properties = {key: {"type": "string"} for key in strings}
    parameters = {"type": "object", "properties": properties, "required": list(strings)}
    return Tool(name=name, description=description, parameters=parameters)


WEATHER = (tool("get_weather", "Get the current weather in a city.", "city"),)
FILES = (tool("write_file", "Write a text file.", "path", "content"),)
THINK = "Think briefly, then answer in one sentence."

EXAMPLES = {
    "thought-answer": Example(THINK, "What is 12 times 11?", 260, thinking=True),
    "thinking-off": Example("Be brief.", "Show a Python one-liner that reverses a string.", 70),
    "one-call": Example("Be brief.", "What is the weather in Oslo?", 60, tools=WEATHER),
    "parallel-calls": Example(
        "Call the tool once for each city.", "What is the weather in Lima and in Nairobi?", 90, tools=WEATHER
    ),
    "code-in-a-call": Example(
        "Use the tools.", 'Write hello.py, which prints "1 < 2" if that is true.', 100, tools=FILES
    ),
    "empty-thought-call": Example(
        "Think briefly, then use the tools.",
        "Do I need an umbrella in Bergen right now?",
        220,
        thinking=True,
        tools=WEATHER,
    ),
    "non-latin-emoji": Example(
        "Be brief.", "Say good morning in Japanese, Russian and Arabic, each with an emoji.", 90
    ),
    "cut-mid-thought": Example(THINK, "How many primes are there below 100?", 48, thinking=True),
    "cut-mid-answer": Example("Be brief.", "Why is the sky blue?", 90),
}


async def record(names: list[str], folder: Path = Path(__file__).parent) -> None:
    async with Model.load(MODEL, EmbeddedEngine(MODEL)) as model, Router() as router:
        for name in names:
            example = EXAMPLES[name]
            recorder = Recorder(title=example.question)
            stream = await model.open(router, model.prepare(example.request()), id=name, recorder=recorder)
            finished = await stream.wait()
            recorder.save(folder / f"{name}.jsonl", finished)
            print(f"{name}: {stream.output_tokens} tokens, {finished.reason}")


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(EXAMPLES):
        sys.exit(f"No example is named {', '.join(unknown)}. Choose from: {', '.join(EXAMPLES)}.")
    anyio.run(record, sys.argv[1:] or list(EXAMPLES))

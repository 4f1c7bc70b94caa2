"""An agent's tool loop as one training sample: python examples/rollouts.py http://127.0.0.1:8000/v1

It prints `ids`, `loss_mask` and `logprobs`, with one entry for each token. The mask is 1 where the model
sampled the token. It is 0 for prompts, tool results, and whatever the server wrote for the model.
"""

import json
import os
import sys
from dataclasses import asdict, dataclass, field
from typing import Any

from openai import OpenAI

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS: Any = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]
MAX_TURNS = 8


@dataclass
class Sample:
    ids: list[int] = field(default_factory=list)
    loss_mask: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def add(self, reply: dict[str, Any]) -> None:
        """Append what is new in a reply's prompt, and then the reply."""
        prompt, choice = reply["prompt_token_ids"], reply["choices"][0]
        if prompt[: len(self.ids)] != self.ids:
            raise ValueError(
                "This prompt doesn't extend the last prompt and its reply, so the turns aren't one sequence. "
                "The history was edited, the chat template rewrote it, or the server no longer remembers "
                "the turn. Start a new sample here."
            )
        given = len(prompt) - len(self.ids)
        self.ids = prompt + choice["token_ids"]
        self.loss_mask += [0] * given + choice["sampled_mask"]
        self.logprobs += [0.0] * given + [entry["logprob"] for entry in choice["logprobs"]["content"]]


def get_weather(arguments: str) -> str:
    return "Sunny, 21 degrees."  # your tool


def rollout(client: OpenAI, task: str) -> Sample:
    sample = Sample()
    messages: list[Any] = [{"role": "user", "content": task}]
    for _ in range(MAX_TURNS):
        reply = client.chat.completions.create(
            model="any", messages=messages, tools=TOOLS, logprobs=True, extra_body={"return_token_ids": True}
        ).to_dict()
        sample.add(reply)
        message = reply["choices"][0]["message"]
        if not message.get("tool_calls"):
            break
        messages.append(message)  # unchanged, so that the server knows the turn and keeps its ids
        for call in message["tool_calls"]:
            result = get_weather(call["function"]["arguments"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return sample


if __name__ == "__main__":
    with OpenAI(base_url=sys.argv[1], api_key=os.environ.get("THINKROUTE_API_KEY", "none")) as client:
        print(json.dumps(asdict(rollout(client, "What is the weather in Oslo?"))))

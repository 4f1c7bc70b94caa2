"""A streamed tool loop in pydantic-ai, for each model expression among the arguments."""

import asyncio
import sys
from pathlib import Path

from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

CLASSES = (AnthropicModel, AnthropicProvider, OpenAIChatModel, OpenAIProvider, OpenAIResponsesModel)


def look_up(topic: str) -> str:
    """Look a topic up."""
    Path("ran").touch()
    return f"All about {topic}."


async def main():
    for model in sys.argv[1:]:
        agent = Agent(eval(model, {each.__name__: each for each in CLASSES}), tools=[look_up])
        try:
            async with agent.run_stream("Look up two things.") as result:
                print(await result.get_output())
        except Exception as error:
            print(repr(error))


asyncio.run(main())

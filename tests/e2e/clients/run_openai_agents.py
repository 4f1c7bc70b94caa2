"""A streamed tool loop in openai-agents, for each model expression among the arguments."""

import asyncio
import sys
from pathlib import Path

import agents
from openai import AsyncOpenAI


@agents.function_tool
def look_up(topic: str) -> str:
    """Look a topic up."""
    Path("ran").touch()
    return f"All about {topic}."


async def main():
    for model in sys.argv[1:]:
        model = eval(model, {"AsyncOpenAI": AsyncOpenAI, **vars(agents)})
        agent = agents.Agent(name="helper", model=model, tools=[look_up])
        result = agents.Runner.run_streamed(agent, "Look up two things.")
        try:
            async for _ in result.stream_events():
                pass
            print(result.final_output)
        except Exception as error:
            print(repr(error))


asyncio.run(main())

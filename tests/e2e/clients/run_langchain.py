"""A streamed tool loop in LangChain, for each model expression among the arguments."""

import sys
from pathlib import Path

from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI


def look_up(topic: str) -> str:
    """Look a topic up."""
    Path("ran").touch()
    return f"All about {topic}."


for model in sys.argv[1:]:
    agent = create_agent(eval(model, {"ChatAnthropic": ChatAnthropic, "ChatOpenAI": ChatOpenAI}), [look_up])
    try:
        parts = list(agent.stream({"messages": "Look up two things."}, stream_mode=["messages", "values"]))
        print([part for mode, part in parts if mode == "values"][-1]["messages"][-1].text)
    except Exception as error:
        print(repr(error))

"""The words and fields that switch thinking, on every API."""

import json

import pytest

from tests.router.adapters.support import read, whole
from thinkroute.router.adapters import CHAT, MESSAGES, RESPONSES
from thinkroute.schemas import Finished


@pytest.mark.parametrize(
    ("word", "thinking"),
    [("off", False), ("OFF", False), ("none", False), ("disabled", False), ("on", True), ("auto", None)],
)
def test_a_switch_may_stand_wherever_an_effort_does(adapter, word, thinking):
    places = [
        {"reasoning_effort": word},
        {"reasoning": {"effort": word}},
        {"chat_template_kwargs": {"reasoning_effort": word}},
    ]
    if adapter is MESSAGES:
        places.append({"output_config": {"effort": word}})
    for fields in places:
        request = read(adapter, **fields).request
        assert (request.thinking, request.effort, request.ignored) == (thinking, None, ()), fields


def test_off_wins_over_another_field_but_not_over_a_template_variable(adapter):
    fields = {"reasoning_effort": "off", "thinking": {"type": "adaptive"}}
    assert read(adapter, **fields).request.thinking is False
    assert read(adapter, **fields, chat_template_kwargs={"enable_thinking": True}).request.thinking is True


def test_a_response_repeats_off_as_the_apis_own_word():
    reply = whole(RESPONSES, [Finished(reason="stop")], reasoning={"effort": "off"})
    assert json.loads(reply.body)["reasoning"]["effort"] == "none"


def test_what_is_unusable_in_another_apis_field_is_listed():
    request = read(CHAT, thinking="yes", reasoning={"effort": "low", "max_tokens": 5}).request
    assert (request.effort, request.ignored) == ("low", ("thinking", "reasoning.max_tokens"))

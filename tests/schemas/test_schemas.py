import pickle

import msgspec
import pytest

from thinkroute import schemas
from thinkroute.schemas import (
    ContentChunk,
    End,
    Event,
    Finished,
    InvalidOptions,
    Options,
    PromptTooLong,
    ReasoningChunk,
    ReasoningRetracted,
    Text,
    ThinkrouteError,
    ToolCall,
    ToolCallDelta,
    ToolCallStart,
    Usage,
)

EVENTS = {
    "reasoning_chunk": ReasoningChunk(text="Hm"),
    "content_chunk": ContentChunk(text="é\n"),
    "tool_call_start": ToolCallStart(index=0, id="c", name="f"),
    "tool_call_delta": ToolCallDelta(index=0, text="{"),
    "tool_call": ToolCall(index=0, id="c", name="f", arguments="{", status="truncated"),
    "reasoning_retracted": ReasoningRetracted(),
    "finished": Finished(reason="length", fragment="</th", usage=Usage(output_tokens=3)),
}


@pytest.mark.parametrize(("tag", "event"), EVENTS.items())
def test_an_event_round_trips_under_its_tag(tag, event):
    data = msgspec.json.encode(event)
    assert msgspec.json.decode(data)["type"] == event.type == tag
    assert msgspec.json.decode(data, type=Event) == event


@pytest.mark.parametrize("event", [event for event in EVENTS.values() if event.__struct_fields__])
def test_an_event_is_frozen_and_takes_keywords_only(event):
    with pytest.raises(AttributeError):
        setattr(event, event.__struct_fields__[0], None)
    with pytest.raises(TypeError):
        type(event)(*msgspec.structs.astuple(event))


def test_items_take_their_main_fields_by_position():
    assert (Text("a").tokens, Text("a", 3).tokens) == (1, 3)
    assert End("stop", Usage(), error=None) == End(reason="stop", usage=Usage())


@pytest.mark.parametrize("fields", [{"unclosed": "answer"}, {"whitespace": "keep"}])
def test_a_wrong_option_is_named(fields):
    with pytest.raises(InvalidOptions, match=next(iter(fields))):
        Options(**fields)


def test_every_exception_has_the_one_base():
    exported = [getattr(schemas, name) for name in schemas.__all__]
    errors = [kind for kind in exported if isinstance(kind, type) and issubclass(kind, BaseException)]
    assert errors
    assert all(issubclass(kind, ThinkrouteError) for kind in errors)


@pytest.mark.parametrize("error", [PromptTooLong(9, 7), schemas.RequestTooLarge("Big.", param="tools")])
def test_an_error_with_fields_crosses_to_another_process(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))

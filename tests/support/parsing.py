"""Feeding a parser in pieces, and what must hold of any stream of events."""

import json

import msgspec

from thinkroute.actors import Parser, fold
from thinkroute.schemas import Event, Finished, ToolCall, ToolCallDelta, ToolCallStart


class SlowParser(Parser):
    """A parser without its fast path, so that every token goes to the machine."""

    def feed(self, text):
        return self._advance(text)


def by_feed(parser, chunks, finish="stop"):
    """The events of each chunk and then of the ending, with neighbours that carry one kind of text joined."""
    steps = [parser.feed(chunk) if isinstance(chunk, str) else parser.feed_ids(chunk) for chunk in chunks]
    joined = []
    for events in (*steps, parser.finish(finish)):
        joined.append([])
        for event in events:
            if joined[-1] and hasattr(event, "text") and type(joined[-1][-1]) is type(event):
                event = msgspec.structs.replace(event, text=joined[-1].pop().text + event.text)
            joined[-1].append(event)
    return joined


def events_of(dialect, chunks, finish="stop", **setup):
    parser = Parser(dialect, **setup)
    events = []
    for chunk in chunks:
        events += parser.feed(chunk) if isinstance(chunk, str) else parser.feed_ids(chunk)
    events += parser.finish(finish)
    check_events(events)
    return events


def streamed(dialect, chunks, finish="stop", **setup):
    return fold(events_of(dialect, chunks, finish, **setup))


def even_chunks(text, size):
    return [text[start : start + size] for start in range(0, len(text), size)]


def token_texts(tokenizer, ids):
    """Each token's text, as a server's detokenizer gives it."""
    from tokenizers.decoders import DecodeStream

    stream = DecodeStream(skip_special_tokens=False)
    return [stream.step(tokenizer.backend_tokenizer, token) or "" for token in ids]


def random_chunks(text, rng):
    longest, start = rng.choice([2, 4, 9, 40]), 0
    while start < len(text):
        size = rng.randint(1, longest)
        yield text[start : start + size]
        start += size


def check_events(events):
    """Rules 2 and 19: one ending, no empty text, and each call as a start, its deltas and its whole."""
    assert [type(event) is Finished for event in events] == [False] * (len(events) - 1) + [True]
    assert msgspec.json.decode(msgspec.json.encode(events), type=list[Event]) == events
    start, deltas, count = None, [], 0
    for event in events:
        assert getattr(event, "text", None) != ""
        if isinstance(event, ToolCallStart):
            assert start is None and event.index == count
            start, deltas, count = event, [], count + 1
        elif isinstance(event, ToolCallDelta):
            assert event.index == start.index
            deltas.append(event.text)
        elif isinstance(event, ToolCall):
            assert (event.index, event.id, event.name) == (start.index, start.id, start.name)
            assert event.arguments == "".join(deltas)
            if event.status == "ok":
                assert isinstance(json.loads(event.arguments, parse_int=str), dict)
            start = None
        else:
            assert start is None

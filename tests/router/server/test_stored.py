"""What must hold of a response made on `one` server and asked for on an `other`, which may be the same."""

from itertools import groupby

import openai
import pytest

from tests.router.server.wire import (
    RESPONSES,
    STALLS,
    frames,
    gpt,
    http,
    read_until,
    refusal,
    streamed_or_not,
    streaming,
)
from tests.support.redis import redis_server, replica_app
from tests.support.server import eventually, in_process
from tests.support.upstream import Reply


class StoredResponses:
    @streamed_or_not
    def test_a_response_is_retrieved_and_continued_at_once(self, one, other, upstream, stream):
        upstream.script("<think>Hm.</think>Blue.")
        made = gpt(one).responses.create(model="m", input="Sky?", instructions="Be terse.", stream=stream)
        made = list(made)[-1].response if stream else made

        second = gpt(other).responses.create(model="m", input="Grass?", previous_response_id=made.id)
        gpt(one).responses.create(model="m", input="Sand?", previous_response_id=second.id)

        assert gpt(other).responses.retrieve(made.id) == made
        prompt = upstream.prompt()
        assert prompt.index("Sky?") < prompt.index("Blue.") < prompt.index("Grass?") < prompt.index("Sand?")
        assert "Be terse." not in prompt
        items = list(gpt(one).responses.input_items.list(second.id, order="asc", limit=1))
        assert [item.content[0].text for item in items] == ["Sky?", "Hm.", "Blue.", "Grass?"]

    def test_a_replay_has_the_same_frames_from_any_number(self, one, other):
        with streaming(one, RESPONSES) as (id, events):
            # A keep-alive repeats a number.
            live = [next(same) for _, same in groupby(events, lambda event: event["sequence_number"])]
        for after in range(-1, len(live)):
            reply = http.get(f"{other.url}{RESPONSES}/{id}?stream=true&starting_after={after}")
            assert list(frames(reply.text.splitlines())) == live[after + 1 :]

    def test_a_background_response_outlives_its_connection_and_resumes(self, one, other, upstream):
        words = [f" {n}" for n in range(30)]
        upstream.script(Reply(["<think>Hm.</think>", "Go", *words], delay=0.02))
        with streaming(one, RESPONSES, background=True) as (id, events):
            seen = read_until(events, "Go")

        with gpt(other).responses.stream(response_id=id, starting_after=seen[-1]["sequence_number"]) as rest:
            deltas = [event.delta for event in rest if event.type == "response.output_text.delta"]
            assert rest.get_final_response().output_text == "Go" + "".join(words)
        assert deltas == words

    def test_a_background_response_is_polled_and_cancelled(self, one, other, upstream):
        upstream.script(STALLS)
        id = gpt(one).responses.create(model="m", input="Hi", background=True).id
        responses = gpt(other).responses
        assert responses.retrieve(id).status == "in_progress"
        eventually(lambda: responses.retrieve(id).output_text == "So far")
        with pytest.raises(openai.BadRequestError, match="in progress"):
            responses.create(model="m", input="And?", previous_response_id=id)

        cancelled = responses.cancel(id)

        assert (cancelled.status, cancelled.output_text) == ("cancelled", "So far ")
        assert responses.cancel(id) == gpt(one).responses.retrieve(id) == cancelled
        eventually(lambda: upstream.disconnects)

    def test_a_disconnect_stores_the_response_as_cancelled(self, one, other, upstream):
        upstream.script(STALLS)
        with streaming(one, RESPONSES) as (id, events):
            read_until(events, "So far")
            assert "background" in refusal(http.post(f"{other.url}{RESPONSES}/{id}/cancel"), 400)
        eventually(lambda: gpt(other).responses.retrieve(id).status == "cancelled")
        assert gpt(other).responses.retrieve(id).output_text == "So far "

    @pytest.mark.parametrize("running", [False, True])
    def test_a_deleted_response_stays_deleted(self, one, other, upstream, running):
        upstream.script(STALLS if running else "Hello.")
        id = gpt(one).responses.create(model="m", input="Hi", background=running).id
        eventually(lambda: upstream.requests)
        gpt(other).responses.delete(id)
        eventually(lambda: upstream.active == 0)
        for server in (one, other):
            assert "No response" in refusal(http.get(f"{server.url}{RESPONSES}/{id}"), 404)

    def test_store_false_keeps_nothing(self, one, other):
        id = gpt(one).responses.create(model="m", input="Hi", store=False).id
        with pytest.raises(openai.NotFoundError):
            gpt(other).responses.retrieve(id)
        with pytest.raises(openai.BadRequestError, match="previous_response_id"):
            gpt(other).responses.create(model="m", input="And?", previous_response_id=id)

    @pytest.mark.parametrize(
        "query", ["?stream=maybe", "?stream=true&starting_after=x", "/input_items?limit=0"]
    )
    def test_a_bad_query_is_a_400(self, one, other, query):
        id = gpt(one).responses.create(model="m", input="Hi").id
        name = query.replace("&", "?").rpartition("?")[2].partition("=")[0]
        assert name in refusal(http.get(f"{other.url}{RESPONSES}/{id}{query}"), 400)


class TestOnOneServer(StoredResponses):
    @pytest.fixture(scope="class")
    @staticmethod
    def one(tokenizer, shared_upstream):
        with in_process(replica_app(tokenizer, shared_upstream)) as server:
            yield server

    @pytest.fixture
    def other(self, one, upstream):
        return one


class TestAcrossReplicas(StoredResponses):
    @pytest.fixture(scope="class")
    @staticmethod
    def pair(tokenizer, shared_upstream):
        with (
            redis_server() as redis,
            in_process(replica_app(tokenizer, shared_upstream, redis)) as one,
            in_process(replica_app(tokenizer, shared_upstream, redis)) as other,
        ):
            yield one, other

    @pytest.fixture
    def one(self, pair, upstream):
        return pair[0]

    @pytest.fixture
    def other(self, pair):
        return pair[1]

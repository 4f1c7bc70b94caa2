"""The inspector's routes, and the JSON that its page reads."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from tests.router.models.support import ScriptedEngine, encode, tiny_model
from tests.router.server.wire import CHAT, STALLS, post, streaming
from tests.support.asking import CALL, CITY
from tests.support.commands import ROOT
from tests.support.redis import redis_server
from tests.support.server import http, in_process
from thinkroute import ContentChunk, Model, UpstreamEngine, create_app
from thinkroute.router.inspector import folder as folder_module
from thinkroute.router.server import Settings
from thinkroute.router.server.http.responses import Subscribers
from thinkroute.router.server.inspecting import inspector_app
from thinkroute.router.stores.redis import RedisStore

ADMIN, USER = {"authorization": "Bearer admin"}, {"x-api-key": "user"}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]
HEADER = '{"format": "thinkroute-recording", "version": 1, "dialect": "qwen3"}\n'
API = ["streams", "stream?id=a", "prompt?id=a", "recording?id=a"]


class StreamList:
    def __init__(self, lines):
        self._frames = (json.loads(line[6:]) for line in lines if line.startswith("data: "))
        self.about, self.rows = next(self._frames), {}

    def until(self, condition):
        while True:
            self.update = update = next(self._frames)
            self.rows |= {row["key"]: row for row in update["rows"]}
            self.rows = {key: row for key, row in self.rows.items() if key not in update["removed"]}
            if not update["unread"] and condition(self.rows):
                return self.rows


@contextmanager
def listing(server):
    with http.stream("GET", f"{server.url}/inspect/api/streams", headers=ADMIN) as reply:
        yield StreamList(reply.raise_for_status().iter_lines())


def get(server, route, key):
    return http.get(f"{server.url}/inspect/api/{route}", params={"id": key}, headers=ADMIN)


def on_folder(folder):
    app = inspector_app(folder, Subscribers())

    async def without_lifespan(scope, receive, send):
        if scope["type"] == "http":
            return await app(scope, receive, send)
        for answer in ("lifespan.startup.complete", "lifespan.shutdown.complete"):
            await receive()
            await send({"type": answer})

    return in_process(without_lifespan)


def serving(*replies, model=None, **settings):
    model = model or tiny_model(ScriptedEngine(*replies))
    return in_process(create_app(model, admin_key="admin", settings=Settings(**settings)))


@pytest.mark.parametrize("api_keys", [(), ["user"]])
def test_only_the_admin_key_reads_and_anyone_gets_the_empty_page(start_app, api_keys):
    server = start_app(api_keys=api_keys, admin_key="admin")
    for prefix in ("/inspect", "/inspect/", "/v1/inspect", "//inspect/inspect"):
        page = http.get(server.url + prefix)
        assert page.headers["content-type"] == "text/html; charset=utf-8"
        assert "default-src 'none'" in page.headers["content-security-policy"]
        for route in [*API, "stream%0A", "streams?key=admin"]:
            url = f"{server.url}{prefix}/api/{route}"
            statuses = [http.get(url, headers=headers).status_code for headers in ({}, USER)]
            assert statuses == [401, 403 if api_keys else 401]
    assert http.get(f"{server.url}/inspect/views.py").status_code == 404


def test_there_is_no_inspector_without_an_admin_key(start_app, tmp_path):
    server = start_app(settings=Settings(record=tmp_path))
    paths = ["", *(f"/api/{route}" for route in API)]
    assert {http.get(f"{server.url}/inspect{path}").status_code for path in paths} == {404}


def test_a_stream_shows_while_it_runs_and_then_as_its_recording(start_app, upstream, tmp_path):
    upstream.script(STALLS)
    server = start_app(admin_key="admin", settings=Settings(record=tmp_path))
    with listing(server) as streams:
        with streaming(server, CHAT) as (id, _):
            assert streams.until(lambda rows: id in rows)[id]["state"] == "streaming"
            while not (live := get(server, "stream", id).json())["content"]:
                pass
            assert (live["reasoning"], live["content"], live["ending"]) == ("Hm.", "So far", None)
        row = streams.until(lambda rows: rows[id].get("recorded"))[id]
    assert (row["state"], row["troubles"]) == ("cancelled", ["cut"])
    assert "".join(token["text"] for token in get(server, "stream", id).json()["output"]) == "".join(
        STALLS.text
    )
    assert get(server, "recording", id).content == (tmp_path / f"{id}.jsonl").read_bytes()


@pytest.mark.parametrize("records", [False, True])
@pytest.mark.parametrize("opened_first", [False, True])
def test_each_trouble_is_found_with_or_without_recordings(tmp_path, records, opened_first):
    replies = [
        CALL,
        CALL.replace('"Oslo"', "Oslo?"),
        "<tool_call>" + CALL,
        "a" * 999,
        "<think>a<|im_end|>",
        "Rescued.",
        ("Half", RuntimeError()),
    ]
    with serving(*replies, record=tmp_path if records else None) as server, listing(server) as early:
        sent = [post(server, CHAT, tools=TOOLS, max_tokens=200) for _ in range(6)]
        with listing(server) as late:
            rows = (early if opened_first else late).until(
                lambda rows: (
                    [(row["state"] != "streaming", "recorded" in row) for row in rows.values()]
                    == [(True, records)] * 6
                )
            )
    rows = [rows[reply.headers["x-stream-id"]] for reply in sent]
    troubles = [[], ["bad_call"], ["repaired"], ["cut"], ["rescued"], ["error"]]
    assert [row.get("troubles", []) for row in rows] == troubles
    assert [row["labels"]["request_id"] for row in rows] == [one.headers["x-request-id"] for one in sent]
    assert rows[0]["calls"][0]["id"] == sent[0].json()["choices"][0]["message"]["tool_calls"][0]["id"]


def test_another_replicas_stream_shows_too(upstream):
    upstream.script(STALLS)
    with redis_server() as redis, ExitStack() as stack:
        one, other = (
            stack.enter_context(in_process(create_app(model, admin_key="admin", store=RedisStore(redis.url))))
            for model in (tiny_model(UpstreamEngine(upstream.url), retries=number) for number in (1, 2))
        )
        with listing(other) as streams:
            with streaming(one, CHAT) as (id, _):
                assert streams.until(lambda rows: id in rows)[id]["state"] == "streaming"
            streams.until(lambda rows: rows[id]["state"] == "cancelled")
        assert get(other, "stream", id).json()["content"] == "So far "


def test_behind_a_step_the_recording_has_the_models_own_output_under_the_replys_id(tmp_path):
    async def censor(events):
        async for _ in events:
            pass
        yield ContentChunk(text="No.")

    model, settings = tiny_model(ScriptedEngine("Yes.")), Settings(record=tmp_path)
    with in_process(create_app(model, admin_key="admin", step=censor, settings=settings)) as server:
        reply = post(server, CHAT)
        detail = get(server, "stream", reply.json()["id"]).json()
    assert (reply.json()["choices"][0]["message"]["content"], detail["content"]) == ("No.", "Yes.")
    assert detail["row"]["labels"]["stage"] == "before_step"


def test_a_refused_request_shows_its_status_and_body(tmp_path):
    with serving(record=tmp_path, record_prompts=True) as server, listing(server) as streams:
        http.post(server.url + CHAT, content="{oops")
        [row] = streams.until(len).values()
        detail, prompt = (get(server, route, row["key"]).json() for route in ("stream", "prompt"))
    assert (row["state"], detail["ending"]["status"], detail["output"]) == ("refused", 400, [])
    assert (prompt["body"], prompt["pieces"]) == ("{oops", None)


def turns(server, *conversations):
    """How the last of these departs from its last turn, and the ids of them all."""
    ids = []
    for texts in conversations:
        roles = ["system", *["user", "assistant"] * len(texts)]
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        ids.append(post(server, CHAT, messages=messages).json()["id"])
    return get(server, "prompt", ids[-1]).json(), ids


@pytest.mark.parametrize(
    ("later", "within", "kept", "instead"),
    [
        (["At 9:00", "Hi", "One.", "More"], None, "One.<|im_end|>", ""),
        (["At 9:01", "Hi", "One.", "More"], "prompt", "At 9:0", "0<|im_end|>"),
        (["At 9:00", "Hi", "Once.", "More"], "output", "assistant\nOn", "e.<|im_end|>"),
        (["At 9:00", "Ho", "One.", "More"], "prompt", "user\nH", "i<|im_end|>"),
    ],
)
def test_a_prompt_shows_where_it_departs_from_its_last_turn(tmp_path, later, within, kept, instead):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    engine = ScriptedEngine("One.<|im_end|>", "Two.<|im_end|>")
    model = Model(tiny_model(engine).tokenizer, engine, name="m", dialect="qwen3", chat_template=template)
    with serving(model=model, record=tmp_path, record_prompts=True) as server:
        prompt, ids = turns(server, ["At 9:00", "Hi"], ["At 9:00", "Another talk"], later)
        assert get(server, "prompt", ids[1]).json()["departure"] is None
    departure = prompt["departure"]
    assert (departure["key"], departure["within"]) == (ids[0], within)
    assert "".join(prompt["pieces"][: departure["shared"]]).endswith(kept)
    assert "".join(departure["instead"]).startswith(instead)
    assert departure["total"] == len(engine.jobs[0].ids) + len(encode("One.<|im_end|>"))
    assert (prompt["ids"], prompt["markers"]) == (engine.jobs[-1].ids, encode("<|im_start|><|im_end|>"))


def test_every_releases_recordings_are_listed_with_the_calls_that_they_published():
    fixtures = ROOT / "tests/release/fixtures"
    with on_folder(fixtures) as server, listing(server) as streams:
        rows = streams.until(len)
        for path in fixtures.glob("recording-*.events.jsonl"):
            key, events = path.name.partition(".")[0], [*map(json.loads, path.read_bytes().splitlines())]
            calls = [(event["id"], event["status"]) for event in events if event["type"] == "tool_call"]
            assert [(call["id"], call["status"]) for call in rows[key].get("calls", [])] == calls
            detail = get(server, "stream", key).json()
            assert detail["ending"]["reason"] == rows[key]["state"] == events[-1]["reason"]
            assert detail["output"] and not detail["reads_otherwise"]


DAMAGE = {
    "empty": (b"", "Line 1: the file is empty"),
    "other": (b'{"a": 1}\n', "Line 1: this isn't a recording"),
    "torn": (HEADER.encode() + b'{"text": "a"}\n{"te', "Line 3"),
    "middle": (HEADER.encode() + b'\0\0\0\n{"end": "stop"}', "Line 2"),
    "wide": (HEADER.encode("utf-16"), "UTF-8"),
    "endless": (HEADER.encode() + b'{"text": "a"}\n', "stops before"),
    "later": (HEADER.replace("1", "9").encode(), "version 9"),
}


def test_a_damaged_file_is_listed_with_its_fault_and_can_be_downloaded(tmp_path):
    for name, (data, _) in DAMAGE.items():
        (tmp_path / f"{name}.jsonl").write_bytes(data)
    (tmp_path / "folder.jsonl").mkdir()
    (tmp_path / "notes.txt").write_text("a")
    with on_folder(tmp_path) as server, listing(server) as streams:
        rows = streams.until(len)
        assert rows.keys() == DAMAGE.keys()
        for name, (data, fault) in DAMAGE.items():
            assert "damaged" in rows[name]["troubles"] and fault in rows[name]["error"]
            assert get(server, "stream", name).json()["row"] == rows[name]
            assert get(server, "recording", name).content == data


def test_the_list_follows_its_folder_and_keeps_to_the_newest(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_module, "MAX_LISTED", 2)
    names = ["old", "a b#?é%2F", os.fsdecode(b"caf\xe9")]
    for age, name in enumerate(names):
        os.utime(shutil.copy(ROOT / "examples/one-call.jsonl", tmp_path / f"{name}.jsonl"), (age, age))
    with on_folder(tmp_path) as server, listing(server) as streams:
        assert (streams.until(len).keys(), streams.update["unlisted"]) == ({names[1], "caf\\xe9"}, 1)
        for key in ("old", *streams.rows):
            assert get(server, "stream", key).json()["calls"][0]["name"] == "get_weather"
            assert get(server, "recording", key).status_code == 200
        (tmp_path / f"{names[1]}.jsonl").unlink()
        assert streams.until(lambda rows: "old" in rows).keys() == {"old", "caf\\xe9"}
        (tmp_path / "old.jsonl").write_text("{")
        streams.until(lambda rows: rows["old"]["state"] == "damaged")


def test_a_key_leads_nowhere_outside_the_folder(tmp_path):
    (folder := tmp_path / "shown").mkdir()
    shutil.copy(ROOT / "examples/one-call.jsonl", tmp_path / "private.jsonl")
    with on_folder(folder) as server:
        for key in ("../private", str(tmp_path / "private"), "", "a\0", "a" * 999):
            assert {get(server, route, key).status_code for route in ("stream", "prompt", "recording")} == {
                404
            }


def test_the_command_serves_on_loopback_to_no_foreign_page_and_stops_cleanly():
    command = [sys.executable, "-m", "thinkroute.router.cli", "inspect", ROOT / "examples"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[1]
            assert url.startswith("http://127.0.0.1:") and "<html" in http.get(url).text
            for headers in ({"host": "evil.example"}, {"origin": "https://evil.example"}):
                assert http.get(f"{url}inspect/api/stream?id=one-call", headers=headers).status_code == 403
            with http.stream("GET", f"{url}inspect/api/streams") as reply:
                streams = StreamList(reply.iter_lines())
                assert len(streams.until(len)) == len([*ROOT.glob("examples/*.jsonl")])
                process.send_signal(signal.SIGINT)
                assert (process.wait(30), process.stderr.read()) == (0, "")
        finally:
            process.kill()

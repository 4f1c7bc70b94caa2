"""The inspector's page in a real browser, on the real server. `watched_page` checks every test's console."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, asynccontextmanager, contextmanager
from datetime import UTC, datetime
from urllib.parse import urlencode, urlsplit

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from tests.router.models.support import ScriptedEngine, byte_tokenizer, encode
from tests.support.browser import chromium, watched_page
from tests.support.commands import ROOT
from tests.support.server import environment, eventually, http, in_process
from thinkroute.router.engines import Engine, Model
from thinkroute.router.server import create_app
from thinkroute.router.server.settings import Settings
from thinkroute.schemas import End, EngineError

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.heavy

ADMIN_KEY = "admin-key-5d1e"
API_KEY = "api-key-77c0"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if tools %}{{ tools | length }} tools\n{% endif %}{{ '<|im_start|>assistant\n' }}"
)
WEATHER = {
    "name": "get_weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}
TOOLS = [{"type": "function", "function": WEATHER}]


def call(arguments):
    return f'<tool_call>\n{{"name": "get_weather", "arguments": {arguments}}}\n</tool_call>'


def said(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


class Site:
    """A server with keys, whose engine says what each test tells it to."""

    def __init__(self, server, model, prefix):
        self.server, self.model, self.url = server, model, server.url + prefix

    def post(self, route, *replies, **request):
        if replies:
            self.model.engine = ScriptedEngine(*replies)
        headers = {"authorization": f"Bearer {API_KEY}", "content-type": "application/json"}
        return http.post(self.url + route, headers=headers, **request)

    def chat(self, *replies, messages=None, **fields):
        """The reply's id."""
        body = {"model": "tiny", "messages": messages or said("Hi"), **fields}
        return self.post("/v1/chat/completions", *replies, json=body).raise_for_status().json()["id"]


class Dictated(Engine):
    """Writes each text that is put in its queue, and ends at `None`."""

    def __init__(self):
        self.queue = asyncio.Queue()

    @asynccontextmanager
    async def generate(self, job):
        async def items():
            while (text := await self.queue.get()) is not None:
                yield encode(text)
            yield End("stop")

        yield items()


@contextmanager
def serving(prefix="", **settings):
    model = Model(byte_tokenizer(), ScriptedEngine(), name="tiny", dialect="qwen3", chat_template=TEMPLATE)
    app = create_app(model, api_keys={"alice": API_KEY}, admin_key=ADMIN_KEY, settings=Settings(**settings))
    host = Starlette(routes=[Mount(prefix, app)], lifespan=app.lifespan) if prefix else app
    with in_process(host) as server:
        yield Site(server, model, prefix)


@contextmanager
def inspecting(folder, port=0):
    """The URL of a `thinkroute inspect` process."""
    main = "from thinkroute.router.cli import main; main()"
    command = [sys.executable, "-c", main, "inspect", folder, "--port", str(port)]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[1]
        finally:
            process.terminate()


def record(folder, key, *steps, started=1_700_000_000, **header):
    header |= {"format": "thinkroute-recording", "version": 2, "dialect": "qwen3"}
    header["started"] = datetime.fromtimestamp(started, UTC).isoformat()
    lines = [header, *(steps or [{"text": "Hello."}, {"end": "stop", "outcome": {"reason": "stop"}}])]
    # Renamed once it is whole, as a server does it, so that the page never sees half of it.
    (folder / "partial").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (folder / "partial").rename(folder / f"{key}.jsonl")


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """A function that opens a URL, or a `Site`'s inspector with its key, at a stream and tab."""
    with ExitStack() as stack:

        def visit(where, stream=None, tab="output", **options):
            url = f"{where.url}/inspect" if isinstance(where, Site) else where
            url += "#" + urlencode({"stream": stream, "tab": tab}) if stream else ""
            page = stack.enter_context(watched_page(browser, url, secret=ADMIN_KEY, **options))
            if isinstance(where, Site):
                unlock(page, ADMIN_KEY)
                expect(page.locator("#connection")).to_contain_text("Live")
            return page

        yield visit


@pytest.fixture
def site(tmp_path):
    with serving(record=tmp_path, record_prompts=True) as site:
        yield site


@pytest.fixture(scope="module")
def examples():
    with inspecting(ROOT / "examples") as url:
        yield url


def unlock(page, key):
    page.get_by_label("Admin key").fill(key)
    page.keyboard.press("Enter")


def rows(page):
    return page.get_by_role("option")


def selected(page):
    return page.get_by_role("option", selected=True)


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def heading(page):
    return page.locator("#stream h2")


def search(page, text):
    page.get_by_role("searchbox").fill(text)


def written(page, kind):
    """The text of the raw output's tokens of this kind."""
    expect(region(page, "Raw output")).to_be_visible()
    return "".join(region(page, "Raw output").locator(f".token.{kind}").all_text_contents())


def copied(page, button):
    page.evaluate("document.getElementById('toast').replaceChildren()")
    button.click()
    expect(page.locator("#toast")).to_contain_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def elements(page):
    return page.evaluate("document.querySelectorAll('*').length")


def scroll(locator, share):
    locator.evaluate("(element, share) => element.scrollTo(0, element.scrollHeight * share)", share)


# The list


def test_a_stream_is_read_while_it_runs_and_gets_its_raw_output_when_it_is_recorded(site, visit):
    page = visit(site)
    expect(page.get_by_text("No streams yet")).to_be_visible()
    engine = site.model.engine = Dictated()
    body = {"model": "tiny", "messages": said("Hi"), "tools": TOOLS, "stream": True}
    headers = {"authorization": f"Bearer {API_KEY}"}
    with http.stream("POST", f"{site.url}/v1/chat/completions", json=body, headers=headers):
        rows(page).filter(has_text="Streaming").click()
        expect(page.get_by_text("Not recorded yet")).to_be_visible()
        expect(page.get_by_role("button", name="Download")).to_be_disabled()

        site.server.run(engine.queue.put("<think>First."))
        thought = page.locator(".card.reasoning .text")
        expect(thought).to_have_text("First.")
        page.get_by_role("button", name="Copy the reasoning").focus()
        thought.evaluate("(e) => (t => getSelection().setBaseAndExtent(t, 0, t, 5))(e.firstChild.firstChild)")
        site.server.run(
            engine.queue.put(' Then.</think><tool_call>\n{"name": "get_weather", "arguments": {"ci')
        )
        expect(page.locator(".card.call")).to_contain_text("writing")

        site.server.run(engine.queue.put('ty": "Oslo"}}\n</tool_call>'))
        site.server.run(engine.queue.put(None))
        assert written(page, "reasoning") == "First. Then."
    expect(selected(page)).not_to_contain_text("Streaming")
    expect(page.locator(".card.call .text")).to_have_text('{"city": "Oslo"}')
    assert page.evaluate("getSelection().toString()") == "First"
    expect(page.get_by_role("button", name="Copy the reasoning")).to_be_focused()


@pytest.mark.parametrize("hold", ["pointer", "selection", None])
def test_streams_arrive_on_top_but_move_no_row_that_is_in_use(hold, site, visit, tmp_path):
    for n in range(3):
        record(tmp_path, f"old-{n}", started=1000 + n)
    page = visit(site, "old-1" if hold == "selection" else None)
    page.mouse.move(900, 20)
    row = rows(page).filter(has_text="old-1")
    expect(rows(page)).to_contain_text(["old-2", "old-1", "old-0"])
    if hold == "pointer":
        row.hover()
    before = row.bounding_box()["y"]

    for n in range(2):
        record(tmp_path, f"new-{n}", started=2000 + n)
    expect(rows(page)).to_contain_text(["new-1", "new-0", "old-2", "old-1", "old-0"])
    if hold:
        assert row.bounding_box()["y"] == before
        page.get_by_role("button", name="2 newer").click()
    expect(rows(page).first).to_be_in_viewport()
    expect(page.locator("#newer")).to_be_hidden()


def test_any_id_that_a_client_saw_finds_its_stream(site, visit):
    reply = "<think>Hm.</think>Sure." + call('{"city": "Oslo"}')
    tools = [{"type": "function", **WEATHER}]
    responded = site.post("/v1/responses", reply, json={"model": "tiny", "input": "Oslo?", "tools": tools})
    body = {"model": "tiny", "messages": said("Bergen?"), "tools": TOOLS}
    chatted = site.post("/v1/chat/completions", reply, json=body)
    twice = site.chat("Hello.", n=2)
    response, chat = responded.json(), chatted.json()
    call_id = chat["choices"][0]["message"]["tool_calls"][0]["id"]
    assert [item["id"].split("_")[0] for item in response["output"]] == ["rs", "msg", "fc"]
    one, other, both = [response["id"]], [chat["id"]], [twice, f"{twice}-1"]
    queries = {
        response["id"]: one,
        **{item["id"]: one for item in response["output"]},
        response["output"][2]["call_id"]: one,
        f"x-request-id: {responded.headers['x-request-id']}": one,
        f"  “{chat['id'].upper()}” ": other,
        f'"tool_call_id": "{call_id}",': other,
        f"`{call_id[:29]}_tr0123456789ab`.": other,
        f"recordings/{chat['id']}.jsonl": other,
        "bergen get_weather": other,
        twice: both,
        f"{twice}-1": both[1:],
        "GET_WEATHER": one + other,
        "alice tiny": one + other + both,
        "no-such-id": [],
    }
    page = visit(site)
    expect(rows(page).filter(has_text=re.compile(r"Oslo\?|Bergen\?|Hi"))).to_have_count(4)
    for query, keys in queries.items():
        search(page, query)
        links = rows(page).evaluate_all("(rows) => rows.map((row) => row.hash)")
        assert sorted(links) == sorted(f"#stream={key}" for key in keys), query
    expect(page.get_by_text("No stream matches")).to_be_visible()


def test_each_trouble_has_a_filter_and_is_told_in_words(site, visit, tmp_path):
    site.chat("Fine.")
    site.chat(call('{"city": Oslo, oops}'), tools=TOOLS)
    site.chat(call(json.dumps('{"city": "Oslo"}')), tools=TOOLS)
    site.chat("Far too long.", max_tokens=3)
    site.chat("<think>Hm.<|im_end|>", "Oh.")
    body = {"model": "tiny", "messages": said("Hi")}
    site.post("/v1/chat/completions", ("Half", EngineError("The engine fell over.")), json=body)
    site.post("/v1/chat/completions", json=body | {"temperature": -1})
    (tmp_path / "broken.jsonl").write_text("Not a recording.\n")
    told = {
        "Bad call": ["malformed", "Its arguments aren't a JSON object."],
        "Repaired": ["string_arguments The arguments were a JSON string."],
        "Cut": ["The token limit cut it short."],
        "Rescued": ["the model ended its turn without an answer"],
        "Error": ["It ended in an error.", "The engine fell over."],
        "Refused": ["refused with status 400", "temperature"],
        "Damaged": ["can't be read as a recording", "Line 1"],
    }
    page = visit(site)
    expect(page.get_by_role("button", name="All 8")).to_have_attribute("aria-pressed", "true")
    for trouble, words in told.items():
        page.get_by_role("button", name=f"{trouble} 1").click()
        expect(page.locator("#tally")).to_have_text("1 of 8 streams")
        rows(page).filter(has_text=trouble).click()
        for word in words:
            expect(page.locator("#stream")).to_contain_text(word)
    expect(rows(page)).to_contain_text("Line 1")

    search(page, "get_weather")
    expect(page.get_by_role("button", name="Damaged 0")).to_be_visible()
    page.get_by_role("button", name="Show all").click()
    expect(rows(page)).to_have_count(2)


# A stream


def test_the_raw_output_stands_beside_its_parts(examples, visit):
    lines = (ROOT / "examples/empty-thought-call.jsonl").read_text().splitlines()
    steps = [step for step in map(json.loads, lines) if "pieces" in step]
    page = visit(examples, "empty-thought-call")
    raw, parts = region(page, "Raw output"), region(page, "What it became")
    expect(parts.locator(".card.call .tool")).to_be_visible()
    assert raw.text_content() == "".join(piece for step in steps for piece in step["pieces"])
    expect(raw.locator(".token:not(.joined)")).to_have_count(sum(len(step["ids"]) for step in steps))
    assert written(page, "marker") == "<think></think><tool_call></tool_call><|im_end|>"
    assert raw.bounding_box()["x"] + raw.bounding_box()["width"] <= parts.bounding_box()["x"]
    assert "↵" in raw.locator(".newline").first.evaluate("(e) => getComputedStyle(e, '::before').content")

    raw.locator(".token").first.hover()
    expect(page.locator(".readout")).to_have_text(
        re.compile(rf"id {steps[0]['ids'][0]} · at \d.* · special token")
    )
    raw.press("ArrowRight")
    expect(page.locator(".readout")).to_contain_text(f"id {steps[1]['ids'][0]} ")

    token = raw.locator(".token.call:not(.marker)").first
    expect(token).not_to_have_css("box-shadow", "none")
    page.get_by_role("button", name="Token borders").click()
    expect(token).to_have_css("box-shadow", "none")


def test_what_was_steered_or_dropped_is_marked_by_more_than_colour(site, visit):
    page = visit(site, site.chat("<think>Hm.<|im_end|>", "Yes.STOP", stop=["STOP"]))
    assert written(page, "steered").strip() == "</think>"
    assert written(page, "dropped") == "<|im_end|>STOP"
    raw = region(page, "Raw output")
    expect(raw.locator(".steered").first).to_have_css("text-decoration-line", "underline")
    expect(raw.locator(".dropped").first).to_have_css("text-decoration-line", "line-through")
    expect(raw.locator(".note").first).to_contain_text("Rescued")
    expect(page.locator(".card.ending")).to_contain_text("Stop sequence: STOP")
    page.get_by_role("button", name="Show where").first.click()
    expect(page.locator(".readout")).to_contain_text("written by steering")


def test_a_call_that_was_opened_in_the_prompt_shows_that_opening(site, visit):
    forced = {"tools": TOOLS, "tool_choice": "required", "reasoning_effort": "none"}
    site.model.engine = ScriptedEngine(' {"city": "Oslo"}}\n</tool_call>')
    site.model.engine.grammars = False
    page = visit(site, site.chat(**forced))
    expect(region(page, "Raw output").locator(".note")).to_contain_text(
        '{"name": "get_weather", "arguments":'
    )
    assert written(page, "call") == ' {"city": "Oslo"}}'


def test_a_call_that_no_client_got_says_so(site, visit, tmp_path):
    steps = [{"text": "Well." + call('{"city": "Oslo"}')}, {"end": "stop"}]
    record(tmp_path, "banned", *steps, tools=[WEATHER], requirements={"allowed_tools": []})
    expect(visit(site, "banned").locator(".card.call")).to_contain_text("No client got it")


def test_a_recording_that_is_cut_short_or_read_otherwise_says_so(site, visit, tmp_path):
    sent = {"id": "call_1", "name": "gone", "status": "ok"}
    record(tmp_path, "other", {"text": "Hi"}, {"end": "stop", "outcome": {"reason": "stop", "calls": [sent]}})
    record(tmp_path, "short", {"text": "Hi"})
    expect(visit(site, "other").locator(".notice")).to_contain_text("at the time: gone (call_1, ok)")
    expect(visit(site, "short").locator(".notice")).to_contain_text("lost its last line")


def test_arguments_settings_and_the_body_keep_long_integers_and_repeated_keys(site, visit, tmp_path):
    arguments = '{"n": 12345678901234567890123, "n": 1.10}'
    record(tmp_path, "twice", {"text": call(arguments)}, {"end": "stop"}, tools=[WEATHER])
    page = visit(site, "twice")
    assert copied(page, page.get_by_role("button", name="Copy the arguments")) == arguments
    expect(page.locator(".card.call .text")).to_have_text(arguments)

    body = '{"model":"tiny","seed":9007199254740993,"user":"a, \\"{b\\"","user":"c","stop":[],'
    body += '"messages":[{"role":"user","content":"Hi"}]}'
    reply = site.post("/v1/chat/completions", "Hello.", content=body)
    page = visit(site, reply.json()["id"], "request")
    shown = region(page, "Request body")
    assert '"seed": 9007199254740993,\n  "user": "a, \\"{b\\"",\n  "user": "c",' in shown.text_content()
    page.get_by_role("button", name="Indent").click()
    assert shown.text_content() == body

    page.get_by_role("tab", name="Details").click()
    for fact in ["seed9007199254740993", "Output tokens6", "Dialectqwen3", "Key namealice"]:
        expect(region(page, "Details")).to_contain_text(fact)
    assert (
        copied(page, page.get_by_role("button", name="Copy the request id")) == reply.headers["x-request-id"]
    )


def test_copying_works_where_a_page_has_no_clipboard(examples, visit):
    """As over plain HTTP, to any host but this one."""
    page = visit(examples, "one-call")
    page.evaluate("navigator.clipboard.writeText = undefined")
    assert copied(page, page.get_by_role("button", name="Copy the stream id")) == "one-call"


def test_the_prompt_shows_where_it_departs_from_the_last_turn(site, visit, tmp_path):
    opening = "A line.\n" * 200
    first = site.chat("It is sunny.<|im_end|>", messages=said(opening))
    eventually((tmp_path / f"{first}.jsonl").exists)
    second = site.chat("Oh.", messages=said(opening, "It is rainy.", "Why?"))
    shared = len(encode(f"<|im_start|>user\n{opening}<|im_end|>\n<|im_start|>assistant\nIt is "))

    page = visit(site, second, "prompt")
    expect(page.locator(".departure")).to_contain_text(f"last turn's output after {shared:,} tokens")
    expect(page.locator(".departure .after")).to_contain_text(["sunny.<|im_end|>", "rainy."])
    prompt = region(page, "Prompt")
    expect(prompt.locator(".marker").first).to_have_text("<|im_start|>")
    page.get_by_role("button", name="Go to the departure").click()
    expect(prompt.get_by_text("Departs from the last turn here")).to_be_in_viewport()
    expect(prompt.locator(".note + .token")).to_have_text("r")

    page.get_by_role("link", name="Open the last turn").click()
    expect(page.locator(".card.content .text")).to_have_text("It is sunny.")
    page.keyboard.press("2")
    expect(page.locator(".departure")).to_contain_text("No earlier turn")

    third = site.chat("Oh.", messages=said(opening, "It is sunny.", "Why?"))
    expect(visit(site, third, "prompt").locator(".departure")).to_contain_text("Begins with all")


def test_a_refused_request_has_its_body_and_no_prompt(site, visit):
    site.post("/v1/chat/completions", content='{"model": ')
    page = visit(site)
    rows(page).filter(has_text="Refused").click()
    page.get_by_role("tab", name="Prompt").click()
    expect(page.get_by_text("refused before it had one")).to_be_visible()
    page.get_by_role("tab", name="Request").click()
    expect(page.get_by_role("tabpanel")).to_contain_text("Not valid JSON")
    assert region(page, "Request body").text_content() == '{"model": '


def test_what_is_missing_names_the_flag_that_gives_it(examples, visit, tmp_path):
    expect(visit(examples, "one-call", "prompt").get_by_role("tabpanel")).to_contain_text("--record-prompts")
    expect(visit(examples, "nothing").locator("#stream")).to_contain_text("No such stream")
    with inspecting(tmp_path) as url:
        expect(visit(url).locator("#no-rows")).to_contain_text("--record DIR")
    with serving() as site:
        page = visit(site, site.chat("Hello."))
        expect(page.locator(".card.content")).to_contain_text("Hello.")
        expect(page.locator(".raw")).to_contain_text("--record DIR")
        page.keyboard.press("3")
        expect(page.get_by_role("tabpanel")).to_contain_text("--record DIR and --record-prompts")


def test_hostile_text_in_any_field_stays_text(site, visit, tmp_path):
    markup = "<img src=x onerror=alert(1)><script>alert(2)</script>"
    text = f"{markup}\u202e\u2066\u2028\x1b\u200b\U000e0041&amp;"
    shown = f"{markup}‹U+202E›‹U+2066›‹U+2028›‹U+001B›‹U+200B›‹U+E0041›&amp;"
    key = "<img src=x>\u202e#&?%20 'key'"
    outcome = {
        "id": text,
        "name": text,
        "status": "malformed",
        "repairs": [text, "constructor"],
        "fault": text,
    }
    record(
        tmp_path,
        key,
        {"text": f"<think>{text}</think>{text}"},
        {"event": {"type": "tool_call_start", "index": 0, "id": text, "name": text}},
        {"event": {"type": "tool_call_delta", "index": 0, "text": text}},
        {
            "end": "error",
            "error": text,
            "cause": text,
            "outcome": {"reason": "error", "error": text, "calls": [outcome]},
        },
        **dict.fromkeys(["id", "title", "model"], text),
        labels={text: text, "request_id": text, "__proto__": text},
        settings={text: text},
        request={"route": text, "body": text},
        rendered={"text": text, "ids": [1], "lengths": [len(text)]},
    )
    (tmp_path / "broken.jsonl").write_text(json.dumps({"format": "thinkroute-recording", "version": text}))
    page = visit(site)

    def check(*selectors):
        for selector in selectors:
            expect(page.locator(selector).first).to_contain_text(shown)
        everything = page.evaluate("document.documentElement.textContent")
        assert set(everything).isdisjoint("\u202e\u2066\u2028\x1b\u200b\U000e0041")
        assert page.locator("#workspace :is(img, script)").count() == 0

    rows(page).filter(has_text="broken").click()
    expect(page.locator("#stream")).to_contain_text(markup)
    check()
    rows(page).filter(has_text="Bad call").click()
    cards = [f".card.{part} .text" for part in ("reasoning", "content", "call")]
    check("[aria-selected=true] .name", "#stream h2", ".raw", *cards, ".tool", ".card.ending", ".notice")
    assert copied(page, page.get_by_role("button", name="Copy the answer")) == text
    for tab in ("prompt", "request", "details"):
        page.locator(f"#tab-{tab}").click()
        check(f"#panel-{tab} .scroller")
    page.reload()
    assert copied(page, page.get_by_role("button", name="Copy the stream id").first) == key


def test_an_emoji_keeps_its_joiners(site, visit):
    page = visit(site, site.chat("👩\u200d💻 ❤\ufe0f a\u200db"))
    expect(page.locator(".card.content .hidden-character")).to_have_text(["‹U+200D›"])


# Getting about


def test_the_keyboard_reaches_everything(examples, visit):
    page = visit(examples)
    press = page.keyboard.press
    expect(page.locator("#tally")).to_have_text(re.compile(r"^\d+ streams$"))
    for key, position in [
        ("j", 1),
        ("j", 2),
        ("ArrowDown", 3),
        ("k", 2),
        ("End", rows(page).count()),
        ("Home", 1),
    ]:
        press(key)
        expect(selected(page)).to_have_attribute("aria-posinset", str(position))
    press("f")
    expect(rows(page)).to_contain_text(["Cut", "Cut"])
    press("f")

    press("/")
    page.keyboard.type("thought-answer")
    press("Enter")
    expect(heading(page)).to_have_text("What is 12 times 11?")
    expect(page.get_by_role("listbox")).to_be_focused()
    expect(page.get_by_role("listbox")).to_have_attribute(
        "aria-activedescendant", selected(page).get_attribute("id")
    )
    expect(selected(page)).to_have_css("outline-style", "solid")
    press("Enter")
    expect(region(page, "Raw output")).to_be_focused()
    press("b")
    expect(page.get_by_role("button", name="Token borders")).to_have_attribute("aria-pressed", "false")
    for key, tab in [("4", "Details"), ("ArrowRight", "Output"), ("ArrowLeft", "Details")]:
        press(key)
        expect(page.get_by_role("tab", name=tab, selected=True)).to_be_focused()
    press("Tab")
    expect(region(page, "Details")).to_be_focused()
    with page.expect_download():
        press("d")

    press("?")
    expect(page.get_by_role("dialog", name="Keys")).to_be_visible()
    press("Escape")
    expect(region(page, "Details")).to_be_focused()
    press("Escape")
    expect(page.get_by_role("listbox")).to_be_focused()
    press("/")
    press("Escape")
    expect(page.get_by_role("searchbox")).to_have_value("")


def test_each_stream_has_a_link_and_the_history_works(examples, visit):
    page = visit(examples, "one-call")
    expect(heading(page)).to_have_text("What is the weather in Oslo?")
    rows(page).filter(has_text="12 times 11").click()
    expect(heading(page)).to_have_text("What is 12 times 11?")
    page.get_by_role("tab", name="Details").click()
    link = copied(page, page.get_by_role("button", name="Copy link"))
    assert link == f"{examples}#stream=thought-answer&tab=details"
    page.go_back()
    expect(page.get_by_role("tab", selected=True)).to_have_text("Output")
    page.go_back()
    expect(selected(page)).to_contain_text("What is the weather in Oslo?")
    page.go_forward()
    expect(heading(page)).to_have_text("What is 12 times 11?")
    expect(region(visit(link), "Details")).to_contain_text("thought-answer")


def test_a_link_opens_a_recording_that_is_too_old_to_be_listed(site, visit, tmp_path, monkeypatch):
    monkeypatch.setattr("thinkroute.router.inspector.folder.MAX_LISTED", 1)
    record(tmp_path, "Old")
    record(tmp_path, "new")
    page = visit(site)
    expect(page.locator("#tally")).to_have_text("1 stream · 1 older not listed")
    search(page, '"Old"')
    page.get_by_role("link", name="Look for an older recording").click()
    expect(page.locator(".card.content")).to_contain_text("Hello.")


def test_the_theme_follows_the_system_until_it_is_chosen(examples, visit):
    page, white = visit(examples, color_scheme="dark"), "rgb(255, 255, 255)"
    expect(page.locator("body")).not_to_have_css("background-color", white)
    page.get_by_role("button", name="Theme").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", white)


def test_a_narrow_window_shows_the_list_or_the_stream(examples, visit):
    page = visit(examples, viewport={"width": 360, "height": 700})
    rows(page).filter(has_text="hello.py").click()
    expect(region(page, "Raw output")).to_be_focused()
    expect(page.get_by_role("listbox")).to_be_hidden()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.get_by_role("button", name="All streams").click()
    expect(page.get_by_role("listbox")).to_be_focused()


# The connection


def test_the_admin_key_is_asked_for_and_kept_in_the_tab_alone(site, visit):
    site.chat("Hello.")
    page = visit(f"{site.url}/inspect")
    for wrong in ("wröng ✓", API_KEY):
        unlock(page, wrong)
        expect(page.get_by_role("alert")).not_to_be_empty()
        expect(rows(page)).to_have_count(0)
    unlock(page, ADMIN_KEY)
    expect(rows(page)).to_have_count(1)
    page.reload()
    expect(rows(page)).to_have_count(1)
    assert ADMIN_KEY not in json.dumps(page.context.storage_state()) + page.content()

    page.get_by_role("button", name="Forget key").click()
    expect(page.get_by_label("Admin key")).to_be_focused()
    assert page.evaluate("sessionStorage.length") == 0


def test_a_mounted_app_serves_the_page_and_the_download(visit, tmp_path):
    with serving("/tools/llm", record=tmp_path) as site:
        key = site.chat("Hello.")
        page = visit(site, key)
        with page.expect_download() as download:
            page.get_by_role("button", name="Download").click()
        assert download.value.suggested_filename == f"{key}.jsonl"
        assert download.value.path().read_bytes() == (tmp_path / f"{key}.jsonl").read_bytes()


def test_the_page_says_that_it_is_offline_and_then_takes_the_list_anew(visit, tmp_path):
    for key in ("kept", "removed"):
        record(tmp_path, key)
    with inspecting(tmp_path) as url:
        page = visit(url, "kept")
        expect(rows(page)).to_have_count(2)
        region(page, "Raw output").focus()
    expect(page.locator("#connection")).to_contain_text("Offline")
    (tmp_path / "removed.jsonl").unlink()
    shutil.copy(ROOT / "examples/one-call.jsonl", tmp_path)
    with inspecting(tmp_path, urlsplit(url).port):
        expect(rows(page)).to_contain_text(["Oslo", "kept"])
        expect(rows(page)).to_have_count(2)
        expect(page.locator("#connection")).not_to_contain_text("Offline")
        expect(region(page, "Raw output")).to_be_focused()


# Size


def test_ten_thousand_recordings_make_few_elements(visit, tmp_path):
    for n in range(10_000):
        record(tmp_path, f"stream-{n:05}", started=1_700_000_000 + n)
    with inspecting(tmp_path) as url:
        page = visit(url, "stream-00042")
        expect(page.locator("#tally")).to_have_text("10,000 streams")
        expect(selected(page)).to_be_in_viewport()
        scroll(page.get_by_role("listbox"), 0.5)
        expect(rows(page).filter(has_text="stream-04995")).to_be_in_viewport()
        assert elements(page) < 600
        page.get_by_role("listbox").press("End")
        expect(heading(page)).to_have_text("stream-00000")
        search(page, "stream-0777")
        expect(rows(page)).to_contain_text([f"stream-0777{n}" for n in range(9, -1, -1)])


def test_a_page_on_a_busy_server_forgets_its_oldest_rows(examples, visit):
    kept = visit(examples).evaluate("""async () => {
        const streams = new (await import("./inspect/streams.js")).Streams();
        const rows = Array.from({ length: 60000 }, (_, n) => ({ key: `k${n}`, started: n }));
        streams.apply({ rows, removed: [], unread: 0, unlisted: 0 });
        return [streams.rows.length, streams.rows[0].key, streams.get("k0") ?? null];
    }""")
    assert kept == [50_000, "k59999", None]


@pytest.mark.parametrize(("tab", "name"), [("prompt", "Prompt"), ("output", "Raw output")])
@pytest.mark.parametrize("line_end", ["\n", " "])
def test_a_hundred_thousand_tokens_are_drawn_near_the_view_and_can_all_be_copied(
    tab, name, line_end, site, visit, tmp_path
):
    pieces = [f" w{n}" if n % 12 else line_end for n in range(100_000)]
    pieces[50_001] = "\u202e"
    text, ids = "".join(pieces), list(range(len(pieces)))
    prompt = {"text": text, "ids": ids, "lengths": list(map(len, pieces))}
    ending = {"end": "stop", "outcome": {"reason": "stop"}}
    steps = [{"ids": ids, "pieces": pieces}, ending] if tab == "output" else []
    record(tmp_path, "long", *steps, rendered=prompt)
    page = visit(site, "long", tab)
    pane = region(page, name)
    assert pane.text_content() == text.replace("\u202e", "‹U+202E›")
    assert page.evaluate("find('w77777')")
    page.evaluate("getSelection().empty()")

    for share in (0.25, 0.5, 0.75, 1):
        scroll(pane, share)
        eventually(lambda: pane.evaluate(DRAWN_IN_VIEW))
        assert elements(page) < 8_000
    expect(pane.locator(".token").last).to_have_text("w99999")

    pane.locator(".text").select_text()
    page.keyboard.press("ControlOrMeta+c")
    assert page.evaluate("navigator.clipboard.readText()") == text


DRAWN_IN_VIEW = """(pane) => {
    const { x, y } = pane.getBoundingClientRect();
    return Boolean(document.elementFromPoint(x + 40, y + 100).closest(".block")?.childElementCount);
}"""

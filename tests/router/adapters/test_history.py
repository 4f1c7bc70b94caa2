"""Whatever a client's history holds, the conversation goes on. Images are kept for models that see."""

import pytest

from tests.router.adapters.support import HI, read
from thinkroute.router.adapters import CHAT, MESSAGES, RESPONSES
from thinkroute.schemas import Image, InvalidRequest, Message, PastCall

URL = "data:image/png;base64,AAAA"
IMAGES = {
    MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
    RESPONSES: {"type": "input_image", "image_url": URL},
    CHAT: {"type": "image_url", "image_url": {"url": URL}},
}


def messages_of(adapter, *entries):
    return read(adapter, **{"input" if adapter is RESPONSES else "messages": entries}).request.messages


def said(role, *blocks):
    return {"role": role, "content": list(blocks)}


def text(value):
    return {"type": "text", "text": value}


def tool_turn(adapter, output):
    """A call and its result, in the adapter's API."""
    if adapter is MESSAGES:
        use = {"type": "tool_use", "id": "c", "name": "ls", "input": {}}
        return [
            said("assistant", use),
            said("user", {"type": "tool_result", "tool_use_id": "c", "content": output}),
        ]
    if adapter is RESPONSES:
        call = {"type": "function_call", "call_id": "c", "name": "ls", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": "c", "output": output}]
    call = {"id": "c", "function": {"name": "ls", "arguments": "{}"}}
    return [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": output},
    ]


UNREADABLE = [
    (
        {"type": "input_audio", "input_audio": {"data": "SEALED"}},
        "[audio left out: this model can't read it]",
    ),
    ({"type": "input_file", "file_data": "SEALED"}, "[file left out: this model can't read it]"),
    ({"type": "input_image", "file_id": "SEALED"}, "[image left out: this model can't read it]"),
    ({"type": "image_url", "image_url": "file:///SEALED.png"}, "[image left out: this model can't read it]"),
    (
        {"type": "document", "title": "T", "source": {"type": "base64", "data": "SEALED"}},
        "[document left out: this model can't read it]",
    ),
    (
        {"type": "compaction", "content": "So far, so good.", "signature": "SEALED"},
        "[compaction]\nSo far, so good.",
    ),
    ({"type": "text", "text": None}, "[text left out: this model can't read it]"),
    ({"role": "admin", "age": 3}, '{"role": "admin", "age": 3}'),
]


@pytest.mark.parametrize(("block", "note"), UNREADABLE)
def test_a_block_that_can_not_be_read_is_refused_only_in_the_newest_user_message(adapter, block, note):
    answer = {"role": "assistant", "content": "A."}

    assert messages_of(adapter, said("user", block), answer, *HI)[0].content == note
    assert messages_of(adapter, *HI, said("assistant", block), *HI)[1].content == note
    assert messages_of(adapter, *HI, *tool_turn(adapter, [block]))[-1].content == note
    with pytest.raises(InvalidRequest, match=r"\[2\]\.content\[0\]"):
        messages_of(adapter, *HI, answer, said("user", block), {"role": "system", "content": "A reminder."})


@pytest.mark.parametrize(
    ("entry", "kept"),
    [
        ({"role": "narrator", "content": "Later."}, "Later."),
        ({"role": "user", "content": None}, ""),
        ({"role": "assistant", "content": None}, ""),
        ({"role": "user", "content": text("Alone.")}, "Alone."),
        ({"role": "user", "content": ["Bare."]}, "Bare."),
        ({"role": "tool", "content": "Stray."}, "Stray."),
        ({}, "{}"),
    ],
)
def test_an_odd_earlier_message_keeps_its_text(adapter, entry, kept):
    contents = "".join(message.content for message in messages_of(adapter, *HI, entry, *HI))
    assert kept in contents
    assert contents.count("Hi") == 2


@pytest.mark.parametrize(
    ("output", "content"), [(None, ""), ({"rows": [1]}, '{"rows": [1]}'), (7, "7"), (["a", "b"], "a\nb")]
)
def test_a_result_may_be_any_json(adapter, output, content):
    assert messages_of(adapter, *HI, *tool_turn(adapter, output))[-1] == Message(
        role="tool", content=content, tool_call_id="c"
    )


@pytest.mark.parametrize(
    "block",
    [
        {"type": "thinking", "thinking": "Hm."},
        {"type": "thinking", "thinking": [text("H"), text("m.")]},
        {"type": "reasoning", "text": "Hm."},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
    ],
)
def test_reasoning_in_another_apis_block_is_kept_only_before_a_call(adapter, block):
    use = {"type": "tool_use", "id": "c", "name": "ls"}
    _, answer, _, called = messages_of(
        adapter, *HI, said("assistant", block, text("A.")), *HI, said("assistant", block, use)
    )

    is_native = adapter is MESSAGES and block["type"] == "thinking"
    assert answer == Message(role="assistant", content="A.", reasoning="Hm." if is_native else None)
    assert (called.content, called.reasoning) == ("", "Hm.")


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hm."}, {"data": "SEALED"}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "Hm."}], "reasoning_content": "Hm."},
        {"reasoning": "Hm.", "content": [{"type": "thinking", "thinking": "Hm."}]},
    ],
)
def test_chat_reads_the_reasoning_that_gateways_send_once(fields):
    assert messages_of(CHAT, *HI, {"role": "assistant", **fields}, *HI)[1].reasoning == "Hm."


def test_chat_reads_the_older_and_the_free_text_forms_of_a_call():
    older = {"role": "assistant", "function_call": {"name": "ls", "arguments": "{}"}}
    custom = {"role": "assistant", "tool_calls": [{"id": "c", "custom": {"name": "patch", "input": "x"}}]}

    _, asked, result, patched = messages_of(
        CHAT, *HI, older, {"role": "function", "content": "a.txt"}, custom
    )

    assert (asked.tool_calls[0].name, result.content) == ("ls", "a.txt")
    assert result.tool_call_id == asked.tool_calls[0].id
    assert patched.tool_calls == (PastCall(id="c", name="patch", arguments='{"input": "x"}'),)


def test_the_blocks_of_messages_are_read_in_the_other_apis_too(adapter):
    turn = tool_turn(MESSAGES, "a.txt")
    assert messages_of(adapter, *HI, *turn) == messages_of(MESSAGES, *HI, *turn)


def test_the_items_of_hosted_tools_become_notes_in_the_models_own_turn():
    items = [
        {"type": "web_search_call", "id": "ws_1", "action": {"type": "search", "query": "tides"}},
        {"type": "image_generation_call", "result": "SEALED"},
        {"type": "compaction", "encrypted_content": "SEALED"},
    ]

    assert messages_of(RESPONSES, *HI, *items)[1:] == (
        Message(
            role="assistant",
            content="[web_search_call]\ntides\n[image_generation_call left out: this model can't read it]",
        ),
        Message(role="user", content="[compaction left out: this model can't read it]"),
    )


def test_an_image_keeps_its_place_among_the_texts(adapter):
    content = [text("Before."), IMAGES[adapter], text("After.")]

    asked, _, result = messages_of(adapter, said("user", *content), *tool_turn(adapter, content))

    for message in (asked, result):
        assert message.content.split() == ["Before.", "After."]
        assert message.images == (Image(url=URL, at=len("Before.")),)


@pytest.mark.parametrize(
    ("block", "detail"),
    [
        ({"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}, None),
        ({"type": "input_image", "image_url": "https://example.com/a.png", "detail": "low"}, "low"),
        ({"type": "image_url", "image_url": {"url": "https://example.com/a.png", "detail": "low"}}, "low"),
    ],
)
def test_an_image_may_be_an_address(adapter, block, detail):
    (message,) = messages_of(adapter, said("user", block))
    assert message.images == (Image(url="https://example.com/a.png", detail=detail, at=0),)


def test_an_old_image_stays_out_of_the_newest_message(adapter):
    old, new = messages_of(adapter, said("user", IMAGES[adapter]), *HI)
    assert (len(old.images), new) == (1, Message(role="user", content="Hi"))


def test_an_image_beside_a_result_belongs_to_the_result():
    asked, answered = tool_turn(MESSAGES, "A page.")
    answered["content"].append(IMAGES[MESSAGES])

    assert messages_of(MESSAGES, *HI, asked, answered)[-1] == Message(
        role="tool", content="A page.", tool_call_id="c", images=(Image(url=URL, at=7),)
    )


@pytest.mark.parametrize(
    ("entry", "shown"), [("Mauve", "Mauve"), (["Mauve"], "Mauve"), (7, "7"), (None, "null")]
)
def test_an_entry_that_is_no_object_is_refused_only_as_the_last(adapter, entry, shown):
    assert shown in messages_of(adapter, entry, *HI)[0].content
    with pytest.raises(InvalidRequest, match=r"\[1\]"):
        messages_of(adapter, *HI, entry)

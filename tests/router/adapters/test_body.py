"""From bytes to JSON: half emoji are repaired, and a body past a limit is refused before it is read."""

import json
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.router.adapters.support import HI, encode, read
from thinkroute.router.adapters import CHAT, MESSAGES, RESPONSES, body
from thinkroute.schemas import RequestTooLarge

PIECES = ["\ud83d", "\ude00", "😀", "\\", "ud83d", "ude00", '"', ",[{", "1234", "é", "\n"]
texts = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)


@given(text=texts, slice_bytes=st.integers(2, 20), upper=st.booleans())
def test_only_half_a_surrogate_pair_is_replaced_wherever_a_slice_ends(text, slice_bytes, upper):
    data = json.dumps({"a": text}).encode()
    if upper:
        data = data.replace(b"d83d", b"D83D").replace(b"de00", b"DE00")
    expected = json.loads(data)["a"].encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    with patch.object(body, "_SLICE_BYTES", slice_bytes):
        assert body.load(data) == {"a": expected}


@given(strings=st.lists(texts, min_size=1, max_size=9), slice_bytes=st.integers(2, 20))
def test_only_what_is_outside_strings_counts_as_values(strings, slice_bytes):
    data = json.dumps(strings).encode() + b" " * 20

    with patch.object(body, "_SLICE_BYTES", slice_bytes), patch.object(body, "MAX_VALUES", 5):
        assert bool(body.excess_in(data)) == (len(strings) > 5)


@pytest.mark.parametrize("escaped", [True, False])
@pytest.mark.parametrize("slice_bytes", [97, 1000, 100_000])
@pytest.mark.parametrize(
    ("strings", "refused"),
    [
        (["a" * 6000 + "😀"], True),
        (["中" + "a" * 6000], True),
        (["a" * 50 + "—"] * 120, True),
        (["😀" + "a" * 3000, "b" * 9000], False),
        (["😀", "b" * 500] * 30, False),
        (["\\u4e2d" + "a" * 6000], False),
        (["base64+" * 2000], False),
    ],
)
def test_only_strings_beyond_ascii_count_as_wide(strings, refused, slice_bytes, escaped):
    data = json.dumps(strings, ensure_ascii=escaped).encode().replace(b"+", rb"\u002B")
    with patch.multiple(body, _SLICE_BYTES=slice_bytes, MAX_VALUES=500, MAX_WIDE_BYTES=5000):
        assert ("ASCII" in (body.excess_in(data) or "")) == refused


def test_half_an_emoji_does_not_hide_the_previous_response():
    assert RESPONSES.previous_id(encode(RESPONSES, input="\ud83d", previous_response_id="r")) == "r"


@pytest.mark.parametrize(
    "values", [b"[]," * 5_000_000, (b"9" * 4000 + b",") * 4000], ids=["lists", "integers"]
)
def test_a_body_that_is_dear_to_decode_is_refused_without_decoding_it(adapter, values):
    data = b'{"input": [%b{"id": "rs_a_0"}]}' % values

    with patch.object(body, "_decode", side_effect=AssertionError):
        assert RESPONSES.referenced_ids(data) == []
        with pytest.raises(RequestTooLarge, match="200,000 JSON values"):
            adapter.read(data)


MANY = [{}] * body.MAX_ENTRIES


@pytest.mark.parametrize(
    ("adapter", "fields"),
    [
        (MESSAGES, {"messages": MANY + HI}),
        (MESSAGES, {"messages": [{"role": "user", "content": MANY}]}),
        (CHAT, {"tools": MANY}),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": MANY}]}),
        (RESPONSES, {"tools": [{"type": "namespace", "name": "n", "tools": MANY}]}),
        (RESPONSES, {"input": [{"type": "novel", "content": MANY}]}),
    ],
)
def test_too_many_entries_are_refused_wherever_they_are(adapter, fields):
    with pytest.raises(RequestTooLarge, match="50,000 messages, blocks and tools"):
        read(adapter, **fields)

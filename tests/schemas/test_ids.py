"""Ids in shared pieces read just as the list of them does."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from thinkroute.schemas.ids import SharedIds, Tokens, ids_for_json


@given(st.lists(st.lists(st.integers(0, 200_000), max_size=4), max_size=5), st.data())
def test_shared_ids_read_as_a_list(pieces, data):
    expected = [id for piece in pieces for id in piece]
    ids = SharedIds(Tokens(tuple(piece), msgspec.json.encode(piece)[1:-1]) for piece in pieces)
    size = len(expected)

    assert (len(ids), list(ids), ids.to_list()) == (size, expected, expected)
    assert msgspec.json.encode(ids_for_json(ids)) == msgspec.json.encode(expected)
    assert [ids[at] for at in range(-size, size)] == expected * 2
    for part in (data.draw(st.slices(size + 3)), slice(-data.draw(st.integers(0, 30)), None)):
        assert ids[part] == expected[part]
    for outside in (size, -size - 1):
        with pytest.raises(IndexError):
            ids[outside]

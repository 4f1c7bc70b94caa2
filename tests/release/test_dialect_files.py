"""Files that `thinkroute detect --json` wrote at 0.2.0, each with an output and its turn at the time."""

import json
from pathlib import Path

import msgspec
import pytest

from tests.support.asking import WEATHER
from thinkroute.actors import get_dialect, parse
from thinkroute.actors.dialects.files import to_json
from thinkroute.schemas import Turn

FIXTURES = Path(__file__).parent / "fixtures"
TURNS = json.loads((FIXTURES / "dialect-1.turns.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", TURNS)
def test_a_dialect_file_of_version_1_opens_whole_and_parses_as_it_did(name):
    dialect, then = get_dialect(FIXTURES / name), TURNS[name]
    assert to_json(dialect) == json.loads((FIXTURES / name).read_text(encoding="utf-8"))
    turn = parse(dialect, then["output"], tools=[WEATHER], prompt=dialect.turn.open)
    assert turn == msgspec.convert(then["turn"], Turn)

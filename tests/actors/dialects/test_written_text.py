"""What we write for a model must leave the parser where the model then goes on."""

import pytest

from tests.support.writing import FAMILIES, THINKERS, prompt_of
from thinkroute.actors import Parser, get_dialect, parse
from thinkroute.actors.parser.calls import history_id
from thinkroute.actors.parser.writing import close_reasoning, open_call


@pytest.mark.parametrize("name", THINKERS)
def test_a_closed_thought_is_followed_by_the_answer(name):
    dialect = get_dialect(name)
    turn = parse(name, f"{dialect.think.open}Hm{close_reasoning(dialect)}Yes.", prompt=prompt_of(name))
    assert (turn.reasoning, turn.content) == ("Hm", "Yes.")


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("thinking", [False, True])
def test_an_opened_call_is_open(name, thinking):
    dialect = get_dialect(name)
    prompt = prompt_of(name) + (dialect.think.open if thinking and dialect.think else "")
    prompt += open_call(dialect, "get", Parser(name, prompt=prompt).phase)
    assert Parser(name, prompt=prompt, tools=[{"name": "get"}]).phase == "call"


def test_an_id_is_made_to_fit_only_where_the_template_demands_it():
    assert history_id(get_dialect("qwen3"), "toolu_01") == "toolu_01"
    fitted = history_id(get_dialect("mistral"), "toolu_01")
    assert (len(fitted), fitted.isalnum()) == (9, True)
    assert history_id(get_dialect("mistral"), fitted) == fitted

"""Whether a model will think, as the plug-ins tell from its real chat template."""

import pytest

from tests.support.template_corpus import corpus
from thinkroute import detect_dialect
from thinkroute.router.plugins.host import HostModel

ON, OFF, HIGH = {"enable_thinking": True}, {"enable_thinking": False}, {"reasoning_effort": "high"}


@pytest.mark.parametrize(
    ("template", "thinks", "answers"),
    [
        ("trl/gemma4", [ON], [{}, OFF, HIGH]),
        ("trl/qwen3", [{}, ON], [OFF]),
        ("trl/mistral_medium_3_5", [HIGH], [{}, ON, {"reasoning_effort": "none"}]),
        ("trl/mistral_large_4", [{}, HIGH], []),
        ("trl/deepseek_r1_distill_v2", [{}, OFF], []),
        ("llama.cpp/ibm-granite-granite-3.3-2B-Instruct", [{"thinking": True}], [{}, ON]),
        ("llama.cpp/Apertus-8B-Instruct", [ON], [{}]),
        ("llama.cpp/LFM2.5-Instruct", [], [{}, ON, HIGH]),
    ],
)
def test_a_grammar_waits_only_where_the_template_has_thinking_on(template, thinks, answers):
    model = HostModel(detect_dialect(source := corpus()[template]), source)
    assert [variables for variables in thinks + answers if model.will_think(variables)] == thinks

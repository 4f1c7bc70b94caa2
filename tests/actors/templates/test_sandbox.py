"""The sandbox renders as transformers does, lets a template reach nothing, and stops one that never ends."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from thinkroute.actors.templates.sandbox import (
    SandboxedTemplate,
    TemplateFailed,
    TemplateTooSlow,
    deadline_in,
)

MESSAGES = [{"role": "user", "content": "é <b>", "items": 1, "_own": 2}]


def render(source, seconds=60):
    return SandboxedTemplate(source).render({"messages": MESSAGES}, deadline_in(seconds))


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages[0].__class__.__name__ }}",
        "{{ messages[0].content.__class__.__name__ }}",
        "{{ messages[0].get.__self__.keys() }}",
        "{{ messages[0].update({'a': 1}) }}",
        "{{ messages.append(1) }}",
        "{{ dict.update(messages[0], a=1) }}",
        "{{ '{0.__class__.__name__}'.format(messages) }}",
        "{{ '{a.__class__.__name__}'.format_map({'a': messages}) }}",
        "{{ namespace().__dict__.keys() }}",
        "{{ namespace.__init__.__globals__.keys() }}",
        "{% for m in messages %}{{ m.clear() }}{% endfor %}",
        "{% set s = '{0.__class__.__name__}' %}{{ s.format(1) }}",
        "{% for m in messages %}{{ m['__class__'].__name__ }}{% endfor %}",
        "{% for m in messages %}{{ loop._iterable.pop() }}{% endfor %}",
    ],
)
def test_a_template_cant_reach_python_or_change_its_input(source):
    with pytest.raises(TemplateFailed, match=r"SecurityError|UndefinedError"):
        render(source)


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages[0].items() | list }} {{ messages[0]._own }} {{ messages[0].absent is defined }}",
        "{{ messages | tojson }} {{ messages | tojson(indent=1, sort_keys=true) }} {{ 'é' | tojson(true) }}",
        "{% set ns = namespace({'a': 1}, self=2) %}{% set ns.a = 3 %}"
        "{{ ns.a }} {{ ns.self }} {{ ns.b }} {{ ns }}",
        "{% set a = 1 %}{% generation %}{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}",
        "{% macro f(a, b=2) %}{{ a }}{{ b }}{{ caller() }}{% endmacro %}"
        "{% for m in messages %}{% set n = 1 %}{% call f(n, b=3) %}c{% endcall %}{% endfor %}",
        "{% for n in range(40) if n % 2 %}{{ loop.previtem }}"
        "{% if n > 4 %}{% break %}{% endif %}{% endfor %}",
        "{% for n in absent %}a{% else %}b{% endfor %}{{ dict(a=1) }}{{ dict.fromkeys('a') }}",
        "{% for n in [[1], 2] recursive %}{{ loop(n) if n is iterable else n }}{% endfor %}",
        "{% for m in messages + ['a b', none] %}{{ m.role }}{{ m['items'] is number }}{{ m.items is number }}"
        "{{ m is string }}{{ m.absent is defined }}{{ m.get('role') if m is mapping }}"
        "{{ m.split(' ') if m is string }}{% endfor %}{{ absent is string }}",
        "{% set ns = namespace(on=true) %}{% for n in range(9) %}{% if ns.on %}{{ n }}"
        "{% set ns.on = n < 3 %}{% endif %}{% endfor %}",
        "{% set ns = namespace(off=false) %}{% for n in range(9) %}{% if ns.off %}{% elif n > 2 %}"
        "{% set ns.off = true %}{% else %}{{ n }}{% endif %}{% endfor %}",
        "{% set ns = namespace(on=false) %}{% for n in range(3) %}{% if ns.on %}{{ n }}"
        "{% else %}{% set ns.on = true %}{% endif %}{% endfor %}",
        "{% for n in range(3) %}{% if messages.absent %}a{% endif %}{% else %}b{% endfor %}",
        "{% for n in range(3) %}{% if loop.last %}{{ n }}{% endif %}{% endfor %}",
        "{% for n, m in [(1, {}), (2, {'a': 1})] %}{% if m.a %}{{ n }}{% endif %}{% endfor %}",
        "{% for n in range(2000) %}{% if loop.last %}{{ loop.length }} {{ n }}{% endif %}{% endfor %}",
    ],
)
def test_a_template_renders_as_in_transformers(source):
    [expected], _ = render_jinja_template([MESSAGES], chat_template=source)
    assert render(source) == expected


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% for a in range(99999) %}{% for b in range(99999) if false %}{% endfor %}{% endfor %}",
        "{% for a in [60] recursive %}{{ loop([a - 1] * 2) if a }}{% endfor %}",
        "{% macro twice(n) %}{{ twice(n - 1) ~ twice(n - 1) if n }}{% endmacro %}{{ twice(60) }}",
        "{% set ns = namespace(text='') %}{% for n in range(99999) %}"
        "{% set ns.text = ns.text ~ 'x' * 9999 %}{% endfor %}",
    ],
    ids=["nested loops", "a filtered loop", "a recursive loop", "a macro", "slow steps"],
)
def test_a_template_that_never_ends_is_stopped(source):
    with pytest.raises(TemplateTooSlow):
        render(source, 0.05)


def test_a_search_stops_where_its_flag_changes():
    source = (
        "{% set ns = namespace(found=false) %}{% for n in numbers %}"
        "{% if not ns.found %}{% set ns.found = n == 3 %}{% endif %}{% endfor %}"
    )
    numbers = iter(range(100))
    SandboxedTemplate(source).render({"numbers": numbers}, deadline_in(60))
    assert next(numbers) == 5

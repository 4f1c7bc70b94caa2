"""A program that was written against a release keeps working: its names, arguments, flags and routes stay."""

import importlib
import json
from pathlib import Path

import httpx
import pytest

from tests.release.surface import describe, flags
from tests.support.server import serve
from tests.support.upstream import Upstream

RELEASES = {path.stem: json.loads(path.read_text()) for path in Path(__file__).parent.glob("surfaces/*.json")}
# The docs call the fields of a `Prompt` after `max_tokens` provisional.
PROVISIONAL_FIELDS = {"thinkroute.router.engines:Prompt": {"tools", "budget", "grammar"}}
each_release = pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)


def argument_breaks(old, new):
    """Why a call that fitted the `old` parameters might not fit the `new` ones."""
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR"):
            if kind not in [one[1] for one in new]:
                yield f"no longer takes *{name}"
        elif name not in now:
            yield f"lost the argument {name}"
        elif kind != "KEYWORD_ONLY" and now[name][:2] != (place, kind):
            yield f"moved the argument {name}"
        elif default is not None and now[name][2] != default:
            yield f"changed the default of {name}"
    for name, kind, default in new:
        if default is None and not kind.startswith("VAR") and name not in [one[0] for one in old]:
            yield f"needs the new argument {name}"


def breaks(old, new, provisional=frozenset()):
    before = [one for one in old.get("parameters", ()) if one[0] not in provisional]
    after = [one for one in new.get("parameters", ()) if one[0] not in provisional]
    yield from argument_breaks(before, after)
    for key in ("async", "tag"):
        if key in old and old[key] != new.get(key):
            yield f"changed in {key}"
    for key in ("bases", "choices"):
        yield from (f"lost {lost}" for lost in set(old.get(key, ())) - set(new.get(key, ())))
    for name, member in old.get("members", {}).items():
        if name in new["members"]:
            yield from (f"{name} {why}" for why in breaks(member, new["members"][name]))
        elif name not in provisional:
            yield f"lost the member {name}"


@each_release
def test_every_released_name_takes_what_it_took(release):
    found = []
    for path, old in release["names"].items():
        module, name = path.split(":")
        module = importlib.import_module(module)
        if name not in module.__all__:
            found.append(f"{path} isn't exported")
        elif old:
            new = describe(getattr(module, name))
            found += [f"{path} {why}" for why in breaks(old, new, PROVISIONAL_FIELDS.get(path, set()))]
    assert found == []


@pytest.mark.parametrize(
    "changed",
    [
        lambda a, *, c=2: None,
        lambda b, a=1, *, c=2: None,
        lambda a, b=1, *, c=3: None,
        lambda a, *, b=1, c=2: None,
        lambda a, b=1, *, c=2, d: None,
    ],
)
def test_a_changed_signature_is_noticed(changed):
    released = describe(lambda a, b=1, *, c=2: None)
    assert list(breaks(released, describe(changed)))
    assert not list(breaks(released, describe(lambda a, b=1, e=0, *, c=2, d=None: None)))


@each_release
def test_every_released_flag_is_taken_and_no_new_one_is_required(release):
    now = flags()
    assert {flag: now[flag]["variable"] for flag in release["flags"] if flag in now} == {
        flag: old["variable"] for flag, old in release["flags"].items()
    }
    commands = {flag.split()[0] for flag in release["flags"]}
    required = {flag for flag, new in now.items() if new["required"] and flag.split()[0] in commands}
    assert required <= {flag for flag, old in release["flags"].items() if old["required"]}


@each_release
def test_every_released_route_answers(release, tokenizer):
    body = {"model": "m", "max_tokens": 9, "input": "Hi.", "messages": [{"role": "user", "content": "Hi."}]}
    with (
        Upstream(tokenizer) as upstream,
        serve("--upstream", upstream.url) as server,
        httpx.Client(base_url=server.url, timeout=60) as client,
    ):
        statuses = {}
        for route in release["routes"]:
            method, path = route.split()
            id = client.post("/v1/responses", json=body | {"background": True}).json()["id"]
            sent = body if method == "POST" else None
            statuses[route] = client.request(method, path.format(id=id, name="m"), json=sent).status_code
    assert statuses == dict.fromkeys(release["routes"], 200)

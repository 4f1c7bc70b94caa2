"""The request fields that engines such as vLLM and SGLang add to the APIs, and the fields that we ignore.

All three APIs take the same extensions. They never fail a request: one whose value can't be used is
listed in `Request.ignored`, like a field that we don't know.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import msgspec
from msgspec.structs import replace

from thinkroute.router.adapters.body import load
from thinkroute.router.adapters.exchange import Exchange
from thinkroute.schemas import InvalidRequest, OutputGrammar, Request, Sampling
from thinkroute.schemas.wire.common import Json
from thinkroute.schemas.wire.extensions import Extensions, StructuredOutputs

MAX_IGNORED = 32
MAX_NAME_LENGTH = 64

_TYPES = {field.name: field.type for field in msgspec.structs.fields(Extensions)}
# Older vLLM, SGLang and llama.cpp spell the members of `structured_outputs` as fields of the body.
_CONSTRAINT_ALIASES = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "regex": "regex",
    "ebnf": "grammar",
    "grammar": "grammar",
}
# Labels for a provider's own books and caches. They ask nothing of the reply, so nothing is dropped.
_LABELS = frozenset(
    {"user", "metadata", "client_metadata", "safety_identifier", "prompt_cache_key", "cache_control"}
)
_KNOWN = _LABELS | {*_TYPES, *_CONSTRAINT_ALIASES, "structured_outputs"}
# Values that ask for what this server does anyway.
_USUAL: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "store": (False,),
    "echo": (False,),
    "truncation": ("disabled",),
    "service_tier": ("auto", "default", "standard_only"),
    "add_generation_prompt": (True,),
    "verbosity": ("medium",),
    "text.verbosity": ("medium",),
    "stream_options": ({}, {"include_usage": True}, {"include_obfuscation": False}),
    "stream_options.include_obfuscation": (False,),
}


def extend(exchange: Exchange, fields: Json, body: msgspec.Struct) -> Exchange:
    """Add the extensions in `fields` to an exchange that was read from `body`, their typed form."""
    values, ignored = {}, []
    for name in _TYPES.keys() & fields.keys():
        try:
            values[name] = msgspec.convert(fields[name], _TYPES[name], str_keys=True)
        except msgspec.ValidationError:
            if name not in body.__struct_fields__:
                ignored.append(name)
    asked = Extensions(**values)

    request = _with_constraint(exchange.request, fields, ignored)
    switches = asked.chat_template_kwargs or {}
    thinking = (switches.get("enable_thinking"), switches.get("thinking"), request.thinking)
    effort = switches.get("reasoning_effort")
    stop = [asked.stop] if isinstance(asked.stop, str) else asked.stop or []
    budget = asked.thinking_token_budget
    names = chain(sorted(ignored), _unread(fields, body))
    request = replace(
        request,
        sampling=_with_sampling(request, asked),
        stop=request.stop if "stop" in body.__struct_fields__ else (*request.stop, *stop),
        template_kwargs=switches,
        thinking=next((on for on in thinking if isinstance(on, bool)), None),
        effort=effort if isinstance(effort, str) else request.effort,
        # vLLM takes -1 for no limit.
        thinking_budget=request.thinking_budget if budget in (None, -1) else budget,
        ignored=tuple(name[:MAX_NAME_LENGTH] for name in islice(names, MAX_IGNORED)),
    )
    style = exchange.style
    if asked.include_reasoning is False:
        style = replace(style, hide_reasoning=True)
    return replace(exchange, request=request, style=style)


def _with_sampling(request: Request, asked: Extensions) -> Sampling:
    # `or None` drops the values that change nothing, so that no engine has to report them. A `min_p` of 0
    # and a `repetition_penalty` of 1 stay, because they override the model's own defaults.
    return replace(
        request.sampling,
        top_k=asked.top_k,
        seed=asked.seed,
        min_p=asked.min_p,
        repetition_penalty=asked.repetition_penalty,
        presence_penalty=asked.presence_penalty or None,
        frequency_penalty=asked.frequency_penalty or None,
        min_tokens=asked.min_tokens or None,
        ignore_eos=asked.ignore_eos or None,
        logit_bias=asked.logit_bias or None,
        stop_token_ids=asked.stop_token_ids or None,
        priority=asked.priority or None,
        cache_salt=asked.cache_salt or None,
    )


def _with_constraint(request: Request, fields: Json, ignored: list[str]) -> Request:
    """An output can follow only one schema or grammar. The first wins, and the rest join `ignored`."""
    given = [(name, kind, fields[name]) for name, kind in _CONSTRAINT_ALIASES.items() if name in fields]
    if isinstance(members := fields.get("structured_outputs"), dict):
        given[:0] = [(f"structured_outputs.{key}", key, members[key]) for key in islice(members, MAX_IGNORED)]
    elif members is not None:
        ignored.append("structured_outputs")
    for name, kind, value in given:
        if value is None or value is False:
            continue
        free = request.output_schema is None and request.output_grammar is None
        constraint = _constraint(kind, value) if free else None
        if isinstance(constraint, OutputGrammar):
            request = replace(request, output_grammar=constraint)
        elif constraint is not None:
            request = replace(request, output_schema=constraint)
        else:
            ignored.append(name)
    return request


def _constraint(kind: str, value: Any) -> Json | OutputGrammar | None:
    with suppress(msgspec.ValidationError, InvalidRequest):
        asked = msgspec.convert({kind: value}, StructuredOutputs)
        if asked.json_object:
            return {"type": "object"}
        if asked.json is not None:
            return load(asked.json.encode()) if isinstance(asked.json, str) else asked.json
        if asked.regex or asked.choice or asked.grammar:
            return OutputGrammar(regex=asked.regex, choice=asked.choice, grammar=asked.grammar)
    return None


def _unread(fields: Json, read: msgspec.Struct, prefix: str = "") -> Iterator[str]:
    """The paths of the fields that `read` has no place for, in it and in its groups of options."""
    for name, value in fields.items():
        if value is None:
            continue
        path = prefix + name
        if name in read.__struct_fields__:
            if isinstance(group := getattr(read, name), msgspec.Struct):
                yield from _unread(value, group, f"{path}.")
        elif path not in _KNOWN and value not in _USUAL.get(path, ()):
            yield path

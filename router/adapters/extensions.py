"""The request fields beyond an API's own: those that engines such as vLLM add, and those of the other APIs.

All three APIs take the same extensions. A field is either a demand, such as a limit or a schema, which is
honoured or refused, or a hint. A hint that can't be used is listed in `Request.ignored`, as is any field
that we don't know.
"""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, TypeAlias

import msgspec
from msgspec.structs import replace

from thinkroute.router.adapters.body import load
from thinkroute.router.adapters.exchange import Exchange
from thinkroute.router.adapters.fields import Unreadable, typed
from thinkroute.router.adapters.openai import chat_schema, responses_schema
from thinkroute.router.adapters.thinking import with_thinking
from thinkroute.schemas import InvalidRequest, OutputGrammar, Request, Sampling
from thinkroute.schemas.wire.common import Json
from thinkroute.schemas.wire.extensions import Demands, Hints, StructuredOutputs

Constraint: TypeAlias = Json | OutputGrammar | None

MAX_IGNORED = 32
MAX_NAME_LENGTH = 64

_HINTS = {field.name: field.type for field in msgspec.structs.fields(Hints)}
_HINT_GROUPS = ("reasoning", "thinking")
# Demands that only another API, or an engine, has a way to honour.
_REFUSED = frozenset(
    {"system", "instructions", "previous_response_id", "conversation"}
    | {
        "output_config",
        "output_format",
        "functions",
        "mcp_servers",
        "n",
        "echo",
        "chat_template",
        "documents",
    }
    | {"background", "continue_final_message", "add_generation_prompt", "lora_path", "truncate_prompt_tokens"}
    | {"logprobs", "top_logprobs", "prompt_logprobs"}
)
# Older vLLM, SGLang and llama.cpp spell the members of `structured_outputs` as fields of the body.
_CONSTRAINT_ALIASES = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json",
    "structural_tag": "structural_tag",
    "regex": "regex",
    "ebnf": "grammar",
    "grammar": "grammar",
}
# These members of `structured_outputs` only tune a constraint.
_CONSTRAINT_HINTS = ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern")
# Labels for a provider's own books and caches. They ask nothing of the reply, so nothing is dropped.
_LABELS = frozenset(
    {"user", "metadata", "client_metadata", "safety_identifier", "prompt_cache_key", "cache_control"}
)
_KNOWN = _LABELS | {*_HINTS, *Demands.__struct_fields__, *_CONSTRAINT_ALIASES}
# Values that ask for what this server does anyway.
_USUAL: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "store": (False,),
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
    foreign = {name: value for name, value in fields.items() if name not in body.__struct_fields__}
    for name in sorted(_REFUSED & foreign.keys()):
        if foreign[name] not in (None, "", [], {}, *_USUAL.get(name, (False,))):
            raise Unreadable(
                name, "this route doesn't take that field, and the reply would be wrong without it"
            )
    demands = typed(foreign, Demands)
    values, ignored = {}, []
    for name in _HINTS.keys() & fields.keys():
        try:
            values[name] = msgspec.convert(fields[name], _HINTS[name], str_keys=True)
        except msgspec.ValidationError:
            if name in foreign:
                ignored.append(name)
    asked = Hints(**values)

    request = _with_constraints(exchange.request, _constraints(demands, foreign, ignored))
    stop = [demands.stop] if isinstance(demands.stop, str) else demands.stop or []
    groups = {name: fields[name] for name in _HINT_GROUPS if name in foreign and name in values}
    names = chain(sorted(ignored), _unread(fields, body), _unread(groups, asked))
    request = replace(
        with_thinking(request, asked),
        sampling=_with_sampling(request, asked, demands),
        stop=tuple(filter(None, (*request.stop, *stop, *(demands.stop_sequences or ())))),
        parallel_calls=request.parallel_calls and demands.parallel_tool_calls is not False,
        return_token_ids=bool(demands.return_token_ids),
        template_kwargs=asked.chat_template_kwargs or {},
        ignored=tuple(name[:MAX_NAME_LENGTH] for name in islice(names, MAX_IGNORED)),
    )
    style = replace(
        exchange.style,
        hide_reasoning=demands.include_reasoning is False,
        has_schema=request.output_schema is not None,
        token_ids=request.return_token_ids,
        logprobs=request.logprobs,
    )
    return replace(exchange, request=request, style=style, transient=fields.get("store") is False)


def _with_sampling(request: Request, asked: Hints, demands: Demands) -> Sampling:
    limits = (demands.max_tokens, demands.max_completion_tokens, demands.max_output_tokens)
    # `or None` drops the values that change nothing, so that no engine has to report them. A `min_p` of 0
    # and a `repetition_penalty` of 1 stay, because they override the model's own defaults.
    return replace(
        request.sampling,
        max_tokens=min(filter(None, (request.sampling.max_tokens, *limits)), default=None),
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
        cache_salt=demands.cache_salt or None,
    )


def _constraints(demands: Demands, foreign: Json, ignored: list[str]) -> Iterator[tuple[str, Constraint]]:
    """What each field that may constrain the output asks for, with its path."""
    yield "response_format", chat_schema(demands.response_format)
    yield "text.format", responses_schema(demands.text)
    for kind, value in (demands.structured_outputs or {}).items():
        path = f"structured_outputs.{kind[:MAX_NAME_LENGTH]}"
        if kind not in _CONSTRAINT_HINTS:
            yield path, _constraint(path, kind, value)
        elif value:
            ignored.append(path)
    for name, kind in _CONSTRAINT_ALIASES.items():
        yield name, _constraint(name, kind, foreign.get(name))


def _constraint(path: str, kind: str, value: Any) -> Constraint:
    if value is None or value is False or value == "":
        return None
    try:
        asked = msgspec.convert({kind: value}, StructuredOutputs)
        schema = load(asked.json.encode()) if isinstance(asked.json, str) else asked.json
    except (msgspec.ValidationError, InvalidRequest) as error:
        raise Unreadable(path, f"this constraint can't be read: {str(error).rstrip('.')[:200]}") from None
    if asked.json_object or schema is not None:
        return {"type": "object"} if schema is None else schema
    if asked.regex or asked.choice or asked.grammar:
        return OutputGrammar(regex=asked.regex, choice=asked.choice, grammar=asked.grammar)
    raise Unreadable(
        path, "this constraint can't be enforced. Give a JSON Schema, a regex, choices or a grammar"
    )


def _with_constraints(request: Request, constraints: Iterator[tuple[str, Constraint]]) -> Request:
    """An output can follow only one schema or grammar, though a client may state it in several fields."""
    chosen: Constraint = request.output_schema
    for path, constraint in constraints:
        if chosen is None:
            chosen = constraint
        elif constraint not in (None, chosen):
            raise Unreadable(path, "the request has another constraint on its output already. Give only one")
    if isinstance(chosen, OutputGrammar):
        return replace(request, output_grammar=chosen)
    return replace(request, output_schema=chosen)


def _unread(fields: Json, read: msgspec.Struct, prefix: str = "") -> Iterator[str]:
    """The paths of the fields that `read` has no place for, in it and in its groups of options."""
    for name, value in fields.items():
        if value is None:
            continue
        path = prefix + name
        if name in read.__struct_fields__:
            if isinstance(group := getattr(read, name), msgspec.Struct):
                yield from _unread(value, group, f"{path}.")
        elif path not in _KNOWN and path not in _REFUSED and value not in _USUAL.get(path, ()):
            yield path

"""What differs between the servers that an upstream may be, and the request fields that follow from it.

This is data and plain functions, with no I/O. Both protocols use it.
"""

import hashlib
import json
import re
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import asdict

from thinkroute.router.engines.constraints.gbnf import answer_gbnf, gbnf
from thinkroute.router.engines.constraints.loosening import loosened
from thinkroute.router.engines.constraints.structural_tag import structural_tag
from thinkroute.router.engines.sampling import ALL_SAMPLING, set_fields, unusable_sampling
from thinkroute.router.models.engine import ChatJob, Job, TokenJob
from thinkroute.schemas import OutputGrammar, Sampling

STANDARD_SAMPLING = frozenset({"temperature", "top_p", "seed", "presence_penalty", "frequency_penalty"})
"""The fields of `Sampling` that every server takes."""
# vLLM and SGLang refuse a top_p of 0. This one keeps only the likeliest token too.
SMALLEST_TOP_P = 1e-6
_PLAIN_SALT = re.compile(r"[^@/\\\0]{1,128}")


class ServerKind(Struct, frozen=True, kw_only=True):
    """One kind of server. The defaults are for one that we don't know, such as a balancer or a hosted API."""

    name: str = ""
    sampling: frozenset[str] = ALL_SAMPLING
    """The fields of `Sampling` that it honours."""
    renamed: dict[str, str] = {}
    """Its own names for some of those."""
    max_repetition_penalty: float = float("inf")
    needs_defaults: bool = False
    """It doesn't read the model's generation_config.json, at least on /v1/completions."""
    health_route: str | None = None
    """Answers at once, and fails if the engine behind its HTTP server has died."""
    takes_stream_interval: bool = True
    """Its /v1/completions can be asked for several tokens in each event."""
    grammars: Literal["structured_outputs", "ebnf", "gbnf", "none"] = "structured_outputs"
    """How it takes a grammar."""
    adapter_name: str = "{adapter}"
    """How a request names an adapter."""
    reasoning_field: str = "reasoning_content"
    """Where its chat route reads an earlier turn's reasoning."""
    takes_template_switches: bool = False
    """Its chat route turns thinking on and off by the chat template's variables."""
    chat_fields: dict[str, Any] = {}
    """Sent with each chat request."""
    raw_chat_fields: dict[str, Any] = field(
        default_factory=lambda: {"skip_special_tokens": False, "return_token_ids": True}
    )
    """Sent as well when we would rather parse the reply ourselves."""

    def unusable(self, sampling: Sampling, vocabulary_size: int | None) -> list[str]:
        """The sampling fields that are set, and that this server can't be sent."""
        return unusable_sampling(sampling, self.sampling, vocabulary_size, self.max_repetition_penalty)


UNKNOWN = ServerKind()
VLLM = ServerKind(
    name="vLLM",
    health_route="/health",
    reasoning_field="reasoning",
    takes_template_switches=True,
    chat_fields={"skip_special_tokens": False},
)
SGLANG = ServerKind(
    # Its /health runs the model, and so fails during a long prefill.
    name="SGLang",
    max_repetition_penalty=2.0,
    needs_defaults=True,
    takes_stream_interval=False,
    grammars="ebnf",
    adapter_name="{base}:{adapter}",
    takes_template_switches=True,
    chat_fields={"skip_special_tokens": False},
    # It refuses return_token_ids on a streamed chat request.
    raw_chat_fields={"separate_reasoning": False},
)
LLAMA_SERVER = ServerKind(
    name="llama-server",
    sampling=STANDARD_SAMPLING | {"top_k", "min_p", "repetition_penalty", "ignore_eos", "logit_bias"},
    renamed={"repetition_penalty": "repeat_penalty"},
    needs_defaults=True,
    health_route="/health",
    takes_stream_interval=False,
    grammars="gbnf",
    takes_template_switches=True,
    raw_chat_fields={},
)
OLLAMA = ServerKind(
    name="Ollama",
    sampling=STANDARD_SAMPLING | {"top_k", "min_p", "repetition_penalty"},
    renamed={"repetition_penalty": "repeat_penalty"},
    grammars="none",
)

BY_OWNER = {"vllm": VLLM, "vllm-frontend-rs": VLLM, "sglang": SGLANG, "llamacpp": LLAMA_SERVER}
"""By the `owned_by` of their model cards. Ollama puts a model's publisher there."""


def sampling_fields(
    sampling: Sampling, server: ServerKind, vocabulary_size: int | None, max_tokens: int | None
) -> dict[str, Any]:
    """A request body's sampling fields, as the server spells them."""
    unusable = server.unusable(sampling, vocabulary_size)
    fields = {name: value for name, value in set_fields(sampling).items() if name not in unusable}
    if fields.get("top_k") == 0:
        fields["top_k"] = -1  # the one spelling of "off" that SGLang takes
    if fields.get("top_p") == 0:
        fields["top_p"] = SMALLEST_TOP_P
    if max_tokens is not None and fields.get("min_tokens", 0) > max_tokens:
        fields["min_tokens"] = max_tokens
    if "cache_salt" in fields and not _PLAIN_SALT.fullmatch(fields["cache_salt"]):
        # vLLM refuses such a salt, and its digest keeps caches apart just as well.
        fields["cache_salt"] = hashlib.sha256(fields["cache_salt"].encode(errors="replace")).hexdigest()
    return {server.renamed.get(name, name): value for name, value in fields.items()}


def constraint_fields(job: Job, server: ServerKind) -> dict[str, Any]:
    """The fields that have the server enforce the job's schema, grammar or calls. It can apply only one."""
    if job.schema is not None:
        if isinstance(job, TokenJob) and server.grammars == "gbnf":
            return {"grammar": answer_gbnf(job.schema)}
        answer = {"name": "answer", "schema": schema_for(job, server, job.schema)}
        return {"response_format": {"type": "json_schema", "json_schema": answer}}
    if job.output_grammar is not None:
        return grammar_fields(job.output_grammar, server)
    # On its chat route, a server that parses calls constrains them by itself.
    if job.calls is None or isinstance(job, ChatJob):
        return {}
    if server.grammars == "gbnf":
        return {"grammar": gbnf(job.calls)}
    return {"response_format": structural_tag(job.calls)}


def schema_for(
    job: Job, server: ServerKind, schema: dict[str, Any], *, noted: bool = False
) -> dict[str, Any]:
    """The server's copy of a schema that it will enforce. A hosted chat API gets the client's own."""
    if isinstance(job, ChatJob) and server is UNKNOWN:
        return schema
    return loosened(schema, lengths=server in (LLAMA_SERVER, OLLAMA), noted=noted)


def grammar_fields(grammar: OutputGrammar, server: ServerKind) -> dict[str, Any]:
    """The fields for a client's own grammar. There are none if the server has no way to apply it."""
    if server.grammars == "structured_outputs":
        return {"structured_outputs": {k: v for k, v in asdict(grammar).items() if v is not None}}
    if server.grammars == "none":
        return {}
    if grammar.regex is not None:
        return {"regex": grammar.regex} if server.grammars == "ebnf" else {}
    # Both grammar languages write a string as JSON does.
    choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in grammar.choice or ())
    return {"ebnf" if server.grammars == "ebnf" else "grammar": grammar.grammar or f"root ::= {choices}"}

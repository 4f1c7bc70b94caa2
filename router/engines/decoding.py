"""A transformers model, decoded a step at a time. The only module that imports torch; not thread-safe."""

import inspect
import json
from collections import Counter
from functools import cached_property
from typing import Any

import torch
import transformers

from thinkroute.actors.dialects import load_tokenizer
from thinkroute.router.engines.base import Job
from thinkroute.schemas import EngineError, InvalidRequest, ModelNotLoaded

# A long prompt is read in pieces, so that other streams get their turns and a cancel is noticed.
PREFILL_STEP = 64


class Weights:
    """A loaded model, with the cache of the last sequence that ended."""

    def __init__(self, name: str) -> None:
        device = torch.accelerator.current_accelerator(check_available=True)
        try:
            # Most CPUs emulate bfloat16, many times slower than they run float32.
            model: Any = transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype="auto" if device else "float32"
            )
        except (OSError, ValueError) as error:
            raise ModelNotLoaded(f"Can't load the weights of {name}: {error}") from error
        self.model = model.to(device or "cpu")
        self.config = model.config.get_text_config()
        # transformers renamed it in the course of version 5.
        self.cache_name = (
            "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        )
        self._name = name
        self._spare: tuple[list[int], Any] | None = None

    def keep(self, ids: list[int], cache: Any) -> None:
        # Sliding windows and recurrent states can't be wound back.
        if cache is not None and all(type(layer) is transformers.DynamicLayer for layer in cache.layers):
            self._spare = ids, cache

    def resume(self, ids: list[int]) -> tuple[int, Any]:
        """How much of a prompt needn't be read again, as in a conversation's next turn, and its cache."""
        (known, cache), self._spare = self._spare or ([], None), None
        pairs = zip(known, ids[:-1], strict=False)
        shared = next((n for n, (old, new) in enumerate(pairs) if old != new), min(len(known), len(ids) - 1))
        if not shared or cache is None:
            return 0, None
        if shared < len(known):
            cache.crop(shared - len(known))
        return shared, cache

    def grammar(self, schema: dict[str, Any]) -> Any:
        from llguidance import LLMatcher

        # With free whitespace a small model can write blank lines until its limit.
        spacing: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=spacing)
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
        if matcher.is_error():
            cause = matcher.get_error().partition("\n")[0][:300]
            raise InvalidRequest(f"The output schema can't be enforced: {cause}", param="output_schema")
        return matcher

    @cached_property
    def _vocabulary(self) -> Any:
        from llguidance.hf import from_tokenizer

        return from_tokenizer(load_tokenizer(self._name), n_vocab=self.config.vocab_size)


class Sequence:
    """A job's tokens so far, and the model's cache of them."""

    def __init__(self, weights: Weights, job: Job) -> None:
        self._weights = weights
        self._ids = list(job.ids)
        self._matcher = None if job.schema is None else weights.grammar(job.schema)
        self._sampler = Sampler(job, weights.model.generation_config)
        self._cache: Any = None
        self._read = 0
        self._closed = False
        self.cached = 0

    @torch.inference_mode()
    def step(self) -> int | None:
        """Run the model once. Returns the next token, or `None` while the prompt is being read."""
        if self._closed:  # the step was on its way when the stream ended
            return None
        model, name = self._weights.model, self._weights.cache_name
        if self._cache is None:
            self.cached, self._cache = self._weights.resume(self._ids)
            self._read = self.cached
        unread = self._ids[self._read : self._read + PREFILL_STEP]
        # A step that fails leaves the cache half written, and `close` must not keep that.
        cache, self._cache = self._cache, None
        inputs = torch.tensor([unread], device=model.device)
        output = model(input_ids=inputs, use_cache=True, logits_to_keep=1, **{name: cache})
        self._cache = output[name]
        self._read += len(unread)
        if self._read < len(self._ids):
            return None
        logits = output.logits[:, -1].float().cpu()
        if self._matcher is not None:
            allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
            logits = logits.masked_fill(allowed[: logits.shape[-1]] == 0, -torch.inf)
        token = self._sampler.draw(logits)
        if self._matcher is not None and not self._matcher.consume_token(token):
            raise EngineError("The output schema's grammar failed in the middle of the reply.")
        self._ids.append(token)
        return token

    def close(self) -> None:
        self._closed = True
        self._weights.keep(self._ids[: self._read], self._cache)


class Sampler:
    """Draws tokens as the job asks, and otherwise as the model's publisher recommends."""

    def __init__(self, job: Job, usual: Any) -> None:
        asked = self._asked = job.sampling
        temperature = _first(asked.temperature, usual.temperature, 1.0)
        top_k, top_p = _first(asked.top_k, usual.top_k, 0), _first(asked.top_p, usual.top_p, 1.0)
        # Dividing by less overflows the logits.
        self._greedy = temperature < 1e-5 or (asked.temperature is None and not usual.do_sample)
        self._warpers: list[Any] = []
        if not self._greedy:
            self._warpers.append(transformers.TemperatureLogitsWarper(float(temperature)))
        if top_k > 0:
            self._warpers.append(transformers.TopKLogitsWarper(top_k))
        if top_p < 1:
            self._warpers.append(transformers.TopPLogitsWarper(max(0.0, top_p)))
        self._drawn: Counter[int] = Counter()
        # Its own generator, so that a seed gives the same text whatever else is running.
        self._random = torch.Generator()
        if asked.seed is None:
            self._random.seed()
        else:
            self._random.manual_seed(asked.seed % 2**64)

    def draw(self, logits: torch.Tensor) -> int:
        presence, frequency = self._asked.presence_penalty or 0.0, self._asked.frequency_penalty or 0.0
        if self._drawn and (presence or frequency):
            logits[0, list(self._drawn)] -= presence + frequency * torch.tensor(list(self._drawn.values()))
        if self._greedy:
            token = int(logits.argmax())
        else:
            for warp in self._warpers:
                logits = warp(None, logits)
            token = int(torch.multinomial(logits.softmax(-1), 1, generator=self._random))
        self._drawn[token] += 1
        return token


def _first(*values: Any) -> Any:
    return next(value for value in values if value is not None)

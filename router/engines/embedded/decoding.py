"""A transformers model, decoded a step at a time, for the embedded engine.

This is the only module that imports torch. It isn't thread-safe, so only the engine's own thread uses it.
"""

import inspect
import json
from collections import Counter
from functools import cached_property
from typing import Any

import torch
import transformers

from thinkroute.actors.templates.loading import load_tokenizer
from thinkroute.router.engines.constraints.lark import guidance_schema, lark, text_vocabulary
from thinkroute.router.models.engine import TokenJob
from thinkroute.schemas import EngineError, Ids, InvalidRequest, ModelNotLoaded, OutputGrammar

# A long prompt is read in pieces, so that other streams get their turns and a cancel is noticed.
PREFILL_STEP = 64


class Weights:
    """A loaded model, with the cache of the last job that ended."""

    def __init__(self, name: str, trust_remote_code: bool) -> None:
        device = torch.accelerator.current_accelerator(check_available=True)
        try:
            # Most CPUs emulate bfloat16, many times slower than they run float32.
            model: Any = transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype="auto" if device else "float32", trust_remote_code=trust_remote_code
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
        self.tokenizer: Any = None
        """For grammars. If none has been given by the time that one is needed, it is loaded."""
        self._spare: tuple[list[int], str | None, Any] | None = None

    def keep(self, ids: list[int], salt: str | None, cache: Any) -> None:
        """Keep the cache of these ids for the next job with the same `cache_salt`."""
        # Sliding windows and recurrent states can't be wound back.
        if cache is not None and all(type(layer) is transformers.DynamicLayer for layer in cache.layers):
            self._spare = ids, salt, cache

    def resume(self, ids: list[int], salt: str | None = None) -> tuple[int, Any]:
        """How much of a prompt needn't be read again, as in a conversation's next turn, and its cache."""
        (known, known_salt, cache), self._spare = self._spare or ([], None, None), None
        pairs = zip(known, ids[:-1], strict=False)
        shared = next((n for n, (old, new) in enumerate(pairs) if old != new), min(len(known), len(ids) - 1))
        if not shared or cache is None or salt != known_salt:
            return 0, None
        if shared < len(known):
            cache.crop(shared - len(known))
        return shared, cache

    def matcher(self, job: TokenJob) -> Any:
        """llguidance's matcher for the job's schema, grammar or calls. `None` if the job has none.

        Raises:
            InvalidRequest: llguidance can't compile it.
        """
        if job.schema is None and job.output_grammar is None and job.calls is None:
            return None
        from llguidance import LLMatcher

        vocabulary = self._vocabulary
        if job.schema is not None:
            what, param = "The output schema", "output_schema"
            grammar = LLMatcher.grammar_from_json_schema(guidance_schema(job.schema))
        elif job.output_grammar is not None:
            what, param = "The grammar", "structured_outputs"
            grammar = _client_grammar(job.output_grammar)
        else:
            assert job.calls is not None
            what, param = "The tools' schemas", "tools"
            grammar, vocabulary = lark(job.calls), self._text_vocabulary
        matcher = LLMatcher(vocabulary, grammar, log_level=0)
        if matcher.is_error():
            cause = matcher.get_error().partition("\n")[0][:300]
            raise InvalidRequest(f"{what} can't be enforced: {cause}", param=param)
        return matcher

    @cached_property
    def _vocabulary(self) -> Any:
        from llguidance.hf import from_tokenizer

        return from_tokenizer(self.tokenizer or load_tokenizer(self._name), n_vocab=self.config.vocab_size)

    @cached_property
    def _text_vocabulary(self) -> Any:
        return text_vocabulary(self._vocabulary)


def _client_grammar(asked: OutputGrammar) -> str:
    from llguidance import LLMatcher, grammar_from

    if asked.regex is not None:
        return LLMatcher.grammar_from_regex(asked.regex)
    try:
        if asked.choice is not None:
            return grammar_from("choice", json.dumps(asked.choice))
        return grammar_from("grammar", asked.grammar or "")
    except Exception as error:  # its GBNF converter raises plain exceptions
        cause = str(error).partition("\n")[0][:300]
        raise InvalidRequest(f"The grammar can't be read: {cause}", param="structured_outputs") from error


class Decoding:
    """A job's tokens so far, and the model's cache of them."""

    def __init__(self, weights: Weights, job: TokenJob) -> None:
        self._weights = weights
        self._ids = list(job.ids)
        self._matcher = weights.matcher(job)
        self._salt = job.sampling.cache_salt
        self._logprobs = job.logprobs
        self._sampler = Sampler(job, weights.model.generation_config)
        self._cache: Any = None
        self._read = 0
        self._closed = False
        self.cached = 0

    @torch.inference_mode()
    def step(self) -> list[int] | Ids | None:
        """Run the model once. Returns the next token's item, or `None` while the prompt is being read."""
        if self._closed:  # the step was on its way when the stream ended
            return None
        model, name = self._weights.model, self._weights.cache_name
        if self._cache is None:
            self.cached, self._cache = self._weights.resume(self._ids, self._salt)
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
        # The model's own, so they are taken before the grammar and the sampler change the logits.
        logprobs = None if self._logprobs is None else logits[0].log_softmax(-1)
        if self._matcher is not None:
            allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
            logits = logits.masked_fill(allowed[: logits.shape[-1]] == 0, -torch.inf)
        token = self._sampler.draw(logits)
        if self._matcher is not None and not self._matcher.consume_token(token):
            raise EngineError("The grammar failed in the middle of the reply.")
        self._ids.append(token)
        return [token] if logprobs is None else self._scored(token, logprobs)

    def _scored(self, token: int, logprobs: torch.Tensor) -> Ids:
        top = None
        if self._logprobs:
            values, ids = logprobs.topk(self._logprobs)
            top = [dict(zip(ids.tolist(), values.tolist(), strict=True))]
        return Ids([token], [float(logprobs[token])], top)

    def close(self) -> None:
        self._closed = True
        self._weights.keep(self._ids[: self._read], self._salt, self._cache)


class Sampler:
    """Draws tokens as the job asks, and otherwise as the model's publisher recommends in `usual`."""

    def __init__(self, job: TokenJob, usual: Any) -> None:
        asked = self._asked = job.sampling
        self._stop_ids = sorted(job.stop_ids)
        self._seen = set(job.ids)
        self._repetition_penalty = _first(asked.repetition_penalty, usual.repetition_penalty, 1.0)
        temperature = _first(asked.temperature, usual.temperature, 1.0)
        top_k, top_p = _first(asked.top_k, usual.top_k, 0), _first(asked.top_p, usual.top_p, 1.0)
        # Dividing by less overflows the logits.
        self._greedy = temperature < 1e-5 or (asked.temperature is None and not usual.do_sample)
        self._warpers: list[Any] = []
        if not self._greedy:
            self._warpers.append(transformers.TemperatureLogitsWarper(float(temperature)))
        if min_p := _first(asked.min_p, usual.min_p, 0.0):
            self._warpers.append(transformers.MinPLogitsWarper(min_p))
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
        """The next token, given one row of logits."""
        self._adjust(logits[0])
        if self._greedy:
            token = int(logits.argmax())
        else:
            for warp in self._warpers:
                logits = warp(None, logits)
            token = int(torch.multinomial(logits.softmax(-1), 1, generator=self._random))
        self._drawn[token] += 1
        self._seen.add(token)
        return token

    def _adjust(self, scores: torch.Tensor) -> None:
        """Apply the biases and penalties in place, with the meanings that vLLM gives them."""
        asked = self._asked
        if asked.logit_bias:
            scores[list(asked.logit_bias)] += torch.tensor(list(asked.logit_bias.values()))
        if (penalty := self._repetition_penalty) != 1:
            seen = scores[list(self._seen)]
            scores[list(self._seen)] = torch.where(seen > 0, seen / penalty, seen * penalty)
        presence, frequency = asked.presence_penalty or 0.0, asked.frequency_penalty or 0.0
        if self._drawn and (presence or frequency):
            scores[list(self._drawn)] -= presence + frequency * torch.tensor(list(self._drawn.values()))
        if self._drawn.total() < (asked.min_tokens or 0):
            # Not minus infinity, because a finished grammar allows nothing else.
            scores[self._stop_ids] -= 1e4


def _first(*values: Any) -> Any:
    return next(value for value in values if value is not None)

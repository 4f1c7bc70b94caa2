"""What /metrics shows. No label holds anything that a client or a model chose, so their number is bounded."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, product
from typing import get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.registry import Collector

from thinkroute.router import Summary
from thinkroute.router.models.engine import Engine
from thinkroute.router.models.prompt import Prompt
from thinkroute.schemas import CallStatus, FinishReason, Repair
from thinkroute.schemas.items import RescueCause

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_LABEL_VALUES = {
    "reason": get_args(FinishReason),
    "status": get_args(CallStatus),
    "repaired": ("false", "true"),
    "repair": get_args(Repair),
    "kind": ("input", "cached", "output", "reasoning"),
    "cause": get_args(RescueCause),
    "form": ("exact", "rendered"),
}


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._counters: list[tuple[Counter, tuple[str, ...]]] = []
        self._ended = self._counter("streams_ended", "Streams that ended.", "reason")
        self._calls = self._counter("tool_calls", "Tool calls.", "status", "repaired")
        self._repairs = self._counter("tool_call_repairs", "Repairs of tool calls.", "repair")
        self._tokens = self._counter("tokens", "Tokens of ended streams.", "kind")
        self._turns = self._counter("history_turns", "The assistant's earlier turns in prompts.", "form")
        self._rescues = self._counter("rescues", "Streams whose thinking failed, and was closed.", "cause")
        self._retries = self._counter("stream_retries", "Tries to continue a stream whose upstream died.")
        self._first_event = self._histogram("time_to_first_event_seconds", "From opening to the first event.")
        self._duration = self._histogram("stream_duration_seconds", "From opening to the end.")
        self._upstream_up = Gauge(
            "thinkroute_upstream_up",
            "1 while an upstream is up, and 0 while it is down.",
            ["model", "upstream"],
            registry=self.registry,
        )
        self._errors = Counter(
            "thinkroute_http_errors",
            "Requests that were refused or failed.",
            ["status"],
            registry=self.registry,
        )

    def start_series(self, models: Sequence[str], keys: Sequence[str]) -> None:
        """Start every series at 0. One that began at its first increment would hide that from rate()."""
        for counter, labels in self._counters:
            for values in product(models, keys or [""], *map(_LABEL_VALUES.__getitem__, labels)):
                counter.labels(*values)
        for histogram, model in product((self._first_event, self._duration), models):
            histogram.labels(model)

    def gauge(self, name: str, help: str, read: Callable[[], float]) -> None:
        Gauge(f"thinkroute_{name}", help, registry=self.registry).set_function(read)

    def watch_upstreams(self, model: str, engine: Engine) -> None:
        for url in engine.upstream_states():
            self._upstream_up.labels(model, url).set_function(partial(_is_up, engine, url))

    def model_ended(self, summary: Summary, prompt: Prompt) -> None:
        """Count the engine's work on a stream."""
        who = _who(summary)
        self._turns.labels(*who, "exact").inc(prompt.exact_turns)
        self._turns.labels(*who, "rendered").inc(prompt.rendered_turns)
        self._tokens.labels(*who, "input").inc(summary.input_tokens or 0)
        self._tokens.labels(*who, "cached").inc(summary.cached_tokens)
        self._tokens.labels(*who, "output").inc(summary.output_tokens)
        self._tokens.labels(*who, "reasoning").inc(summary.reasoning_tokens)
        self._retries.labels(*who).inc(summary.retries)
        if summary.rescued:
            self._rescues.labels(*who, summary.rescued).inc()

    def reply_ended(self, summary: Summary) -> None:
        """Count what the client got. With a step, that is another stream than the model's."""
        model, key = _who(summary)
        self._ended.labels(model, key, summary.reason).inc()
        for status, repaired in zip(summary.calls, summary.repaired, strict=True):
            self._calls.labels(model, key, status, "true" if repaired else "false").inc()
        # A step may yield calls of its own, whose names must not become series without end.
        for name in filter(_LABEL_VALUES["repair"].__contains__, chain(*summary.repairs)):
            self._repairs.labels(model, key, name).inc()
        self._duration.labels(model).observe(summary.duration)
        if summary.first_event is not None:
            self._first_event.labels(model).observe(summary.first_event)

    def exposition(self, key: str | None) -> bytes:
        """The body of /metrics. Given a key's name, it leaves out other keys, and the upstreams' URLs."""
        return generate_latest(self.registry if key is None else _OneKey(self.registry, key))

    def request_failed(self, status: int) -> None:
        self._errors.labels(status).inc()

    def _counter(self, name: str, help: str, *labels: str) -> Counter:
        """A counter of something about streams, by model, by key and by `labels`."""
        counter = Counter(f"thinkroute_{name}", help, ["model", "key", *labels], registry=self.registry)
        self._counters.append((counter, labels))
        return counter

    def _histogram(self, name: str, help: str) -> Histogram:
        return Histogram(f"thinkroute_{name}", help, ["model"], buckets=_SECONDS, registry=self.registry)


class _OneKey(Collector):
    def __init__(self, registry: CollectorRegistry, key: str) -> None:
        self._registry, self._key = registry, key

    def collect(self) -> Iterator[Metric]:
        for metric in self._registry.collect():
            metric.samples = [one for one in metric.samples if one.labels.get("key", self._key) == self._key]
            # The key is empty on a server that has none, where everything is open.
            if not (self._key and metric.name == "thinkroute_upstream_up"):
                yield metric


def _is_up(engine: Engine, url: str) -> bool:
    return engine.upstream_states()[url]


def _who(summary: Summary) -> tuple[str, str]:
    return summary.labels["model"], summary.labels.get("key", "")

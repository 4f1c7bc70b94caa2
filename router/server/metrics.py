"""What /metrics shows. No label holds anything that a client or a model chose."""

from collections.abc import Callable
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from thinkroute.router import Summary
from thinkroute.schemas import CallStatus, FinishReason

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._ended = self._counter("streams_ended", "Streams that ended.", "reason", get_args(FinishReason))
        self._calls = self._counter("tool_calls", "Tool calls.", "status", get_args(CallStatus))
        self._tokens = self._counter(
            "tokens", "Tokens of ended streams.", "kind", ("input", "output", "reasoning")
        )
        self._errors = self._counter("http_errors", "Requests that were refused or failed.", "status", ())
        self._first_event = self._histogram("time_to_first_event_seconds", "From opening to the first event.")
        self._duration = self._histogram("stream_duration_seconds", "From opening to the end.")

    def gauge(self, name: str, help: str, read: Callable[[], float]) -> None:
        Gauge(f"thinkroute_{name}", help, registry=self.registry).set_function(read)

    def stream_ended(self, summary: Summary) -> None:
        self._ended.labels(summary.reason).inc()
        for status in summary.calls:
            self._calls.labels(status).inc()
        self._tokens.labels("input").inc(summary.input_tokens or 0)
        self._tokens.labels("output").inc(summary.output_tokens)
        self._tokens.labels("reasoning").inc(summary.reasoning_tokens)
        self._duration.observe(summary.duration)
        if summary.first_event is not None:
            self._first_event.observe(summary.first_event)

    def request_failed(self, status: int) -> None:
        self._errors.labels(status).inc()

    def _counter(self, name: str, help: str, label: str, values: tuple[str, ...]) -> Counter:
        counter = Counter(f"thinkroute_{name}", help, [label], registry=self.registry)
        # A series that starts at its first increment would hide that increment from rate().
        for value in values:
            counter.labels(value)
        return counter

    def _histogram(self, name: str, help: str) -> Histogram:
        return Histogram(f"thinkroute_{name}", help, buckets=_SECONDS, registry=self.registry)

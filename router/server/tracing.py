"""A span for each stream, in OpenTelemetry's GenAI conventions. A span holds no prompt and no output.

Without OpenTelemetry there is no span, and the client's `traceparent` goes to the upstream as it came.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

from thinkroute.router import Summary
from thinkroute.router.server.logs import log
from thinkroute.schemas import Request

try:
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError:
    _tracer = None
else:
    # This follows whichever provider the process sets, also later.
    _tracer = trace.get_tracer("thinkroute")
    _propagator = TraceContextTextMapPropagator()

_PROTOCOL = "http/protobuf"
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_TRACESTATE = re.compile(r"[ -~]{1,512}")
_SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "seed", "presence_penalty", "frequency_penalty")


def export_spans() -> None:
    """Send this process's spans over OTLP/HTTP, if the standard variables ask for that.

    A variable that can't be obeyed is named in a warning. A cluster may set them in every pod, so they are
    no reason to stop.
    """
    # Under `opentelemetry-instrument` there is a provider already, and it has read the variables.
    has_provider = _tracer is not None and not isinstance(
        trace.get_tracer_provider(), trace.ProxyTracerProvider
    )
    if has_provider or _is_sdk_disabled() or not _is_otlp_wanted() or not _is_protocol_supported():
        return
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        log.warning(
            "spans aren't exported", reason="To export spans, install thinkroute with its `otel` extra."
        )
        return
    resource = Resource.create()
    if str(resource.attributes.get("service.name")).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "thinkroute"}))
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)


def _is_sdk_disabled() -> bool:
    value = _setting("OTEL_SDK_DISABLED")
    if value not in ("", "true", "false"):
        log.warning("setting ignored", reason=f"OTEL_SDK_DISABLED must be true or false, and is {value!r}.")
    return value == "true"


def _is_otlp_wanted() -> bool:
    exporters = {name.strip() for name in _setting("OTEL_TRACES_EXPORTER").split(",")} - {""}
    if not exporters:
        # The standard's default is a collector on localhost, which most servers don't have.
        return any(_setting(f"OTEL_EXPORTER_OTLP_{name}") for name in ("ENDPOINT", "TRACES_ENDPOINT"))
    if "none" in exporters:
        return False
    for name in sorted(exporters - {"otlp"}):
        reason = f"OTEL_TRACES_EXPORTER names {name!r}, and this server has only otlp and none."
        log.warning("setting ignored" if "otlp" in exporters else "spans aren't exported", reason=reason)
    return "otlp" in exporters


def _is_protocol_supported() -> bool:
    for variable in ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"):
        if protocol := _setting(variable):
            if protocol != _PROTOCOL:
                reason = (
                    f"{variable} is {protocol!r}, and this server speaks only {_PROTOCOL}. Set "
                    f"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL={_PROTOCOL}, and give the collector's HTTP port."
                )
                log.warning("spans aren't exported", reason=reason)
            return protocol == _PROTOCOL
    return True


def _setting(variable: str) -> str:
    """In the standard, case doesn't matter, and an empty variable counts as unset."""
    return os.environ.get(variable, "").strip().lower()


class StreamSpan:
    """Starts when it is made. `labels` are the stream's, and `incoming` the headers of its request."""

    def __init__(self, request: Request, labels: Mapping[str, str], incoming: Mapping[str, str]) -> None:
        self.headers = _trace_headers(incoming)
        """What tells the upstream whose child its own span is."""
        self._span: trace.Span | None = None
        if _tracer is None:
            return
        # A host that traces its requests has a span of its own, which is the nearer parent.
        hosted = trace.get_current_span().get_span_context().is_valid
        parent = None if hosted else _propagator.extract(self.headers)
        span = _tracer.start_span(f"chat {labels['model']}", parent, trace.SpanKind.CLIENT)
        _propagator.inject(self.headers, trace.set_span_in_context(span))
        if span.is_recording():
            span.set_attributes(_request_attributes(request, labels))
            self._span = span

    def ended(self, summary: Summary) -> None:
        called = summary.reason == "stop" and "ok" in summary.calls
        reason = (
            "content_filter" if summary.cause == "filtered" else "tool_call" if called else summary.reason
        )
        attributes = {
            "gen_ai.response.id": summary.id,
            "gen_ai.response.finish_reasons": [reason],
            "gen_ai.response.time_to_first_chunk": summary.first_event,
            "gen_ai.usage.input_tokens": summary.input_tokens,
            "gen_ai.usage.cache_read.input_tokens": summary.cached_tokens,
            "gen_ai.usage.output_tokens": summary.output_tokens,
            "gen_ai.usage.reasoning.output_tokens": summary.reasoning_tokens,
        }
        self._end(attributes, (summary.cause or "_OTHER") if reason == "error" else None)

    def refused(self, error: BaseException) -> None:
        """The stream couldn't be opened. The error's message is left out, since it may quote a prompt."""
        self._end({}, type(error).__name__)

    def _end(self, attributes: dict[str, Any], error_type: str | None) -> None:
        span, self._span = self._span, None
        if span is not None:
            span.set_attributes(_known(attributes | {"error.type": error_type}))
            if error_type:
                span.set_status(trace.StatusCode.ERROR)
            span.end()


def _trace_headers(incoming: Mapping[str, str]) -> dict[str, str]:
    if not _TRACEPARENT.fullmatch(parent := incoming.get("traceparent", "")):
        return {}
    state = incoming.get("tracestate", "")
    return {"traceparent": parent} | ({"tracestate": state} if _TRACESTATE.fullmatch(state) else {})


def _request_attributes(request: Request, labels: Mapping[str, str]) -> dict[str, Any]:
    return _known(
        {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "thinkroute",
            "gen_ai.request.model": labels["model"],
            "gen_ai.request.stream": request.stream,
            "gen_ai.output.type": None if request.output_schema is None else "json",
            "thinkroute.key": labels.get("key"),
            "thinkroute.request_id": labels["request_id"],
        }
        | {f"gen_ai.request.{name}": getattr(request.sampling, name) for name in _SAMPLING}
    )


def _known(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}

"""Spans, as OpenTelemetry's own SDK collects them, and the trace context that the upstream gets."""

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import SpanKind, StatusCode

from tests.router.server.wire import CALL, CHAT, MESSAGES, SCHEMA, STALLS, post, streaming
from tests.support.server import eventually
from tests.support.upstream import Reply
from thinkroute.router.server import tracing

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
CONTEXT = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "vendor=1"}


@pytest.fixture
def spans(monkeypatch):
    """The global provider can be set only once in a process, so this one is put in by hand."""
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(tracing, "_tracer", provider.get_tracer("thinkroute"))
    return lambda: eventually(exporter.get_finished_spans)


def test_a_stream_has_one_span_in_the_clients_trace_and_no_text(start_app, upstream, spans):
    upstream.script(CALL)
    tools, headers = [{"name": "weather", "input_schema": SCHEMA}], CONTEXT | {"x-api-key": "sesame"}
    server = start_app(api_keys={"alice": "sesame"})
    reply = post(server, MESSAGES, "Quokka?", headers, tools=tools, temperature=0.5).json()

    (span,) = spans()
    assert (span.name, span.kind, span.status.status_code) == ("chat smol", SpanKind.CLIENT, StatusCode.UNSET)
    assert (f"{span.context.trace_id:032x}", f"{span.parent.span_id:016x}") == (TRACE, PARENT)
    assert upstream.headers[0]["traceparent"] == f"00-{TRACE}-{span.context.span_id:016x}-01"
    assert upstream.headers[0]["tracestate"] == "vendor=1"
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "smol",
        "gen_ai.request.temperature": 0.5,
        "gen_ai.response.id": reply["id"],
        "gen_ai.response.finish_reasons": ("tool_call",),
        "gen_ai.usage.input_tokens": reply["usage"]["input_tokens"],
        "gen_ai.usage.output_tokens": reply["usage"]["output_tokens"],
        "thinkroute.key": "alice",
    }
    assert expected.items() <= dict(span.attributes).items()
    conventions = {name for name in vars(gen_ai_attributes).values() if isinstance(name, str)}
    assert {name for name in span.attributes if name.startswith("gen_ai.")} <= conventions
    assert not any(word in span.to_json() for word in ("Quokka", "Look it up", "Oslo", "weather", "sesame"))


def test_a_refusal_is_an_error_without_its_message(start_app, upstream, spans):
    upstream.script(Reply(status=400, error="Quokka is no word"))
    assert post(start_app(), CHAT).status_code == 400
    (span,) = spans()
    assert (span.status.status_code, "error.type" in span.attributes) == (StatusCode.ERROR, True)
    assert "Quokka" not in span.to_json()


def test_a_disconnect_ends_the_span(start_app, upstream, spans):
    upstream.script(STALLS)
    with streaming(start_app(), CHAT):
        pass
    assert [span.attributes["gen_ai.response.finish_reasons"] for span in spans()] == [("cancelled",)]


@pytest.mark.parametrize("installed", [True, False])
def test_with_no_provider_a_valid_context_is_passed_on_as_it_came(
    start_app, upstream, monkeypatch, installed
):
    if not installed:
        monkeypatch.setattr(tracing, "_tracer", None)
    server = start_app()
    post(server, CHAT, headers=CONTEXT)
    post(server, CHAT, headers={"traceparent": "nonsense"})
    assert CONTEXT.items() <= upstream.headers[0].items()
    assert "traceparent" not in upstream.headers[1]

"""The standard variables that switch the export of spans, tried against a collector on loopback."""

import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from thinkroute.router.server import tracing

DISABLED, EXPORTER = "OTEL_SDK_DISABLED", "OTEL_TRACES_EXPORTER"
PROTOCOL, TRACES_PROTOCOL = "OTEL_EXPORTER_OTLP_PROTOCOL", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.bodies.append(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def collector():
    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def start(collector, monkeypatch):
    """A function that starts the export under some variables, and returns the providers and the warnings."""

    def start(variables):
        providers, warnings, collector.bodies = [], [], []
        for name in [name for name in os.environ if name.startswith("OTEL_")]:
            monkeypatch.delenv(name)
        for name, value in ({ENDPOINT: f"http://127.0.0.1:{collector.server_port}"} | variables).items():
            monkeypatch.setenv(name, value)
        # The global provider can be set only once in a process.
        monkeypatch.setattr(trace, "set_tracer_provider", providers.append)
        monkeypatch.setattr(
            tracing, "log", SimpleNamespace(warning=lambda _, reason: warnings.append(reason))
        )
        tracing.export_spans()
        return providers, warnings

    return start


@pytest.mark.parametrize(
    ("variables", "exported", "named"),
    [
        ({}, True, None),
        (dict.fromkeys([DISABLED, EXPORTER, PROTOCOL, TRACES_PROTOCOL], ""), True, None),
        ({DISABLED: "TRUE", PROTOCOL: "grpc"}, False, None),
        ({DISABLED: "False"}, True, None),
        ({DISABLED: "1"}, True, DISABLED),
        ({EXPORTER: "None", PROTOCOL: "grpc"}, False, None),
        ({EXPORTER: "otlp,none"}, False, None),
        ({EXPORTER: "OTLP"}, True, None),
        ({EXPORTER: "console, otlp"}, True, EXPORTER),
        ({EXPORTER: "zipkin"}, False, EXPORTER),
        ({PROTOCOL: "HTTP/Protobuf"}, True, None),
        ({PROTOCOL: "grpc"}, False, PROTOCOL),
        ({PROTOCOL: "grpc", TRACES_PROTOCOL: ""}, False, PROTOCOL),
        ({PROTOCOL: "grpc", TRACES_PROTOCOL: "http/protobuf"}, True, None),
        ({PROTOCOL: "http/protobuf", TRACES_PROTOCOL: "http/json"}, False, TRACES_PROTOCOL),
    ],
    ids=str,
)
def test_a_variable_is_obeyed_or_named(start, collector, variables, exported, named):
    providers, warnings = start(variables)
    for provider in providers:
        provider.get_tracer("test").start_span("quokka").end()
        provider.shutdown()

    assert [b"quokka" in body for body in collector.bodies] == [True] * exported
    assert [warning.split()[0] for warning in warnings] == ([named] if named else [])


@pytest.mark.parametrize(("exporter", "expected"), [("", 0), ("otlp", 1)])
def test_without_an_endpoint_the_exporter_must_be_asked_for(start, exporter, expected):
    providers, warnings = start({ENDPOINT: "", EXPORTER: exporter})
    for provider in providers:
        provider.shutdown()  # It has no span, so it sends nothing.
    assert (len(providers), warnings) == (expected, [])


def test_a_provider_that_is_there_already_is_left_to_read_the_variables(start, monkeypatch):
    monkeypatch.setattr(trace, "get_tracer_provider", TracerProvider)
    assert start({PROTOCOL: "grpc"}) == ([], [])

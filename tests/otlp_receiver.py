"""A receiver of OTLP over HTTP, which reads what it gets with the protocol's own definitions."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.cluster.harness import wait_for

protocol = pytest.importorskip(
    "opentelemetry.proto.collector.trace.v1.trace_service_pb2", reason="needs the otlp extra"
)
CALLER = "00f067aa0ba902b7"  # its span
ERROR = 2  # a status code


def traceparent(number, flags="01"):
    return {"traceparent": f"00-{number:032x}-{CALLER}-{flags}"}


def attributes(holder):
    def plain(value):
        inner = getattr(value, value.WhichOneof("value"))
        return list(map(plain, inner.values)) if value.HasField("array_value") else inner

    return {each.key: plain(each.value) for each in holder.attributes}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        receiver, body = self.server, self.rfile.read(int(self.headers["content-length"]))
        receiver.calls += 1
        receiver.is_answering.wait()
        is_right = (self.path, self.headers["content-type"]) == ("/v1/traces", "application/x-protobuf")
        if is_right:
            receiver.received += body
            for resource in protocol.ExportTraceServiceRequest.FromString(body).resource_spans:
                receiver.resource = attributes(resource.resource)
                receiver.spans += [span for scope in resource.scope_spans for span in scope.spans]
        self.send_response(200 if is_right else 404)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


class Receiver(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.spans, self.received, self.resource, self.calls = [], b"", {}, 0
        self.is_answering = threading.Event()
        self.is_answering.set()

    def trace(self, number):
        """Waits for the request's span under `traceparent(number)`. Gives it and its stages, which are sent first."""

        def below(parent):
            own = [span for span in self.spans if int.from_bytes(span.trace_id, "big") == number]
            return [span for span in own if span.parent_span_id == parent]

        [request] = wait_for(lambda: below(bytes.fromhex(CALLER)), "a trace")
        return request, below(request.span_id)


@contextmanager
def receiving():
    with Receiver() as receiver:
        threading.Thread(target=receiver.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield receiver
        finally:
            receiver.is_answering.set()
            receiver.shutdown()

"""Sends spans to an OTLP collector, from a thread and through a bounded queue, so that no request waits for it."""

import logging
import threading
import time
from urllib.parse import urlsplit

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from starlette.types import ASGIApp

from ipc.version import VERSION
from launcher.frontend.errors import printable
from launcher.frontend.tracing.spans import with_spans

log = logging.getLogger(__name__)

_FLUSH_S = 0.3
_LINE_INTERVAL_S = 600
_FAILING_S = 30  # A collector that stays down draws a complaint more often than this, while there are spans for it.


class _Complaints(logging.Handler):
    """The SDK logs each failed attempt, and each span that finds its queue full."""

    def __init__(self, url: str) -> None:
        super().__init__(logging.WARNING)
        self._url = url
        self.heard_at = self._logged_at = float("-inf")

    def emit(self, record: logging.LogRecord) -> None:
        self.heard_at = time.monotonic()
        if self.heard_at - self._logged_at > _LINE_INTERVAL_S:
            self._logged_at = self.heard_at
            text = "Traces for %s may be lost: see that a collector takes OTLP over HTTP there. OpenTelemetry says: %s"
            log.warning(text, self._url, printable(record.getMessage(), 400))


class Collector:
    def __init__(self, endpoint: str) -> None:
        url = endpoint if urlsplit(endpoint).path.strip("/") else f"{endpoint.rstrip('/')}/v1/traces"
        self._complaints = _Complaints(url)
        # Its other loggers quote headers: a client's, or those that hold the collector's key.
        logging.getLogger("opentelemetry").propagate = False
        logging.getLogger("opentelemetry").addHandler(logging.NullHandler())
        for name in ("opentelemetry.exporter", "opentelemetry.sdk"):
            logging.getLogger(name).handlers = [self._complaints]
        resource = Resource.create({SERVICE_VERSION: VERSION})
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):  # The environment gives it no name.
            resource = resource.merge(Resource({SERVICE_NAME: "paddock"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))

    def watch(self, app: ASGIApp) -> ASGIApp:
        return with_spans(app, self._provider.get_tracer("paddock", VERSION))

    def close(self) -> None:
        """The last spans get a moment, unless the collector is known to be down. The SDK's flush has no deadline."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        if time.monotonic() - self._complaints.heard_at > _FAILING_S:
            flushing.join(_FLUSH_S)

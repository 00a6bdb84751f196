"""The routes that operators read: the dashboard's files, the history, the logs and the metrics."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, Field, ValidationError
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp

from launcher.frontend.errors import ApiError, invalid, printable
from launcher.frontend.http.access import Access
from launcher.frontend.http.request_id import clean_id, with_request_ids
from launcher.frontend.http.responses import json_response
from launcher.frontend.http.routes import Routes, endpoint
from launcher.log.logbook import LAUNCHER, MAX_LINES_PER_READ
from launcher.monitor.monitor import Monitor
from launcher.monitor.records import Json

Query = TypeVar("Query", bound=BaseModel)
_DASHBOARD = Path(__file__).parents[2] / "monitor" / "dashboard"
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


class HistoryQuery(BaseModel):
    after: float = Field(0, description="Only the points later than this Unix time.")


class LogsQuery(BaseModel):
    name: str | None = Field(None, description="A process, a replica, or launcher. Default: all, merged.")
    request: str | None = Field(None, description="Only the request with this X-Request-Id, or this reply's id.")
    requests: bool = Field(True, description="False leaves out the lines of requests, which soon bury all others.")
    after: int = Field(0, ge=0, description="The cursor of the last reply, to get only what has come since.")
    limit: int = Field(200, ge=0, le=MAX_LINES_PER_READ, description="The most lines to give: the newest ones.")


class Views:
    def __init__(self, monitor: Monitor, take_snapshot: Callable[[], Json]) -> None:
        self._monitor, self._take_snapshot = monitor, take_snapshot

    def add_to(self, routes: Routes, access: Access) -> None:
        routes.add("GET", "/", None, self._file)
        routes.add("GET", "/static/{name}", None, self._file)
        routes.add("GET", "/metrics", access.check_use, self._metrics)
        routes.add("GET", "/v1/cluster/history", access.check_use, self._history)
        routes.add("GET", "/v1/cluster/logs", access.check_control, self._logs)

    def metrics_app(self) -> ASGIApp:
        """What `--metrics-port` serves, with no key."""
        route = Route("/metrics", endpoint("/metrics", None, self._metrics))
        return with_request_ids(Router([route], redirect_slashes=False))

    async def _file(self, request: Request) -> Response:
        name = request.path_params.get("name", "index.html")
        for path in _DASHBOARD.glob("*"):  # No path is ever made from what a client sent.
            if path.name == name and path.suffix in _MEDIA_TYPES:
                return Response(path.read_bytes(), headers=_PAGE_HEADERS, media_type=_MEDIA_TYPES[path.suffix])
        raise ApiError(404, f"The dashboard has no file '{printable(name)}'.")

    async def _metrics(self, request: Request) -> Response:
        from launcher.monitor import metrics  # A cluster starts sooner without prometheus_client.

        return Response(metrics.render(self._monitor, self._take_snapshot()), media_type=metrics.CONTENT_TYPE)

    async def _history(self, request: Request) -> Response:
        after = _query(HistoryQuery, request).after
        return json_response({"points": [point for point in self._monitor.history if point["time"] > after]})

    async def _logs(self, request: Request) -> Response:
        query = _query(LogsQuery, request)
        if query.request and not query.requests:
            raise invalid("requests", "it leaves out the very lines that 'request' asks for, so give only one of them")
        if query.name and not self._monitor.logbook.knows(query.name):
            self._check_name(query.name)
        request_id = query.request and clean_id(query.request.encode())
        lines, cursor = self._monitor.logbook.read(query.name, request_id, query.after, query.limit, query.requests)
        return json_response({"lines": lines, "cursor": cursor})

    def _check_name(self, name: str) -> None:
        snapshot = self._take_snapshot()
        known = [LAUNCHER, *(each["name"] for each in snapshot["cache_managers"] + snapshot["workers"])]
        if name not in known + [replica["name"] for replica in snapshot["replicas"]]:
            message = f"There is no process '{printable(name)}': the cluster has {', '.join(known)}."
            raise ApiError(400, message, param="name", code="invalid_value")


def _query(kind: type[Query], request: Request) -> Query:
    try:
        return kind.model_validate({name: value for name, value in request.query_params.items() if value})
    except ValidationError as failure:
        first = failure.errors()[0]
        raise invalid(str(first["loc"][0]), first["msg"].replace("Input", "it", 1)) from None

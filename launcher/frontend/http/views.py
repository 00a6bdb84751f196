"""The routes that operators read: the dashboard's files, the history, the logs and the metrics."""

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
from launcher.frontend.service import Service
from launcher.log.logbook import MAX_LINES_PER_READ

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
    after: int = Field(0, ge=0, lt=2**63, description="The cursor of the last reply, to get only what has come since.")
    limit: int = Field(200, ge=0, le=MAX_LINES_PER_READ, description="The most lines to give: the newest ones.")


class Views:
    def __init__(self, service: Service) -> None:
        self._service = service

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

        figures = await self._service.query("metrics")
        return Response(metrics.render(figures["snapshot"], figures["totals"]), media_type=metrics.CONTENT_TYPE)

    async def _history(self, request: Request) -> Response:
        return json_response(await self._service.query("history", after=_query(HistoryQuery, request).after))

    async def _logs(self, request: Request) -> Response:
        query = _query(LogsQuery, request)
        if query.request and not query.requests:
            raise invalid("requests", "it leaves out the very lines that 'request' asks for, so give only one of them")
        request_id = clean_id(query.request.encode()) if query.request else None
        found = await self._service.query("logs", **query.model_dump() | {"request": request_id})
        if "known" in found:
            names = ", ".join(found["known"])
            message = f"There is no process '{printable(query.name or '')}': the cluster has {names}."
            raise ApiError(400, message, param="name", code="invalid_value")
        return json_response(found)


def _query(kind: type[Query], request: Request) -> Query:
    try:
        return kind.model_validate({name: value for name, value in request.query_params.items() if value})
    except ValidationError as failure:
        first = failure.errors()[0]
        raise invalid(str(first["loc"][0]), first["msg"].replace("Input", "it", 1)) from None

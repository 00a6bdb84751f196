"""The routes that show a cluster, and change it."""

import json
from functools import partial
from typing import Any

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from launcher.frontend.dialects.parsing import parse
from launcher.frontend.fields import JsonObject
from launcher.frontend.http.access import Access
from launcher.frontend.http.responses import json_response
from launcher.frontend.http.routes import Routes
from launcher.frontend.journals import new_id
from launcher.frontend.service import Service
from launcher.protocol.control import Drain, Restart, Scale, Undrain
from launcher.settings.config import MAX_WORKERS

_KEPT_WEIGHTS = "The weights have changed on disk, but a restart keeps the old ones: `paddock update` loads the new."


class RestartBody(JsonObject):
    name: str | None = Field(None, max_length=256)


class DrainBody(JsonObject):
    name: str = Field(min_length=1, max_length=256, description="A device, a host, or a replica.")


class UpdateBody(JsonObject):
    settings: dict[str, Any] = Field({}, description="The flags of `paddock update`, with underscores, and `model`.")


class ScaleBody(JsonObject):
    data_parallel_size: int | None = Field(None, ge=0, le=MAX_WORKERS)
    prefill: int | None = Field(None, ge=0, le=MAX_WORKERS)
    decode: int | None = Field(None, ge=0, le=MAX_WORKERS)


class ControlRoutes:
    def __init__(self, service: Service, routes: Routes) -> None:
        self._service, self._routes = service, routes

    def add_to(self, access: Access) -> None:
        add = self._routes.add
        add("GET", "/v1/cluster", access.check_use, self._cluster)
        add("POST", "/v1/cluster/stop", access.check_control, self._stop)
        add("POST", "/v1/cluster/restart", access.check_control, self._restart)
        add("POST", "/v1/cluster/scale", access.check_control, self._scale)
        add("POST", "/v1/cluster/drain", access.check_control, partial(self._drain, Drain))
        add("POST", "/v1/cluster/undrain", access.check_control, partial(self._drain, Undrain))
        add("POST", "/v1/cluster/update", access.check_update, self._update)

    async def _cluster(self, request: Request) -> Response:
        return json_response(await self._service.query("snapshot"))

    async def _stop(self, request: Request) -> Response:
        await self._service.stop()
        return json_response({})

    async def _restart(self, request: Request) -> Response:
        body = await self._routes.requests.read(request, lambda data: parse(RestartBody, data or b"{}"))
        await self._service.change(Restart(new_id(), body.name))
        warning = {"warning": _KEPT_WEIGHTS} if (await self._service.query("weights"))["have_changed"] else {}
        return json_response(await self._service.query("snapshot") | warning)

    async def _scale(self, request: Request) -> Response:
        body = await self._routes.requests.read(request, partial(parse, ScaleBody))
        given = {"mixed": body.data_parallel_size, "prefill": body.prefill, "decode": body.decode}
        await self._service.change(Scale(new_id(), {role: n for role, n in given.items() if n is not None}))
        return await self._cluster(request)

    async def _drain(self, kind: type[Drain | Undrain], request: Request) -> Response:
        body = await self._routes.requests.read(request, partial(parse, DrainBody))
        await self._service.change(kind(new_id(), body.name))
        return await self._cluster(request)

    async def _update(self, request: Request) -> Response:
        body = await self._routes.requests.read(request, lambda data: parse(UpdateBody, data or b"{}"))
        # Integers travel as text, like flags. So none is too large for a message, and the setting's own check refuses
        # it.
        settings = json.loads(json.dumps(body.settings), parse_int=str)
        return json_response(await self._service.update(settings))

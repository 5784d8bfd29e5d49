"""The page's routes. They read and probe: none installs anything, or runs what it is sent."""

import asyncio
from typing import Any

import comfy.model_management
import comfyui_version
from aiohttp import web

from ...core.device import Device, describe, local_devices
from ...installer.doctor import listed
from . import runs
from .checkup import Checkup
from .status import status
from .ticket import ticket

#: Tells every page that the status route has something new.
EVENT = "attention_pilot.status"


def add_routes(server: Any) -> None:
    checkup = Checkup(
        busy=lambda: server.prompt_queue.get_tasks_remaining() > 0,
        on_change=lambda: server.send_sync(EVENT, {}),
    )

    async def current_status() -> dict[str, Any]:
        return await asyncio.to_thread(lambda: status(checkup, _devices()))  # it reads files

    @server.routes.get("/attention_pilot/status")
    async def get_status(_: web.Request) -> web.Response:
        return web.json_response(await current_status())

    @server.routes.post("/attention_pilot/check")
    async def post_check(request: web.Request) -> web.Response:
        devices = await asyncio.to_thread(_devices)
        tasks = [(backend, device) for device in devices for backend in listed(device)]
        titles = list(dict.fromkeys(backend.title for backend, _ in tasks))
        wanted = await _wanted(request, titles)
        checkup.start([task for task in tasks if task[0].title in wanted])
        server.send_sync(EVENT, {})
        return web.json_response({"checking": checkup.progress()}, status=202)

    @server.routes.get("/attention_pilot/runs")
    async def get_runs(_: web.Request) -> web.Response:
        return await asyncio.to_thread(web.json_response, runs.recent())

    @server.routes.get("/attention_pilot/ticket")
    async def get_ticket(_: web.Request) -> web.Response:
        last = next(reversed(runs.recent()), None)
        text = ticket(await current_status(), comfyui_version.__version__, last)
        return web.json_response({"text": text})


def _devices() -> list[Device]:
    """ComfyUI's device, then the other GPUs. Under `--cpu` no GPU is touched."""
    main = describe(comfy.model_management.get_torch_device())
    return list(dict.fromkeys([main, *local_devices()])) if main.is_gpu else [main]


async def _wanted(request: web.Request, titles: list[str]) -> list[str]:
    """The backends that a request names, or all of them."""
    try:
        body = await request.json()
    except ValueError:
        body = None
    wanted = body.get("backends", titles) if isinstance(body, dict) else None
    # Another site's page cannot send this content type without the browser asking first.
    if request.content_type != "application/json" or not isinstance(wanted, list):
        raise web.HTTPBadRequest(text='Send JSON: {} for all, or {"backends": ["Sage"]}.')
    for name in wanted:
        if name not in titles:
            choices = ", ".join(titles)
            raise web.HTTPBadRequest(text=f"Unknown backend {name!r}. Choose from: {choices}.")
    return wanted

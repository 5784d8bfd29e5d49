"""The page's routes. They read and probe: none installs anything, or runs what it is sent."""

import asyncio
from typing import Any

import comfy.model_management
import comfyui_version
import torch
from aiohttp import web

from ...core.device import Device, describe, local_devices
from ...installer.doctor import listed
from ..validation import settings_refusal
from . import runs
from .checkup import Checkup
from .jobs import find_job
from .passed import passed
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

    @server.routes.post("/attention_pilot/recall")
    async def post_recall(request: web.Request) -> web.Response:
        job, cached = await _job_and_nodes(request, "cached")
        await asyncio.to_thread(runs.recall, server, job, cached)
        return web.json_response({})

    @server.routes.post("/attention_pilot/passed")
    async def post_passed(request: web.Request) -> web.Response:
        job, worked = await _job_and_nodes(request, "worked")
        return web.json_response(passed(await asyncio.to_thread(find_job, server, job), worked))

    @server.routes.post("/attention_pilot/validate")
    async def post_validate(request: web.Request) -> web.Response:
        body = await _object(request, 'Send JSON, such as {"dense_layers": "0-2"}.')
        inputs = map(body.get, ("dense_layers", "sparse_start", "sparse_end"))
        return web.json_response({"refusal": await asyncio.to_thread(settings_refusal, *inputs)})

    async def ticket_for(run: runs.Run | None, table: str = "") -> web.Response:
        known, version = await current_status(), comfyui_version.__version__
        text = await asyncio.to_thread(lambda: ticket(known, version, _memory(), run, table))
        return web.json_response({"text": text})

    @server.routes.get("/attention_pilot/ticket")
    async def get_ticket(_: web.Request) -> web.Response:
        return await ticket_for(next(reversed(runs.recent()), None))

    @server.routes.post("/attention_pilot/ticket")
    async def post_ticket(request: web.Request) -> web.Response:
        """The page sends the run that it shows, which a restarted server no longer has."""
        usage = 'Send a run as JSON: {"settings": {}, "report": {}}, or {"table": "text"}.'
        run = await _object(request, usage)
        if isinstance(run.get("table"), str):
            return await ticket_for(None, run["table"])
        if not all(isinstance(run.get(name), dict) for name in ("settings", "report")):
            raise web.HTTPBadRequest(text=usage)
        return await ticket_for(run)


def _devices() -> list[Device]:
    """ComfyUI's device, then the other GPUs. Under `--cpu` no GPU is touched."""
    main = describe(comfy.model_management.get_torch_device())
    return list(dict.fromkeys([main, *local_devices()])) if main.is_gpu else [main]


def _memory() -> str:
    def size(where: str) -> str:
        return f"{comfy.model_management.get_total_memory(torch.device(where)) / 2**30:.1f} GiB"

    gpus = [f"{size(each.where)} VRAM on {each.where}" for each in _devices() if each.is_gpu]
    return ", ".join([*gpus, f"{size('cpu')} RAM"])


async def _job_and_nodes(request: web.Request, key: str) -> tuple[str, list[Any]]:
    """A job's id, and the ids of its nodes that are listed under `key`."""
    usage = f'Send JSON: {{"job": "its id", "{key}": ["3"]}}.'
    body = await _object(request, usage)
    if not (isinstance(body.get("job"), str) and isinstance(body.get(key), list)):
        raise web.HTTPBadRequest(text=usage)
    return body["job"], body[key]


async def _object(request: web.Request, usage: str) -> dict[str, Any]:
    try:
        body = await request.json()
    except (ValueError, LookupError, RecursionError):  # or an unknown charset, or too deep
        body = None
    # Another site's page cannot send this content type without the browser asking first.
    if request.content_type != "application/json" or not isinstance(body, dict):
        raise web.HTTPBadRequest(text=usage)
    return body


async def _wanted(request: web.Request, titles: list[str]) -> list[str]:
    """The backends that a request names, or all of them."""
    usage = 'Send JSON: {} for all, or {"backends": ["Sage"]}.'
    wanted = (await _object(request, usage)).get("backends", titles)
    if not (isinstance(wanted, list) and all(isinstance(name, str) for name in wanted)):
        raise web.HTTPBadRequest(text=usage)
    for name in wanted:
        if name not in titles:
            choices = ", ".join(titles)
            raise web.HTTPBadRequest(text=f"Unknown backend {name[:40]!r}. Choose from: {choices}.")
    return wanted

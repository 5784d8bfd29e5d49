"""Send each sampling run's report to the page, and keep the latest for a page that loads later."""

import json
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from ...session.settings import Settings

EVENT = "attention_pilot.run"
#: A report with its cells can take a few hundred kilobytes.
KEPT = 32
_runs: deque[dict[str, Any]] = deque(maxlen=KEPT)
_lock = threading.Lock()


def recent() -> list[dict[str, Any]]:
    """Oldest first."""
    with _lock:
        return list(_runs)


def running_server() -> Any:
    """ComfyUI's `PromptServer`, or None where nodes run without one."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def shown_id(hidden: Any) -> str | None:
    """The executing node's id in the page: "7:3" in a subgraph, and its maker's in an expansion."""
    if hidden is None or hidden.unique_id is None:
        return None
    graph = hidden.dynprompt
    return str(graph.get_display_node_id(hidden.unique_id) if graph else hidden.unique_id)


def reporter(hidden: Any, settings: Settings) -> Callable[[dict[str, Any]], None]:
    """`on_report` for a node. It outlives the job in ComfyUI's cache, so it holds only the id."""
    node, server = shown_id(hidden), running_server()

    def publish(report: dict[str, Any]) -> None:
        if node is None or server is None:
            return
        job, workflow = _current_job(server)
        run = {"node": node, "job": job, "workflow": workflow, "ended": time.time()}
        run = _strict_json({**run, "settings": asdict(settings), "report": report})
        with _lock:
            _runs.append(run)
        server.send_sync(EVENT, run, server.client_id)

    return publish


def _current_job(server: Any) -> tuple[str | None, str | None]:
    """The ids of the job and of its workflow. A job sent through the API may have no workflow."""
    running, _ = server.prompt_queue.get_current_queue_volatile()
    if not running:
        return None, None
    _, job, _, extra, *_ = running[0]
    try:
        return job, str(extra["extra_pnginfo"]["workflow"]["id"])
    except (KeyError, TypeError):
        return job, None


def _strict_json(data: dict[str, Any]) -> dict[str, Any]:
    """Python writes NaN and Infinity, for which a browser rejects the whole message."""
    strict: dict[str, Any] = json.loads(json.dumps(data), parse_constant=lambda _: None)
    return strict

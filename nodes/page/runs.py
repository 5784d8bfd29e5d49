"""Send each sampling run's report to the page, and keep the latest for a page that loads later."""

import contextlib
import json
import threading
import time
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import asdict
from typing import Any

from ...session.settings import Settings
from ...session.verdict import OnReport
from .jobs import find_job, running_server

Run = dict[str, Any]

EVENT = "attention_pilot.run"
#: A report with its cells can take a few hundred kilobytes.
KEPT = 64
_runs: list[Run] = []
_lock = threading.Lock()
_is_muted = threading.Event()


def recent() -> list[Run]:
    """Oldest first."""
    with _lock:
        return list(_runs)


@contextlib.contextmanager
def unreported() -> Iterator[None]:
    """For a run that is only a warm-up."""
    _is_muted.set()
    try:
        yield
    finally:
        _is_muted.clear()


def shown_id(hidden: Any) -> str | None:
    """The executing node's id in the page: "7:3" in a subgraph, and its maker's in an expansion."""
    if hidden is None or hidden.unique_id is None:
        return None
    graph = hidden.dynprompt
    return str(graph.get_display_node_id(hidden.unique_id) if graph else hidden.unique_id)


def reporter(hidden: Any, settings: Settings) -> OnReport:
    """`on_report` for a node. It outlives the job in ComfyUI's cache, so it holds only the id."""
    node, server = shown_id(hidden), running_server()

    def publish(report: dict[str, Any]) -> None:
        if node is None or server is None or _is_muted.is_set():
            return
        job = find_job(server)
        sampler = server.last_node_id if server.client_id else None  # it is kept for a client only
        run = {"sampler": sampler, "fingerprint": job.fingerprint(sampler), "cached_from": None}
        run |= job.place_of(node) | _strict_json({"settings": asdict(settings), "report": report})
        _keep(server, run)

    return publish


def recall(server: Any, job_id: str, cached: Container[str]) -> None:
    """Give a job the runs whose results it takes from ComfyUI's cache. `cached` holds node ids."""
    job = find_job(server, job_id)
    matching = [
        run
        for run in recent()
        if run["fingerprint"]
        and run["sampler"] in cached
        and run["fingerprint"] == job.fingerprint(run["sampler"])
    ]
    latest = {run["sampler"]: run["job"] for run in matching}
    for run in matching:
        if run["job"] == latest[run["sampler"]] != job.id:
            again = run | job.place_of(run["node"])
            again["cached_from"] = run["cached_from"] or run["ended"]
            _keep(server, again, replaces=run if _owner(run) == _owner(again) else None)


def _keep(server: Any, run: Run, replaces: Run | None = None) -> None:
    """The node with the most runs makes room, so that it cannot empty another node's box."""
    with _lock:
        # `ended` identifies a run, and Windows' clock is coarse.
        run["ended"] = max(time.time(), _runs[-1]["ended"] + 0.001 if _runs else 0)
        dropped = [each for each in _runs if each is replaces]
        _runs.append(run)
        if len(_runs) > KEPT and not dropped:
            counts = Counter(map(_owner, _runs))
            dropped = [max(_runs, key=lambda each: counts[_owner(each)])]
        gone = [each["ended"] for each in dropped]
        _runs[:] = [each for each in _runs if each["ended"] not in gone]
    server.send_sync(EVENT, run | {"dropped": gone}, server.client_id)


def _owner(run: Run) -> tuple[str | None, ...]:
    return run["workflow"], run["node"], run["key"]


def _strict_json(data: dict[str, Any]) -> dict[str, Any]:
    """Python writes NaN and Infinity, for which a browser rejects the whole message."""
    strict: dict[str, Any] = json.loads(json.dumps(data), parse_constant=lambda _: None)
    return strict

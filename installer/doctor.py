"""The state of every backend on every device, as data and as text."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from ..backend_loader.backends.bundled import Triton
from ..backend_loader.backends.pytorch import Chunked
from ..backend_loader.base import Backend
from ..backend_loader.loader import diagnose
from ..backend_loader.registry import backends_for
from ..core.choices import Choice
from ..core.device import Device, local_devices
from ..core.problem import Problem, is_fatal
from ..dispatch.priority import candidates, priority_list
from ..report.records import HOST

#: Each child process holds a copy of torch and a GPU context.
WORKERS = min(4, os.cpu_count() or 1)
READY, UNTESTED = "ready", "not tested yet"
#: Each backend's problem, or None if it has none. Those not tested yet are absent.
Findings = dict[type[Backend], Problem | None]


def examine() -> dict[str, Any]:
    """Probe everything afresh, and cache the results that ComfyUI will use."""
    return {**software(), "devices": [tabulate(each, _probe_all(each)) for each in local_devices()]}


def software() -> dict[str, Any]:
    return {
        "system": platform.platform(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        "triton": Triton.version(),
    }


def listed(device: Device) -> list[type[Backend]]:
    """The backends that a report names."""
    return [backend for backend in backends_for(device) if backend is not Chunked]


def _probe_all(device: Device) -> Findings:
    backends = listed(device)
    with ThreadPoolExecutor(WORKERS) as pool:
        problems = pool.map(lambda backend: diagnose(backend, device, afresh=True), backends)
        return dict(zip(backends, problems, strict=True))


def next_in_line(
    choice: Choice, device: Device, findings: Findings, exact: bool = False
) -> type[Backend] | None:
    """The first backend with no known problem that a long dense call is dispatched to."""
    for backend in priority_list(choice, device, False, True, exact, True):
        if not is_fatal(findings.get(backend)) and not (exact and backend.always_quantises):
            return backend
    return None


def tabulate(device: Device, findings: Findings) -> dict[str, Any]:
    """One device's part of the report."""

    def runs(choice: Choice) -> str:
        backend = next_in_line(choice, device, findings)
        return backend.title if backend else HOST

    def row(backend: type[Backend]) -> dict[str, Any]:
        problem = findings.get(backend)
        state, instead = READY if backend in findings else UNTESTED, None
        if problem and problem.only:
            state, instead = (
                f"{READY}, but not for {' or '.join(problem.only)} calls",
                "Another backend",
            )
        elif problem:
            state, instead = problem.kind.value, runs(backend.choice)
        return {
            "name": backend.title,
            "choice": backend.choice.value,
            "version": backend.version() if backend.installed() else None,
            "state": state,
            "detail": problem.detail if problem else "",
            "remedy": problem.remedy if problem else "",
            "traceback": problem.traceback if problem else "",
            "runs_instead": instead,
        }

    usual = priority_list(Choice.AUTO, device, False, True, False, True)
    field = candidates(usual, device, False, False)
    timed = [each.title for each in field if not is_fatal(findings.get(each))]
    return {
        "device": device.where,
        "name": device.name,
        "arch": device.arch,
        "auto": runs(Choice.AUTO),
        "auto_times": [*timed, HOST],
        "backends": [row(backend) for backend in listed(device)],
    }


def render(report: dict[str, Any], tracebacks: bool = False) -> str:
    lines = [
        f"Python {report['python']}, torch {report['torch']}, "
        f"Triton {report['triton'] or 'not installed'}, on {report['system']}"
    ]
    for device in report["devices"]:
        rows = device["backends"]
        table = [("Backend", "Package", "State", "Runs instead")]
        table += [
            (r["name"], r["version"] or "-", r["state"], r["runs_instead"] or "") for r in rows
        ]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines += ["", f"{device['device']}: {device['name']} ({device['arch']})"]
        lines += ["  " + "  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        lines.append(f"  Auto runs long calls on the fastest of: {', '.join(device['auto_times'])}")
        for row in rows:
            if row["state"] not in (READY, UNTESTED):
                lines += _explain(row, tracebacks)
    return "\n".join(lines)


def _explain(row: dict[str, Any], tracebacks: bool) -> list[str]:
    detail = f" ({row['detail']})" if row["detail"] else ""
    lines = ["", f"{row['name']}: {row['state']}{detail}", f"  Fix: {row['remedy']}"]
    if row["traceback"] and tracebacks:
        lines += [f"  | {line}" for line in row["traceback"].splitlines()]
    elif row["traceback"]:
        lines.append("  Add --traceback to see the whole error.")
    return lines

"""Probe a backend in a child process, and cache the result on disk."""

import json
import logging
import re
import sys
from dataclasses import asdict, replace
from pathlib import Path

import torch

from ..core import cache
from ..core.device import Device, driver_version
from ..core.problem import Kind, Problem
from .backends.bundled import Triton
from .base import Backend
from .child import run_in_child
from .install_hints import may_pass, out_of_memory
from .probe import TESTING, probe

#: Generous, since the first probe of a backend compiles its kernels.
TIME_LIMIT = 180.0
_ROOT = Path(__file__).resolve().parents[1]
_TESTED = re.compile(rf"\r?\n{TESTING}(\S+)\r?\n")
#: As CUDA says it, and as Sage does.
_NO_KERNEL = re.compile(
    r"no kernel image|Unsupported CUDA architecture: sm|SM\d+ kernel is not avail"
)


def cached_probe(backend: type[Backend], device: Device, afresh: bool = False) -> Problem | None:
    """What is wrong with an installed backend, if anything."""
    key = fingerprint(backend, device)
    if not afresh and (stored := cache.read("probe", key)) is not None:
        return Problem.from_json(json.loads(stored))
    logging.getLogger("attention_pilot").info("Attention Pilot: testing %s...", backend.title)
    problem: Problem | None = None
    failed: list[str] = []
    lasting = True
    while True:  # a capability's failure may spoil the process, so the rest get a new one
        found, capability, is_lasting = _probe_once(backend, device, failed)
        lasting &= is_lasting
        if found is None:
            break
        if capability is None or out_of_memory(found):
            problem = found
            break
        failed.append(capability)
        problem = replace(problem or found, only=tuple(failed))
    if lasting:
        cache.write("probe", key, json.dumps(problem and problem.as_json()).encode())
    else:
        cache.forget("probe", key)
    return problem


def _probe_once(
    backend: type[Backend], device: Device, skipped: list[str]
) -> tuple[Problem | None, str | None, bool]:
    """The first problem, the capability that was being tested, and whether to remember it."""
    task = {"title": backend.title, "device": asdict(device), "skipped": skipped}
    outcome = run_in_child(probe, TIME_LIMIT, **task)
    tested, output = _TESTED.findall(outcome.output), _TESTED.sub("", outcome.output)
    problem = Problem.from_json(outcome.result)
    if outcome.failure:
        kind = Kind.BROKEN if outcome.has_crashed else Kind.UNTESTED
        problem = Problem(kind, f"its test {outcome.failure}", traceback=output)
    elif problem and problem.traceback:  # a compiler prints its reason, and the exception has none
        problem = replace(problem, traceback=output + problem.traceback)
    if problem and _NO_KERNEL.search(problem.traceback):
        problem = replace(problem, kind=Kind.NO_KERNEL, detail=f"this build is not for {device}")

    # An exception can have a cause outside the key, such as a missing compiler or a full GPU, and
    # costs little to meet again. A crash is remembered.
    raised = problem is not None and problem.kind is Kind.BROKEN and not outcome.failure
    lasting = not (raised or (problem and may_pass(problem)))
    return problem, tested[-1] if tested else None, lasting


def is_stored(backend: type[Backend], device: Device) -> bool:
    """Whether `cached_probe` can answer without a child process."""
    return cache.read("probe", fingerprint(backend, device)) is not None


def fingerprint(backend: type[Backend], device: Device) -> str:
    """Changes whenever the backend might behave differently."""
    # Builds of one version differ, so the package's own files count as well as its number.
    theirs = [_stamps(path, "*") for path in backend.paths()]
    ours = [_stamps(_ROOT / name, "**/*") for name in ("backend_loader", "kernels")]
    versions = [backend.version(), Triton.version()]
    environment = [sys.version, torch.__version__, device.name, device.arch, driver_version()]
    return repr([backend.title, environment, versions, theirs, ours])


def _stamps(path: Path, pattern: str) -> list[tuple[str, int, int]]:
    try:
        found = path.glob(pattern) if path.is_dir() else [path]
        files = [file for file in found if file.is_file() and file.parent.name != "__pycache__"]
        return sorted((str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files)
    except OSError:
        return []

"""Probe a backend in a child process, and cache the result on disk."""

import json
import logging
import sys
from dataclasses import asdict, replace
from pathlib import Path

import torch

from ..core import cache
from ..core.device import Device
from ..core.problem import Kind, Problem
from .backends.bundled import Triton
from .base import Backend, package_paths
from .child import run_in_child
from .install_hints import out_of_memory
from .probe import probe
from .versions import version_of

#: Generous, since the first probe of a backend compiles its kernels.
TIME_LIMIT = 180.0
_ROOT = Path(__file__).resolve().parents[1]


def cached_probe(backend: type[Backend], device: Device, afresh: bool = False) -> Problem | None:
    """What is wrong with an installed backend, if anything."""
    key = fingerprint(backend, device)
    if not afresh and (stored := cache.read("probe", key)) is not None:
        return Problem.from_json(json.loads(stored))
    logging.getLogger("attention_pilot").info("Attention Pilot: testing %s...", backend.title)
    outcome = run_in_child(probe, TIME_LIMIT, title=backend.title, device=asdict(device))
    problem = Problem.from_json(outcome.result)
    if outcome.failure:
        problem = Problem(Kind.BROKEN, f"its test {outcome.failure}", traceback=outcome.output)
    elif problem and problem.traceback:  # a compiler prints its reason, and the exception has none
        problem = replace(problem, traceback=outcome.output + problem.traceback)
    if problem and "no kernel image" in problem.traceback:
        problem = replace(problem, kind=Kind.NO_KERNEL, detail=f"this build is not for {device}")

    # An exception can have a cause outside the key, such as a missing compiler or a full GPU, and
    # costs little to meet again. A crash or a hang is remembered.
    raised = problem is not None and problem.kind is Kind.BROKEN and not outcome.failure
    if raised or (problem and out_of_memory(problem)):
        cache.forget("probe", key)
    else:
        cache.write("probe", key, json.dumps(problem and problem.as_json()).encode())
    return problem


def is_stored(backend: type[Backend], device: Device) -> bool:
    """Whether `cached_probe` can answer without a child process."""
    return cache.read("probe", fingerprint(backend, device)) is not None


def fingerprint(backend: type[Backend], device: Device) -> str:
    """Changes whenever the backend might behave differently."""
    # Builds of one version differ, so the package's own files count as well as its number.
    theirs = [_stamps(path, "*") for path in package_paths(backend.module)]
    ours = [_stamps(_ROOT / name, "**/*") for name in ("backend_loader", "kernels")]
    versions = [version_of(backend.distributions), version_of(Triton.distributions)]
    environment = [sys.version, torch.__version__, device.name, device.arch]
    return repr([backend.title, environment, versions, theirs, ours])


def _stamps(path: Path, pattern: str) -> list[tuple[str, int, int]]:
    try:
        found = path.glob(pattern) if path.is_dir() else [path]
        files = [file for file in found if file.is_file() and file.parent.name != "__pycache__"]
        return sorted((str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files)
    except OSError:
        return []

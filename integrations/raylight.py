"""Raylight, as the main process sees it: Ray actors, which sample with ComfyUI's own functions.

An actor runs its tasks in the order in which they were sent. So each sampling task goes between one
that patches the worker's model, and one that takes the patch off and returns the report.
`nodes/hosts/raylight_worker.py` is the other side.
"""

import logging
import operator
import sys
import threading
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ..report.ranks import merged
from ..session.settings import Settings
from ..session.verdict import OnReport
from .seam import Declined, UnknownSeam
from .ulysses import RING

KNOWN = "raylight from c049571 to 35344ab"
_SAMPLERS = ("common_ksampler", "custom_sampler", "custom_sampler_advanced")
_NEEDED = ("get_parallel_dict", "model_function_runner_get_values", *_SAMPLERS)
_log = logging.getLogger("attention_pilot")


def piloted(ray_actors: Any, settings: Settings, on_report: OnReport) -> Any:
    """The same actors for the nodes after this one. Those before it still have them unpatched."""
    try:
        actors = [getattr(each, "unpiloted", each) for each in ray_actors["workers"]]
        for name in _NEEDED:
            getattr(actors[0], name)
    except (AttributeError, LookupError, TypeError) as error:
        raise UnknownSeam("Raylight", KNOWN, repr(error)) from None
    if sys.modules["ray"].get(actors[0].get_parallel_dict.remote()).get("ring_degree", 1) > 1:
        raise Declined(RING)
    runs = _Runs(len(actors), settings, on_report)
    return ray_actors | {"workers": [_Actor(actor, runs) for actor in actors]}


class _Actor:
    def __init__(self, actor: Any, runs: "_Runs") -> None:
        self.unpiloted, self._runs = actor, runs

    def __getattr__(self, name: str) -> Any:
        method = getattr(self.unpiloted, name)
        if name not in _SAMPLERS:
            return method
        return SimpleNamespace(remote=partial(self._runs.sample, self.unpiloted, method))

    def __reduce__(self) -> Any:
        """Guiders take the actors along to the workers, which need only the handles."""
        return operator.getitem, ([self.unpiloted], 0)


class _Runs:
    def __init__(self, workers: int, settings: Settings, on_report: OnReport) -> None:
        self._workers, self._settings, self._on_report = workers, settings, on_report
        self._reports: list[Any] = []

    def sample(self, actor: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = actor.model_function_runner_get_values.remote
        patched = run(_in_worker("install"), asdict(self._settings))
        result = method.remote(*args, **kwargs)
        self._reports.append([patched, run(_in_worker("remove"))])
        if len(self._reports) == self._workers:
            reports, self._reports = self._reports, []
            threading.Thread(target=self._collect, args=(reports,), daemon=True).start()
        return result

    def _collect(self, tasks: list[Any]) -> None:
        try:
            reports = [sys.modules["ray"].get(each)[1] for each in tasks]
            if all(reports):
                self._on_report(merged(reports))
        except Exception:  # the render has its own result, and its own error
            _log.exception("Attention Pilot could not run in Raylight's workers.")


def _in_worker(name: str) -> Callable[..., Any]:
    """A worker cannot import the pack by ComfyUI's name for it. Ray sends an inner function whole,
    and this one loads the pack from its folder."""
    loader = str(Path(__file__).parents[1] / "standalone.py")

    def call(model: Any, *args: Any) -> Any:
        import importlib
        import runpy

        package = runpy.run_path(loader)["load_package"]().__name__
        worker = importlib.import_module(f"{package}.nodes.hosts.raylight_worker")
        return getattr(worker, name)(model, *args)

    return call

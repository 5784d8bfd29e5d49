"""Time any sampler from within its model, without loading and compiling."""

import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...core.clock import setup_seconds
from ...core.device import wait_for
from ..page.runs import unreported

_KEY = "attention_pilot_compare"


@dataclass(frozen=True)
class Lap:
    """One sampling run."""

    seconds: float
    seed: int | None


class _WarmedUp(Exception):
    """Ends a run as a cancel does, which every sampler has to survive."""


class Stopwatch:
    def __init__(self, on_lap: Callable[[Lap], None]) -> None:
        self._on_lap = on_lap
        self._warm_shapes: set[torch.Size] = set()
        self._is_warming_up = False

    def patch(self, model: Any) -> Any:
        clone = model.clone()
        # Outermost, so that caches and this pack take the warm-up for a run of its own.
        others = clone.wrappers.get("outer_sample", {})
        others.pop(_KEY, None)
        clone.wrappers["outer_sample"] = {_KEY: [self._around_run], **others}
        clone.remove_wrappers_with_key("sampler_sample", _KEY)
        clone.add_wrapper_with_key("sampler_sample", _KEY, self._around_steps)
        return clone

    def _around_run(self, executor: Any, noise: Tensor, *args: Any, **kwargs: Any) -> Any:
        if noise.shape not in self._warm_shapes:  # a tiled upscaler samples many times
            self._warm_shapes.add(noise.shape)
            self._warm_up(executor, noise, *args, **kwargs)
        return executor(noise, *args, **kwargs)

    def _warm_up(
        self, executor: Any, noise: Tensor, latent: Tensor, sampler: Any, sigmas: Tensor,
        mask: Any, _callback: Any, _is_quiet: bool, *args: Any, **kwargs: Any,
    ) -> None:  # fmt: skip
        """ComfyUI reads weights, and compiles, during the first step. So that is sampled twice."""
        guider = executor.class_obj
        device, conds = guider.model_patcher.load_device, guider.conds
        # A graph that was compiled without the node is dropped after one pass.
        last = 1 if "torch_compile_kwargs" in guider.model_options else 0

        def stop(step: int, *_: Any) -> None:
            if step >= last:
                raise _WarmedUp

        logging.getLogger("attention_pilot").info(
            "Attention Pilot: Compare warms the sampler up. That run stops early, and is not timed."
        )
        guider.conds = {name: [each.copy() for each in some] for name, some in conds.items()}
        same_noise_later = torch.random.fork_rng([device] if device.type == "cuda" else [])
        self._is_warming_up = True
        try:
            with same_noise_later, unreported(), contextlib.suppress(_WarmedUp):
                start = noise.clone(), latent.clone()
                executor(*start, sampler, sigmas, mask, stop, True, *args, **kwargs)
        finally:
            guider.conds, self._is_warming_up = conds, False

    def _around_steps(
        self, executor: Any, guider: Any, sigmas: Tensor, extra: dict[str, Any], *args: Any,
        **kwargs: Any,
    ) -> Any:  # fmt: skip
        device, seed = guider.model_patcher.load_device, extra.get("seed")
        began = _now(device)
        samples = executor(guider, sigmas, extra, *args, **kwargs)
        if not self._is_warming_up:
            self._on_lap(Lap(_now(device) - began, seed))
        return samples


def _now(device: torch.device) -> float:
    """A clock that stands still while the pack compiles kernels and times backends."""
    wait_for(device)
    return time.perf_counter() - setup_seconds()

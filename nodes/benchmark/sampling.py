"""Sample as KSampler does, against the clock."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import comfy.model_management
import comfy.sample
import torch

from ...core.device import wait_for

_RATIOS = ("downscale_ratio_spacial", "downscale_ratio_temporal")


@dataclass(frozen=True)
class Sampling:
    """KSampler's inputs, less the model."""

    positive: Any
    negative: Any
    latent_image: dict[str, Any]
    seed: int
    steps: int
    cfg: float
    sampler_name: str
    scheduler: str
    denoise: float = 1.0

    def run(self, model: Any, on_step: Callable[[int], None]) -> tuple[dict[str, Any], float]:
        """The latent, and the seconds that it took. `on_step` gets the number of steps done."""
        latent = self.latent_image
        start = comfy.sample.fix_empty_latent_channels(
            model, latent["samples"], *(latent.get(name) for name in _RATIOS)
        )
        noise = comfy.sample.prepare_noise(start, self.seed, latent.get("batch_index"))

        def after_step(step: int, *_: Any) -> None:
            comfy.model_management.throw_exception_if_processing_interrupted()
            on_step(step + 1)

        began = _clock(model.load_device)
        samples = comfy.sample.sample(
            model, noise, self.steps, self.cfg, self.sampler_name, self.scheduler,
            self.positive, self.negative, start, denoise=self.denoise,
            noise_mask=latent.get("noise_mask"), callback=after_step, disable_pbar=True,
            seed=self.seed,
        )  # fmt: skip
        seconds = _clock(model.load_device) - began
        kept = {name: value for name, value in latent.items() if name not in _RATIOS}
        return {**kept, "samples": samples}, seconds


def _clock(device: torch.device) -> float:
    """The time, once the device has finished its work."""
    wait_for(device)
    return time.perf_counter()


def difference(latent: dict[str, Any], stock: dict[str, Any]) -> float:
    """‖latent - stock‖ / ‖stock‖. Audio and video of one latent count together."""
    ours, theirs = _flat(latent["samples"]), _flat(stock["samples"])
    return float((ours - theirs).norm() / theirs.norm().clamp_min(1e-30))


def _flat(samples: Any) -> torch.Tensor:
    parts = samples.unbind() if samples.is_nested else [samples]
    return torch.cat([part.cpu().double().flatten() for part in parts])

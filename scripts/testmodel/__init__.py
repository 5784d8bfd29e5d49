"""The test model: a small Wan that animates a first frame. This folder is also a custom node.

It ranks attention methods by what they do to a render, and predicts no real model's PSNR.
"""

from pathlib import Path
from typing import Any

import comfy.sd
import torch

from . import checkpoint
from .vae import LinearVae

FOLDER = Path(__file__).parent
WEIGHTS = FOLDER / "weights.npz"
#: Of the noise schedule, as in the template for Wan 2.2 in four steps.
_SHIFT = 5.0


def load() -> tuple[Any, LinearVae, list[Any]]:
    """A `ModelPatcher` from ComfyUI's own loader, the VAE, and the one prompt that there is."""
    state, basis = checkpoint.read(WEIGHTS)
    model = comfy.sd.load_diffusion_model_state_dict(state)
    model.model.model_sampling.set_parameters(shift=_SHIFT)
    return model, LinearVae(basis), [[checkpoint.empty_prompt(torch.device("cpu")), {}]]


def psnr(videos: torch.Tensor, reference: torch.Tensor) -> list[float]:
    """Of each video of a batch, for pixels from 0 to 1."""
    return (-10 * (videos - reference).square().flatten(1).mean(1).log10()).tolist()


class TestModelLoader:
    RETURN_TYPES = ("MODEL", "VAE", "CONDITIONING")
    FUNCTION = "load"
    CATEGORY = "_for_testing"
    DESCRIPTION = "A small test model for WanImageToVideo. It takes no prompt."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {}}

    def load(self) -> tuple[Any, ...]:
        return load()


class TestModelPSNR:
    RETURN_TYPES = ("FLOAT",)
    FUNCTION = "compare"
    CATEGORY = "_for_testing"
    DESCRIPTION = "How close one video is to another, in dB. More is closer."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"frames": ("IMAGE",), "reference": ("IMAGE",)}}

    def compare(self, frames: torch.Tensor, reference: torch.Tensor) -> list[float]:
        return psnr(frames[None], reference[None])


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (TestModelLoader, TestModelPSNR)}
WEB_DIRECTORY = "web"

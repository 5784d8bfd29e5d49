"""The test model's shape, and its weights in about five bits each."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from comfy.ldm.wan.model import WanModel
from torch import Tensor

#: A matrix is rounded to this share of each row's RMS. The archive's compression does the rest.
_STEP = 0.125
#: Nothing that only a prompt passes through is trained or stored. It is zero, and adds nothing.
_FOR_PROMPTS = ("text_embedding.", ".cross_attn.", ".norm3.")


def architecture(device: torch.device) -> Any:
    """It takes the noisy latent, a mask and the first frame's latent, as Wan 2.2 I2V does."""
    shape = {"dim": 512, "num_heads": 4, "ffn_dim": 1024, "num_layers": 10, "in_dim": 36}
    return WanModel(**shape, device=device, operations=torch.nn)


def empty_prompt(device: torch.device) -> Tensor:
    return torch.zeros(1, 1, 4096, device=device)


def is_trained(name: str) -> bool:
    return not any(part in name for part in _FOR_PROMPTS)


def write(path: Path, state: dict[str, Tensor], basis: Tensor) -> None:
    arrays = {"basis": basis}
    for name in filter(is_trained, state):
        arrays[name] = weight = state[name]
        if weight.dim() == 2 and not name.startswith("head."):
            step = _STEP * weight.square().mean(1, keepdim=True).sqrt()
            step = step.maximum(weight.abs().amax(1, keepdim=True) / 127).clamp_min(1e-12)
            arrays |= {name: (weight / step).round().to(torch.int8), f"{name}.step": step}
    np.savez_compressed(path, allow_pickle=False, **{k: x.cpu().numpy() for k, x in arrays.items()})


def read(path: Path) -> tuple[dict[str, Tensor], Tensor]:
    """A whole Wan checkpoint, and the VAE's basis."""
    with np.load(path) as archive:
        stored = {name: torch.from_numpy(array) for name, array in archive.items()}
    state = {
        name: stored[name] * stored.get(f"{name}.step", 1.0)
        if is_trained(name)
        else torch.zeros(empty.shape)
        for name, empty in architecture(torch.device("meta")).state_dict().items()
    }
    return state, stored["basis"]

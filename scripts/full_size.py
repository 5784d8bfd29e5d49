"""Weightless models of real sizes, each with the inputs of a usual render."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import comfy.supported_models
import torch
import weightless


@dataclass(frozen=True)
class Render:
    model: Any
    latent: torch.Tensor
    conditioning: list[Any]
    cfg: float
    steps: int
    #: A step that is bound by the CPU scatters, so it takes more.
    runs: int = 1


def wan(layers: int = 30) -> Render:
    """Wan 1.3B at 480p and 81 frames."""
    model = weightless.wan(heads=12, layers=layers, ffn=8960)
    return Render(model, weightless.latent(81, 480, 832), weightless.conditioning(), 1.0, 6)


def sd15() -> Render:
    """512 x 512."""
    model = _unet(
        comfy.supported_models.SD15, channel_mult=[1, 2, 4, 4], num_res_blocks=[2] * 4,
        transformer_depth=[1] * 6 + [0] * 2, transformer_depth_middle=1,
        transformer_depth_output=[1] * 9 + [0] * 3, context_dim=768,
    )  # fmt: skip
    return Render(model, torch.zeros(1, 4, 64, 64), _text(77, 768), 7.0, 30, 4)


def sdxl() -> Render:
    """1024 x 1024."""
    model = _unet(
        comfy.supported_models.SDXL, channel_mult=[1, 2, 4], num_res_blocks=[2] * 3,
        transformer_depth=[0, 0, 2, 2, 10, 10], transformer_depth_middle=10,
        transformer_depth_output=[0] * 3 + [2] * 3 + [10] * 3, context_dim=2048,
        use_linear_in_transformer=True, num_classes="sequential", adm_in_channels=2816,
    )  # fmt: skip
    return Render(model, torch.zeros(1, 4, 128, 128), _text(77, 2048, pooled=1280), 7.0, 25, 3)


def flux() -> Render:
    """1024 x 1024, with 512 tokens of text."""
    shape = {
        "image_model": "flux", "in_channels": 16, "out_channels": 16, "patch_size": 2,
        "vec_in_dim": 768, "context_in_dim": 4096, "hidden_size": 3072, "mlp_ratio": 4.0,
        "num_heads": 24, "depth": 19, "depth_single_blocks": 38, "axes_dim": [16, 56, 56],
        "theta": 10000, "qkv_bias": True, "guidance_embed": True, "txt_ids_dims": [],
    }  # fmt: skip
    model = weightless.build(comfy.supported_models.Flux(shape), torch.bfloat16)
    return Render(model, torch.zeros(1, 16, 128, 128), _text(512, 4096, pooled=768), 1.0, 13, 2)


def ltx() -> Render:
    """LTX-Video 2B at 1216 x 704 and 121 frames, with padded text."""
    model = weightless.build(comfy.supported_models.LTXV({"image_model": "ltxv"}), torch.bfloat16)
    ((text, _),) = _text(128, 4096)
    conditioning = [[text, {"attention_mask": (torch.arange(128) < 40).long()[None]}]]
    return Render(model, torch.zeros(1, 128, 16, 22, 38), conditioning, 1.0, 8)


RENDERS: dict[str, Callable[[], Render]] = {
    each.__name__: each for each in (wan, sd15, sdxl, flux, ltx)
}


def _unet(family: Any, **shape: Any) -> Any:
    shape |= {"image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 320}
    return weightless.build(family(shape | {"use_spatial_transformer": True, "legacy": False}))


def _text(tokens: int, width: int, pooled: int = 0) -> list[Any]:
    extras = {"pooled_output": torch.randn(1, pooled)} if pooled else {}
    return [[torch.randn(1, tokens, width), extras]]

"""Weightless models of real sizes, each with the inputs of a usual render."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import comfy.supported_models
import torch
import weightless
from comfy.nested_tensor import NestedTensor

#: Frames, rows and columns of tokens.
Grid = tuple[int, int, int]


@dataclass(frozen=True)
class Render:
    model: Any
    #: A tensor, or a `NestedTensor` of video and audio.
    latent: Any
    conditioning: list[Any]
    cfg: float
    steps: int
    #: A step that is bound by the CPU scatters, so it takes more.
    runs: int = 1
    #: For the real set: the video's self-attention calls in a step, and their heads and tokens.
    calls: tuple[int, int, int] = (0, 0, 0)


def wan(layers: int = 30) -> Render:
    """Wan 1.3B at 480p and 81 frames."""
    model = weightless.wan(heads=12, layers=layers, ffn=8960)
    latent, text = weightless.latent(81, 480, 832), weightless.conditioning()
    return Render(model, latent, text, 1.0, 6, calls=(layers, 12, 32_760))


def h3(layers: int, grid: Grid = (37, 20, 20), text: int = 600, **shape: int) -> Render:
    """MiniMax H3 from a first frame, at 640 x 640 and 124 frames: 16,214 tokens in all."""
    shape |= {"num_layers": layers, "token_refiner_num_layers": 0}  # the refiner is in no step
    model = weightless.build(comfy.supported_models.MiniMaxH3(shape), torch.bfloat16)
    (frames, rows, columns), sound = grid, round(207 * grid[0] / 37)
    video, audio = torch.zeros(1, 24, frames, 2 * rows, 2 * columns), torch.zeros(1, 32, 2, sound)
    first = {"resolved_frame_index": 0, "latent": torch.randn_like(video[:, :, :1])}
    conditioning = [[torch.randn(1, text, 5120), {"minimax_keyframes": [first]}]]
    heads = model.model.diffusion_model.blocks[0].attn.heads
    calls = (layers, heads, text + 2 * sound + (1 + frames) * rows * columns)
    return Render(model, NestedTensor((video, audio)), conditioning, 1.0, 20, calls=calls)


def ltx2(layers: int, grid: Grid = (16, 22, 40), text: int = 1024, **shape: int) -> Render:
    """LTX-2 with sound, in the second stage of 1280 x 704 and 121 frames: 14,080 tokens."""
    fixed = {"num_layers": layers, "connector_num_layers": 0, "rope_type": "split"}
    model = weightless.build(comfy.supported_models.LTXAV(shape | fixed), torch.bfloat16)
    network = model.model.diffusion_model
    latent = NestedTensor((torch.zeros(1, 128, *grid), torch.zeros(1, 8, 126, 16)))
    calls = (layers, network.num_attention_heads, math.prod(grid))
    return Render(model, latent, _text(text, 2 * network.caption_channels), 1.0, 3, calls=calls)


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

"""A Wan model with random weights, for the demo, the benchmark and the tests.

It runs ComfyUI's real model code at its real speed, and its output is noise. This file is also a
ComfyUI custom node.
"""

from typing import Any

import comfy.model_management
import comfy.model_patcher
import comfy.supported_models
import torch

TEXT_WIDTH = 4096


def wan(heads: int, layers: int, head_dim: int = 128, ffn: int | None = None) -> Any:
    """A `ModelPatcher`, on the device that ComfyUI would use. Wan 1.3B is (12, 30, 128, 8960)."""
    width = heads * head_dim
    shape = {"dim": width, "ffn_dim": ffn or 2 * width, "num_heads": heads, "num_layers": layers}
    config = comfy.supported_models.WAN21_T2V(
        {"image_model": "wan2.1", "model_type": "t2v", "text_dim": TEXT_WIDTH, **shape}
    )
    return build(config)


def build(config: Any, gpu_dtype: torch.dtype = torch.float16) -> Any:
    """A `ModelPatcher` for one of `comfy.supported_models`."""
    device = comfy.model_management.get_torch_device()
    config.set_inference_dtype(torch.float32 if device.type == "cpu" else gpu_dtype, None)
    model = config.get_model({}, device=device)
    for layer in model.diffusion_model.modules():
        # With dynamic VRAM, ComfyUI leaves these empty until a checkpoint is loaded.
        if isinstance(layer, torch.nn.Linear) and layer.weight is None:
            real = torch.nn.Linear(
                layer.in_features, layer.out_features, device=device, dtype=model.get_dtype()
            ).requires_grad_(False)
            layer.weight, layer.bias = real.weight, real.bias
    randomise(model.diffusion_model.to(device), device)  # some buffers start on the CPU
    return comfy.model_patcher.ModelPatcher(model, device, torch.device("cpu"))


def randomise(module: torch.nn.Module, device: torch.device) -> None:
    generator = torch.Generator(device).manual_seed(0)
    for name, parameter in module.named_parameters():
        if "norm" in name and name.endswith("weight"):
            parameter.data.fill_(1)
        else:
            spread = parameter[0].numel() ** -0.5 if parameter.dim() > 1 else 0.02
            parameter.data.normal_(0, spread, generator=generator)
    for name, buffer in module.named_buffers():
        if name.endswith("inv_freq"):  # MiniMax H3's comes from the checkpoint
            buffer.uniform_(generator=generator)


def conditioning(tokens: int = 512) -> list[Any]:
    return [[torch.randn(1, tokens, TEXT_WIDTH, generator=torch.Generator().manual_seed(1)), {}]]


def latent(frames: int, height: int, width: int) -> torch.Tensor:
    """An empty video of this many frames and pixels."""
    return torch.zeros(1, 16, (frames - 1) // 4 + 1, height // 8, width // 8)


class WeightlessWan:
    RETURN_TYPES = ("MODEL", "CONDITIONING", "LATENT")
    FUNCTION = "make"
    CATEGORY = "_for_testing"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        layers = {"default": 0, "min": 0, "max": 40, "tooltip": "0 takes a number for this device."}
        return {"required": {}, "optional": {"layers": ("INT", layers)}}

    def make(self, layers: int = 0) -> tuple[Any, ...]:
        """480p and 81 frames on a GPU, and something that takes seconds on a CPU."""
        if comfy.model_management.get_torch_device().type == "cuda":
            return wan(4, layers or 4), conditioning(), {"samples": latent(81, 480, 832)}
        return wan(2, layers or 2, 64), conditioning(77), {"samples": latent(17, 256, 320)}


NODE_CLASS_MAPPINGS = {"WeightlessWan": WeightlessWan}

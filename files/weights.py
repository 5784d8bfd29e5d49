"""The trained layers that VSA and SLA add to a model, from a checkpoint or an extract of one."""

import re
from collections import defaultdict

import torch
from torch import Tensor

from .reading import File, about, count_of, read_tensors

#: A weight, and a bias if there is one.
Linear = tuple[Tensor, Tensor | None]
_BLOCK = r"(?:(?:model|diffusion_model|transformer|net|module)\.)*(?:transformer_)?blocks\.(\d+)\."
_GATE = r"(?:(?:self_attn|attn1?)\.)?to_gate_compress"
_PROJECTION = r"(?:self_attn\.attn_op\.local_attn|attn1\.attn_impl)\.proj_l"


def load_gates(file: File) -> list[Linear]:
    """Each block's `to_gate_compress`, whose output is `VideoSparse`'s `gate`."""
    return _load(file, "to_gate_compress", _GATE)


def load_projections(file: File) -> list[Linear]:
    """Each block's `proj_l`, under TurboDiffusion's or FastVideo's name: `SparseLinear`'s
    `projection`."""
    return _load(file, "proj_l", _PROJECTION)


def _load(file: File, name: str, module: str) -> list[Linear]:
    with about(file) as path:
        blocks: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for match, tensor in read_tensors(path, re.compile(rf"{_BLOCK}{module}\.(.+)")):
            block, part = blocks[int(match[1])], match[2]
            if part in block:
                raise ValueError(f"It has {name}.{part} of block {match[1]} under two names.")
            if part not in ("weight", "bias") or not tensor.is_floating_point():
                raise ValueError(
                    f"{match[0]} ({tensor.dtype}) belongs to a quantised layer or a LoRA. "
                    f"Use a file with plain {name} weights."
                )
            block[part] = tensor.to(torch.bfloat16) if tensor.element_size() == 1 else tensor
            if not block[part].isfinite().all():
                raise ValueError(f"{match[0]} holds NaN or infinity.")
        if not blocks:
            raise ValueError(f"It holds no {name} weights, so it is not of a model trained so.")
        count = count_of(f"{name} of block", blocks)
        return [_linear(f"{name} of block {index}", blocks[index]) for index in range(count)]


def _linear(name: str, parts: dict[str, Tensor]) -> Linear:
    weight, bias = parts.get("weight"), parts.get("bias")
    if weight is None or weight.dim() != 2:
        raise ValueError(f"{name} has no weight matrix.")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"{name} has a weight of {list(weight.shape)} but a bias of {list(bias.shape)}."
        )
    return weight, bias

"""Translate the arguments of ComfyUI's attention hook, and its result."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..core.choices import Quality
from ..core.inputs import AttentionInputs, validated_inputs

#: The key of `transformer_options` that holds the one attention override.
SLOT = "optimized_attention_override"


@dataclass(frozen=True)
class HookCall:
    call: AttentionInputs
    keeps_heads: bool

    def result(self, out: Tensor) -> Tensor:
        return as_result(out, self.keeps_heads)


def as_result(out: Tensor, keeps_heads: bool) -> Tensor:
    """A backend's output in the shape that the model asked for."""
    return out if keeps_heads else out.transpose(1, 2).flatten(2)


def read_call(
    quality: Quality,
    /,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: torch.dtype | None = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    **options: Any,
) -> HookCall:
    """Takes what ComfyUI's attention functions take. A ValueError means: leave it to them."""
    if not skip_reshape:
        v = v.flatten(2) if v.dim() == 4 else v  # SD3 leaves its heads apart
        if any(x.dim() != 3 for x in (q, k, v)) or q.shape[2] % heads or not q.shape[2]:
            raise ValueError("q, k and v are not [batch, tokens, heads * dim].")
        dim = q.shape[2] // heads
        if any(x.shape[2] % dim for x in (k, v)):
            raise ValueError("k or v has another head dim than q.")
        q, k, v = (x.unflatten(2, (x.shape[2] // dim, dim)).transpose(1, 2) for x in (q, k, v))
        if not options.get("enable_gqa") and k.shape[1] != heads:
            raise ValueError("k has another width than q.")
    if mask is not None and mask.dim() == 3:
        mask = mask[:, None]  # here the first axis is the batch, where PyTorch would see heads
    precise = options.get("low_precision_attention") is False or attn_precision == torch.float32
    quality = Quality.EXACT if precise else quality
    call = validated_inputs(q, k, v, quality=quality, mask=mask, scale=options.get("scale"))
    tokens_first = call.tokens_first or not skip_output_reshape
    call = replace(call, tokens_first=tokens_first, may_approximate=not precise)
    return HookCall(call, skip_output_reshape)

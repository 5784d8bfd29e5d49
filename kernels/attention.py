"""Run a call on one of the bundled kernels."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from ..core.blocks import cdiv
from ..core.call import Arranged, Call
from ..core.choices import Quality
from ..core.scratch import head_groups
from .operands import aligned
from .portable import Portable
from .tables import padded_dim

#: Scratch memory is held to this share of q or k, by working through the heads in groups...
_SCRATCH_SHARE = 0.4
#: ...but small calls are not split, since every launch ends with part of the GPU idle.
_SCRATCH_FLOOR = 128 << 20
#: Reordering copies q, k and v, and takes many launches, so it is allowed this many times more.
_REORDERING_ALLOWANCE = 6


class Engine(Protocol):
    def has_eight_bit(self, call: Call) -> bool: ...

    def run(self, work: Arranged, eight_bit: bool, out: Tensor) -> None:
        """Fill `out`. All tensors are 16-bit and aligned, and the scale is not negative."""


def uses_eight_bit(engine: Engine, call: Call) -> bool:
    # The 8-bit kernel has no registers left for a mask with an entry for every score.
    fits = call.mask is None or call.masks_keys_only
    return fits and call.quality is not Quality.EXACT and engine.has_eight_bit(call)


def attend(engine: Engine, call: Call) -> Tensor:
    """Compute the call on the current device and stream, without waiting for the GPU."""
    ready, eight_bit = _ready(call), uses_eight_bit(engine, call)
    out = ready.empty_output()
    for heads in _head_groups(call, eight_bit):
        engine.run(ready.arranged(heads, fused=True), eight_bit, out[:, heads])
    return out[..., : call.dim].to(call.q.dtype)


def redo(engine: Portable, call: Call, marks: Tensor, out: Tensor) -> Tensor:
    """`out`, with the heads that `marks` names on the device computed dense and in 16 bits."""
    out = aligned(out)
    engine.run(Arranged(_ready(call), None), False, out, marks)
    return out[..., : call.dim]


def _ready(call: Call) -> Call:
    # bf16 has the range of fp32, so this cast cannot overflow as one to fp16 would.
    dtype = torch.bfloat16 if call.q.dtype == torch.float32 else call.q.dtype
    q, k, v = (aligned(x.to(dtype)) for x in (call.q, call.k, call.v))
    return replace(call, q=-q if call.scale < 0 else q, k=k, v=v, scale=abs(call.scale))


def _head_groups(call: Call, eight_bit: bool) -> Iterator[slice]:
    batch, kv_heads = call.k.shape[:2]
    per_kv_head = 2 * call.keys * padded_dim(call.dim) if eight_bit else 0
    if call.pattern is not None:
        block_q, block_k = call.pattern.block_size
        blocks = cdiv(call.queries, min(block_q, 128)) * cdiv(call.keys, min(block_k, 128))
        per_kv_head += call.group * blocks * 5  # a byte of mask, and a score or an index
    allowed = max(_SCRATCH_FLOOR, int(_SCRATCH_SHARE * max(call.q.numel(), call.k.numel()) * 2))
    if call.pattern is not None and call.pattern.reorders:
        per_kv_head = call.group * 10 * max(call.queries, call.keys) * padded_dim(call.dim)
        per_kv_head += call.group * blocks * 48  # the summaries' bias, in two units
        allowed *= _REORDERING_ALLOWANCE
    most = max(1, allowed // max(1, batch * per_kv_head))
    return head_groups(call, cdiv(kv_heads, most))

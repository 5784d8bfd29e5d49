"""What every engine provides, and the work that they share around a launch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from ...core.blocks import cdiv
from ...core.choices import Quality
from ...core.device import Device
from ...core.inputs import AttentionInputs, PreparedInputs
from ...core.scratch import head_groups
from ..operands import aligned, padded_dim

#: Scratch memory is held to this share of q or k, by working through the heads in groups...
_SCRATCH_SHARE = 0.4
#: ...but small calls are not split, since every launch ends with part of the GPU idle.
_SCRATCH_FLOOR = 128 << 20
#: Reordering copies q, k and v, and takes many launches, so it is allowed this many times more.
_REORDERING_ALLOWANCE = 6


class Engine(ABC):
    """One attention kernel. Its module must import without Triton, so it imports `ops` late."""

    #: How reports and `doctor` name it.
    title: ClassVar[str]
    hardware: ClassVar[str]
    max_head_dim: ClassVar[int]
    #: A pattern's blocks must hold multiples of this many queries and keys.
    block_multiples: ClassVar[tuple[int, int]]
    #: Whether it takes causality, and masks that differ between queries.
    general_masks: ClassVar[bool] = False
    always_quantises: ClassVar[bool] = False

    def __init__(self, device: Device) -> None:
        self.device = device

    @classmethod
    @abstractmethod
    def supports(cls, device: Device) -> bool: ...

    @classmethod
    def beats_pytorch(cls, device: Device, exact: bool) -> bool:
        """Whether it should be faster than PyTorch's kernels on a long dense call."""
        return True

    def uses_int8(self, call: AttentionInputs) -> bool:
        return call.quality is not Quality.EXACT

    @abstractmethod
    def launch(self, work: PreparedInputs, int8: bool, out: Tensor) -> None:
        """Fill `out`. All tensors are 16-bit and aligned, and the scale is not negative."""

    def attend(self, call: AttentionInputs) -> Tensor:
        """Compute the call on the current device and stream, without waiting for the GPU."""
        ready, int8 = launchable(call), self.uses_int8(call)
        out = ready.empty_output()
        for heads in _head_groups(call, int8):
            self.launch(ready.arranged(heads, fused=True), int8, out[:, heads])
        return out if ready is call else out[..., : call.head_dim].to(call.q.dtype)


def launchable(call: AttentionInputs) -> AttentionInputs:
    """The same call as `Engine.launch` needs it."""
    # bf16 has the range of fp32, so this cast cannot overflow as one to fp16 would.
    dtype = torch.bfloat16 if call.q.dtype == torch.float32 else call.q.dtype
    q, k, v = (aligned(x if x.dtype == dtype else x.to(dtype)) for x in (call.q, call.k, call.v))
    if q is call.q and k is call.k and v is call.v and call.scale >= 0:
        return call
    return replace(call, q=-q if call.scale < 0 else q, k=k, v=v, scale=abs(call.scale))


def _head_groups(call: AttentionInputs, int8: bool) -> Iterator[slice]:
    batch, kv_heads = call.k.shape[:2]
    per_kv_head = 2 * call.seqlen_k * padded_dim(call.head_dim) if int8 else 0
    if call.pattern is not None:
        block_q, block_k = call.pattern.block_size
        blocks = cdiv(call.seqlen_q, min(block_q, 128)) * cdiv(call.seqlen_k, min(block_k, 128))
        per_kv_head += call.gqa_ratio * blocks * 5  # a byte of mask, and a score or an index
    allowed = max(_SCRATCH_FLOOR, int(_SCRATCH_SHARE * max(call.q.numel(), call.k.numel()) * 2))
    if call.pattern is not None and call.pattern.reorders:
        per_kv_head = (
            call.gqa_ratio * 11 * max(call.seqlen_q, call.seqlen_k) * padded_dim(call.head_dim)
        )
        per_kv_head += call.gqa_ratio * blocks * 16  # ranks, the summaries' bias and the list
        allowed *= _REORDERING_ALLOWANCE
    most = max(1, allowed // max(1, batch * per_kv_head))
    return head_groups(call, cdiv(kv_heads, most))

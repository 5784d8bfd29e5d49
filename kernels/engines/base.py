"""What every engine provides, and the work that they share around a launch."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from ...core.blocks import cdiv
from ...core.choices import Precision
from ...core.costs import Costs
from ...core.device import Device
from ...core.inputs import AttentionInputs, Prepared, PreparedInputs
from ...core.scratch import head_groups, head_slices
from ..operands import Storage, aligned, padded_dim

#: Scratch memory is held to this share of q or k, by working through the heads in groups...
_SCRATCH_SHARE = 0.4
#: ...but small calls are not split, since every launch ends with part of the GPU idle.
_SCRATCH_FLOOR = 128 << 20
#: Reordering copies q, k and v, and takes many launches, so its calls are split later still.
_REORDERING_FLOOR = 600 << 20


class Engine(ABC):
    """One attention kernel. Its module must import without Triton, so it imports `ops` late."""

    #: How reports and `doctor` name it.
    title: ClassVar[str]
    hardware: ClassVar[str]
    max_head_dim: ClassVar[int]
    #: A pattern's blocks must hold multiples of this many queries and keys.
    block_multiples: ClassVar[tuple[int, int]]
    costs: ClassVar[Costs]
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

    def precision(self, call: AttentionInputs) -> Precision:
        """The coarsest that it has for such a call and the call allows, or else its finest."""
        if self.always_quantises or (call.precision <= Precision.INT8 and self.has_int8_for(call)):
            return Precision.INT8
        return Precision.BF16 if call.q.dtype == torch.float32 else Precision.FULL

    def has_int8_for(self, call: AttentionInputs) -> bool:
        return True

    def storage(self, call: AttentionInputs) -> Storage | None:
        """How a planner may quantise the call's keys and values while it gathers them."""
        return None

    @abstractmethod
    def launch(self, work: PreparedInputs, precision: Precision, out: Tensor) -> None:
        """Fill `out`. All tensors are 16-bit and aligned, and the scale is not negative."""

    def heads_at_once(self, call: AttentionInputs) -> int:
        if isinstance(call.pattern, Prepared):  # it is one such group already
            return call.heads
        floor = _REORDERING_FLOOR if call.pattern and call.pattern.reorders else _SCRATCH_FLOOR
        allowed = max(floor, int(_SCRATCH_SHARE * max(call.q.numel(), call.k.numel()) * 2))
        most = max(1, allowed // max(1, self._scratch_per_key_head(call)))
        return int(next(head_groups(call, cdiv(call.k.shape[1], most))).stop)

    def scratch_bytes(self, call: AttentionInputs) -> int:
        """The most that `attend` holds beside its output."""
        casts = call.q.nbytes + call.k.nbytes if call.q.dtype == torch.float32 else 0
        return casts + self._scratch_per_key_head(call) * self.heads_at_once(call) // call.gqa_ratio

    def attend(self, call: AttentionInputs, into: Tensor | None = None) -> Tensor:
        """Compute the call on the current device and stream, without waiting for the GPU. `into`
        may be of another dtype, and lack the padding of the head dim."""
        ready, precision = launchable(call), self.precision(call)
        fits = into is not None and (into.shape, into.dtype) == (ready.q.shape, ready.q.dtype)
        out = into if into is not None and fits else ready.empty_output()
        for heads in head_slices(call, self.heads_at_once(call)):
            self.launch(ready.arranged(heads, fused=True), precision, out[:, heads])
        if into is not None:
            return into if fits else into.copy_(out[..., : into.shape[3]])
        return out if ready is call else out[..., : call.head_dim].to(call.q.dtype)

    def _scratch_per_key_head(self, call: AttentionInputs) -> int:
        dim, pattern = padded_dim(call.head_dim), call.pattern
        each = 2 * call.seqlen_k * dim if self.precision(call) is Precision.INT8 else 0
        if pattern is not None:
            block_q, block_k = (min(side, 128) for side in pattern.block_size)
            blocks = cdiv(call.seqlen_q, block_q) * cdiv(call.seqlen_k, block_k)
            if pattern.reorders:  # for each block: its rank, its summary's bias, and the list
                copies = (9 if self.storage(call) else 11) * max(call.seqlen_q, call.seqlen_k) * dim
                each = call.gqa_ratio * (copies + 16 * blocks)
            else:  # a byte of mask, and a score or an index
                each += call.gqa_ratio * 5 * blocks
        return call.q.shape[0] * each


def launchable(call: AttentionInputs) -> AttentionInputs:
    """The same call as `Engine.launch` needs it."""
    # bf16 has the range of fp32, so this cast cannot overflow as one to fp16 would.
    dtype = torch.bfloat16 if call.q.dtype == torch.float32 else call.q.dtype
    q, k, v = (aligned(x if x.dtype == dtype else x.to(dtype)) for x in (call.q, call.k, call.v))
    if q is call.q and k is call.k and v is call.v and call.scale >= 0:
        return call
    return replace(call, q=-q if call.scale < 0 else q, k=k, v=v, scale=abs(call.scale))

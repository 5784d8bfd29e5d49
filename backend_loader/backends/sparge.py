"""SpargeAttn (Zhang et al.), upstream or woct0rdho's fork."""

import importlib
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

from ...core.blocks import cdiv
from ...core.choices import Choice, Precision
from ...core.costs import Costs
from ...core.device import Device
from ...core.inputs import AttentionInputs
from ...core.problem import Kind, Unusable
from .. import constraints, int32_limits
from ..base import Backend
from ..fp16_rescaling import with_rescaled_v

#: The kernel module that serves each architecture.
_KERNEL = {80: 80, 86: 80, 87: 80, 89: 89, 90: 90, 100: 89, 120: 89, 121: 89}
#: Upstream has one module for all three, and this function tells whether each is in it.
_UPSTREAM = {
    80: "qk_int8_sv_f16_accum_f16_block_sparse_attn_inst_buf_with_pv_threshold",
    89: "qk_int8_sv_f8_accum_f32_block_sparse_attn_inst_buf_fuse_v_scale_with_pv_threshold",
    90: "qk_int8_sv_f8_accum_f32_block_sparse_attn_inst_buf_fuse_v_scale_with_pv_threshold_sm90",
}
#: Sparge skips a tile whose scores are this far below the maximum. No tile may be skipped.
_NEVER = 1e6


class Sparge(Backend):
    title = "Sparge"
    choice = Choice.SPARGE
    module = "spas_sage_attn"
    distributions = ("spas_sage_attn",)
    instructions = "https://github.com/thu-ml/SpargeAttn"
    always_quantises = True
    scratch = 3.7
    skips_blocks = True
    costs = Costs(blocks=1.05, planning=0.05, streaming_keys=5300, redo=2.0, launch_work=2e11)
    priority = 40

    def __init__(self, device: Device, package: ModuleType) -> None:
        super().__init__(device, package)
        self._attend = package.block_sparse_sage2_attn_cuda
        kernel = _KERNEL[device.sm]
        core = importlib.import_module(f"{self.module}.core")
        # The fork has a flag for each module, whether it is an extension or lives in torch.ops.
        present = getattr(core, f"SM{kernel}_ENABLED", None)
        if present is None:
            present = hasattr(getattr(package, "_qattn", None), _UPSTREAM[kernel])
        if not present:
            raise Unusable(Kind.NO_KERNEL, f"this build lacks the sm{kernel} kernel for {device}")
        self._block_size = (64, 128) if kernel == 90 else (128, 64)
        self._precision = Precision.INT8 if kernel == 80 else Precision.FP8  # of the values
        self.has_triton = device.where != "cpu"  # Sparge needs it

    @classmethod
    def supports(cls, device: Device) -> bool:
        return device.sm in _KERNEL

    def not_supported_reasons(self, call: AttentionInputs) -> Iterator[str]:
        # A pattern's own error dwarfs that of FP8, so there quality only has to allow 8 bits.
        yield from constraints.accuracy(call, Precision.INT8 if call.pattern else self._precision)
        yield from constraints.dims_and_dtypes(call, (64, 128))
        yield from constraints.no_masks(call)
        yield from constraints.no_causal(call)
        yield from constraints.positive_scale(call)
        yield from int32_limits.not_supported_reasons(call)
        yield from constraints.no_graph_capture(call)
        if call.seqlen_q < 128:
            yield "needs at least 128 queries"
        yield from constraints.no_reordering(call)
        yield from constraints.block_multiples(call, self._block_size)

    def precision(self, call: AttentionInputs) -> Precision:
        return self._precision

    def run(self, call: AttentionInputs) -> Tensor:
        return int32_limits.run(call, self._run)

    def _run(self, call: AttentionInputs) -> Tensor:
        block_q, block_k = self._block_size
        shape = (*call.q.shape[:2], cdiv(call.seqlen_q, block_q), cdiv(call.seqlen_k, block_k))
        kept = call.q.new_ones(shape, dtype=torch.bool)
        blocks = call.arranged(fused=self.has_triton).blocks
        if blocks is not None:
            kept &= blocks.split(self._block_size, call.seqlen_q, call.seqlen_k)
        empty = ~kept.any(3)
        kept[..., 0] |= empty  # the kernel would leave such a row uninitialised
        k, v = call.ungrouped()
        options = {"mask_id": kept, "scale": call.scale, "pvthreshd": _NEVER}
        out = with_rescaled_v(v, lambda v: self._attend(call.q, k, v, **options))
        if blocks is not None:
            out.masked_fill_(empty.repeat_interleave(block_q, 2)[:, :, : call.seqlen_q, None], 0)
        return out

"""The CUDA kernel for Hopper GPUs, with TMA and wgmma, in 8 and in 16 bits."""

import torch
from torch import Tensor

from ...core.blocks import cdiv
from ...core.device import Device
from ...core.inputs import PreparedInputs
from ..jit import dry_run
from ..jit.driver import tensor_map
from ..operands import padded_dim
from . import cuda
from .base import Engine

_BLOCK = 128
_STAGES = 3


def variant(dtype: torch.dtype, head_dim: int, int8: bool) -> cuda.Variant:
    tile_bytes = _BLOCK * head_dim * (1 if int8 else 2)
    # Queries, the stages, statistics and barriers, and no more: the rest serves as the L1 cache.
    shared = 2 * _BLOCK * head_dim + 2 * _STAGES * tile_bytes + int8 * 32 * head_dim + 512
    defines = {"BF16": dtype == torch.bfloat16, "HEAD_DIM": head_dim, "INT8": int8}
    return cuda.Variant("sm90", 384, shared, (*defines.items(), ("STAGES", _STAGES)))


class Sm90Engine(Engine):
    title = "Triton-sparse (Hopper)"
    hardware = "an H100 or H200"
    max_head_dim = 128
    block_multiples = (_BLOCK, _BLOCK)

    @classmethod
    def supports(cls, device: Device) -> bool:
        return device.sm == 90

    def launch(self, work: PreparedInputs, int8: bool, out: Tensor) -> None:
        call, head_dim = work.call, padded_dim(work.call.head_dim)
        tile_counter = call.q.new_zeros(1, dtype=torch.int32)
        params, kv = cuda.prepare(work, out, _BLOCK, _BLOCK, _BLOCK if int8 else None)
        compiled_as = variant(out.dtype, head_dim, int8)
        if dry_run.is_dry():
            return dry_run.note(compiled_as)
        kernel = cuda.load(compiled_as, out.device)
        if kv is None:
            k, v = tensor_map(call.k, _BLOCK, 128), tensor_map(call.v, _BLOCK, 128)
        else:
            k, v = tensor_map(kv.k8, _BLOCK, head_dim), tensor_map(kv.v8, head_dim, _BLOCK)
        work_tiles = call.q.shape[0] * call.heads * cdiv(call.seqlen_q, _BLOCK)
        sms = torch.cuda.get_device_properties(out.device).multi_processor_count
        kernel.launch(
            min(work_tiles, sms), tensor_map(call.q, _BLOCK, 128), k, v, params, tile_counter
        )

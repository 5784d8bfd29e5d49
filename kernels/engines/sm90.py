"""The CUDA kernel for Hopper GPUs, with TMA and wgmma, in 8 and in 16 bits."""

import torch
from torch import Tensor

from ...core.blocks import BlockMask, cdiv
from ...core.choices import Precision
from ...core.costs import Costs
from ...core.device import Device
from ...core.inputs import AttentionInputs, Pattern, PreparedInputs
from ..jit import dry_run
from ..jit.driver import tensor_map
from ..operands import Storage, padded_dim
from . import cuda
from .base import Engine

_BLOCK = 128
#: Under a mask whose blocks are narrower than a tile, keys are gathered in runs of this many.
_RUN = 32
_STAGES = 3


def variant(dtype: torch.dtype, head_dim: int, int8: bool, runs: int = 1) -> cuda.Variant:
    tile_bytes = _BLOCK * head_dim * (1 if int8 else 2)
    # Queries, the stages, statistics, barriers and tile infos. The rest serves as the L1 cache.
    shared = 2 * _BLOCK * head_dim + 2 * _STAGES * tile_bytes + int8 * 32 * head_dim + 3072
    defines = {"BF16": dtype == torch.bfloat16, "HEAD_DIM": head_dim, "INT8": int8, "RUNS": runs}
    return cuda.Variant("sm90", 384, shared, (*defines.items(), ("STAGES", _STAGES)))


def _run_for(blocks: BlockMask | Pattern | None) -> int:
    return _RUN if blocks and blocks.block_size[1] % _BLOCK else _BLOCK


def _storage(run: int) -> Storage:
    return Storage(run, True, core_matrices=(False, run < _BLOCK), even_v_scales=run < _BLOCK)


class Sm90Engine(Engine):
    title = "Triton-sparse (Hopper)"
    hardware = "an H100 or H200"
    max_head_dim = 128
    block_multiples = (_BLOCK, _RUN)
    costs = Costs(blocks=1.0, planning=0.14, streaming_keys=6700, redo=2.0, launch_work=2e11)

    @classmethod
    def supports(cls, device: Device) -> bool:
        return device.sm == 90

    def storage(self, call: AttentionInputs) -> Storage | None:
        is_int8 = self.precision(call) is Precision.INT8
        return _storage(_run_for(call.pattern)) if is_int8 else None

    def launch(self, work: PreparedInputs, precision: Precision, out: Tensor) -> None:
        call, head_dim = work.call, padded_dim(work.call.head_dim)
        int8 = precision is Precision.INT8
        tile_counter = call.q.new_zeros(1, dtype=torch.int32)
        run = _run_for(work.blocks)
        runs = _BLOCK // run
        params, kv = cuda.prepare(work, out, _BLOCK, run, _storage(run) if int8 else None)
        compiled_as = variant(out.dtype, head_dim, int8, runs)
        if dry_run.is_dry():
            return dry_run.note(compiled_as)
        kernel = cuda.load(compiled_as, out.device)
        if kv is None:
            k, v = tensor_map(call.k, run, 128), tensor_map(call.v, run, 128)
        else:
            k, values = tensor_map(kv.k8, run, head_dim), kv.v8.view(*kv.v8.shape[:2], -1, 128)
            v = tensor_map(values, head_dim // runs, 128, swizzled=runs == 1)
        work_tiles = call.q.shape[0] * call.heads * cdiv(call.seqlen_q, _BLOCK)
        sms = torch.cuda.get_device_properties(out.device).multi_processor_count
        kernel.launch(
            min(work_tiles, sms), tensor_map(call.q, _BLOCK, 128), k, v, params, tile_counter
        )

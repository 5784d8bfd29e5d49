"""The CUDA kernel for RTX cards and the A100, with mma.sync and cp.async, in 8 bits."""

import ctypes
import math
from ctypes import c_int32, c_int64, c_void_p

import torch
from torch import Tensor

from ...core.blocks import cdiv
from ...core.choices import Precision
from ...core.costs import Costs
from ...core.device import Device
from ...core.inputs import AttentionInputs, PreparedInputs
from ..jit import dry_run
from ..operands import Storage, padded_dim, strides
from . import cuda
from .base import Engine

#: Keys are quantised, listed and gathered in runs of this many.
_RUN = 32


class Inputs(ctypes.Structure):  # mirrors csrc/sm80/loader.cuh
    _fields_ = (
        ("q", c_void_p), ("q_batch", c_int64), ("q_head", c_int64), ("q_row", c_int64),
        ("k8", c_void_p), ("v8", c_void_p),
        ("block_q", c_int32), ("run_bits", c_int32), ("zero", c_int32),
    )  # fmt: skip


def variant(dtype: torch.dtype, head_dim: int, block_m: int) -> cuda.Variant:
    defines = {"BF16": dtype == torch.bfloat16, "HEAD_DIM": head_dim, "BLOCK_M": block_m}
    stage = 2 * block_m * head_dim + 128 + 4 * block_m  # square tiles: K, V, scales and biases
    return cuda.Variant("sm80", 2 * block_m, 2 * stage, (*defines.items(),))


class Sm80Engine(Engine):
    title = "Triton-sparse (RTX)"
    hardware = "an RTX 30, 40 or 50 series card, or an A100"
    max_head_dim = 128
    block_multiples = (64, _RUN)
    costs = Costs(blocks=0.95, planning=0.11, streaming_keys=5800, redo=3.5, launch_work=1.5e11)
    always_quantises = True

    @classmethod
    def supports(cls, device: Device) -> bool:
        return device.sm in (80, 86, 87, 89, 120, 121)

    def storage(self, call: AttentionInputs) -> Storage:
        return Storage(_RUN, unsigned_values=True, core_matrices=(True, True))

    def launch(self, work: PreparedInputs, precision: Precision, out: Tensor) -> None:
        call = work.call
        block_q, block_k = work.blocks.block_size if work.blocks else (128, _RUN)
        block_m, listed = math.gcd(block_q, 128), math.gcd(block_k, 128)
        params, kv = cuda.prepare(work, out, block_m, listed, self.storage(call))
        assert kv is not None
        inputs = Inputs(
            call.q.data_ptr(), *strides(call.q)[:3], kv.k8.data_ptr(), kv.v8.data_ptr(),
            block_q, int(math.log2(listed // _RUN)),
        )  # fmt: skip
        compiled_as = variant(out.dtype, padded_dim(call.head_dim), block_m)
        if dry_run.is_dry():
            return dry_run.note(compiled_as)
        work_tiles = call.q.shape[0] * call.heads * cdiv(call.seqlen_q, block_m)
        cuda.load(compiled_as, out.device).launch(work_tiles, params, inputs)

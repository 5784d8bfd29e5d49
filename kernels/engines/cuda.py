"""What the CUDA engines share: compiling their source folder, and the kernel's `Params`."""

import ctypes
import functools
import math
from ctypes import c_float, c_int32, c_int64, c_void_p
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...core.device import describe
from ...core.inputs import PreparedInputs
from ..jit import driver, nvrtc
from ..operands import Storage, bias_arguments, optional

if TYPE_CHECKING:
    from ..ops.quantise import Quantised


@dataclass(frozen=True)
class Variant:
    """One compilation of `csrc/<folder>/attention.cu`."""

    folder: str
    threads: int
    shared_bytes: int
    defines: tuple[tuple[str, int], ...]

    def options(self) -> dict[str, int]:
        return {**dict(self.defines), "THREADS": self.threads, "SHARED_BYTES": self.shared_bytes}

    def build(self, sm: int) -> bytes:
        return nvrtc.cubin(self.folder, sm, self.options())


@functools.cache
def load(variant: Variant, device: torch.device) -> driver.Kernel:
    image = variant.build(describe(device).native_sm)
    return driver.Kernel(image, "attend", variant.threads, variant.shared_bytes, device)


class Params(ctypes.Structure):  # mirrors csrc/common/params.cuh
    _fields_ = (
        ("out", c_void_p), ("out_batch", c_int64), ("out_head", c_int64), ("out_row", c_int64),
        ("bias", c_void_p), ("bias_batch", c_int64), ("bias_head", c_int64),
        ("bias_row", c_int32), ("biased", c_int32),
        ("order", c_void_p), ("order_batch", c_int64), ("order_head", c_int64),
        ("counts", c_void_p), ("indices", c_void_p),
        ("list_batch", c_int32), ("list_head", c_int32), ("list_row", c_int32),
        ("statistics", c_void_p), ("scales", c_void_p),
        ("batch", c_int32), ("heads", c_int32), ("gqa_ratio", c_int32),
        ("seqlen_q", c_int32), ("seqlen_k", c_int32), ("actual_dim", c_int32),
        ("qk_scale", c_float),
    )  # fmt: skip
    #: The tensors that the pointers point to, which must outlive the launch.
    operands: tuple[Any, ...]


def prepare(
    work: PreparedInputs,
    out: Tensor,
    block_m: int,
    block_n: int,
    storage: Storage | None,
) -> tuple[Params, "Quantised | None"]:
    """List the call's tiles of `block_m` x `block_n`. With a `storage`, k and v are quantised."""
    from ..ops.quantise import quantise
    from ..ops.tile_lists import key_bias, tile_list

    call, blocks = work.call, work.blocks
    bias = key_bias(call, blocks, block_n)
    tiles: tuple[Any, ...] = (None, None, 0, 0, 0)
    if blocks is not None or bias is not None:
        tiles = tile_list(call, blocks, bias, block_m, block_n).arguments()
    kv = work.quantised or (quantise(call, bias, storage, block_n) if storage else None)
    operands = (
        *optional(out, 3), *bias_arguments(bias), *optional(work.order, 2), *tiles,
        kv and kv.statistics, kv and kv.scales,
        call.q.shape[0], call.heads, call.gqa_ratio, call.seqlen_q, call.seqlen_k, call.head_dim,
        call.scale * math.log2(math.e),
    )  # fmt: skip
    params = Params(*(x.data_ptr() if isinstance(x, Tensor) else x for x in operands))
    params.operands = operands
    return params, kv

"""Launch the CUDA kernel for Hopper GPUs (sm90), which shares the portable one's preparation."""

import ctypes
import functools
from ctypes import c_float, c_int32, c_int64, c_void_p

import torch
from torch import Tensor

from ..core.blocks import cdiv
from ..core.call import Arranged, Call
from . import nvrtc
from .cuda_driver import Kernel, tensor_map
from .device.common import LOG2_E
from .operands import bias_arguments, optional
from .plan import key_bias, plan
from .quantise import quantise
from .tables import HOPPER_TILE, padded_dim

_THREADS = 384
_STAGES = 3


class _Params(ctypes.Structure):  # mirrors `Params` in device/hopper.cu
    _fields_ = (
        ("out", c_void_p), ("out_batch", c_int64), ("out_head", c_int64), ("out_row", c_int64),
        ("bias", c_void_p), ("bias_batch", c_int64), ("bias_head", c_int64),
        ("bias_row", c_int32), ("biased", c_int32),
        ("order", c_void_p), ("order_batch", c_int64), ("order_head", c_int64),
        ("counts", c_void_p), ("indices", c_void_p),
        ("list_batch", c_int32), ("list_head", c_int32), ("list_row", c_int32),
        ("statistics", c_void_p), ("steps", c_void_p), ("jobs_drawn", c_void_p),
        ("batch", c_int32), ("heads", c_int32), ("group", c_int32),
        ("queries", c_int32), ("keys", c_int32), ("dim", c_int32), ("scale", c_float),
    )  # fmt: skip


def defines(dtype: torch.dtype, width: int, eight_bit: bool) -> dict[str, int]:
    """What `device/hopper.cu` is compiled with."""
    tile_bytes = HOPPER_TILE * width * (1 if eight_bit else 2)
    # Queries, the ring, statistics and barriers, and no more: the rest serves as the L1 cache.
    shared = 2 * HOPPER_TILE * width + 2 * _STAGES * tile_bytes + eight_bit * 32 * width + 512
    return {
        "BF16": int(dtype == torch.bfloat16),
        "WIDTH": width,
        "EIGHT_BIT": int(eight_bit),
        "STAGES": _STAGES,
        "SHARED_BYTES": shared,
    }


@functools.cache
def _kernel(device: torch.device, dtype: torch.dtype, width: int, eight_bit: bool) -> Kernel:
    settings = defines(dtype, width, eight_bit)
    return Kernel(nvrtc.cubin("hopper.cu", "sm_90a", settings), "attend", settings["SHARED_BYTES"])


class Hopper:
    """Takes head dims to 128, blocks of whole tiles, and masks that apply to keys alone."""

    def has_eight_bit(self, call: Call) -> bool:
        return True

    def run(self, work: Arranged, eight_bit: bool, out: Tensor) -> None:
        call, blocks = work.call, work.blocks
        jobs_drawn = call.q.new_zeros(1, dtype=torch.int32)
        width, tile = padded_dim(call.dim), HOPPER_TILE
        bias = key_bias(call, blocks, tile)
        every_tile = blocks is None and bias is None  # then the kernel needs no list
        tiles = (
            (None, None, 0, 0, 0)
            if every_tile
            else plan(call, blocks, bias, tile, tile).arguments()
        )
        scales: tuple[Tensor | None, ...] = (None, None)
        if eight_bit:
            int8 = quantise(call, bias, tile, unsigned_values=True)
            k, v = tensor_map(int8.k8, tile, width), tensor_map(int8.v8, width, tile)
            scales = (int8.statistics, int8.steps)
        else:
            k, v = tensor_map(call.k, tile, 128), tensor_map(call.v, tile, 128)
        batch = call.q.shape[0]
        fields = (
            *optional(out, 3), *bias_arguments(bias), *optional(work.order, 2),
            *tiles, *scales, jobs_drawn,
            batch, call.heads, call.group, call.queries, call.keys, call.dim,
            call.scale * LOG2_E.value,
        )  # fmt: skip
        params = _Params(*(x.data_ptr() if isinstance(x, Tensor) else x for x in fields))
        jobs = batch * call.heads * cdiv(call.queries, tile)
        processors = torch.cuda.get_device_properties(out.device).multi_processor_count
        _kernel(out.device, out.dtype, width, eight_bit).launch(
            min(jobs, processors), _THREADS, tensor_map(call.q, tile, 128), k, v, params
        )

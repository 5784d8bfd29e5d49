"""Prepare k and v for the 8-bit kernels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.blocks import cdiv
from ..core.call import Call
from .device.quantise import channel_statistics, quantise_tiles
from .launcher import launch
from .operands import optional, rows
from .tables import padded_dim

_SAMPLES = 256


@dataclass(frozen=True)
class Quantised:
    """INT8 tiles, zero-padded to whole tiles and to the padded head dim (`width`).

    k = k8 * step * balance + mean and v = v8 * step * spread + mean, with a step for each tile and
    the other terms for each channel. Queries are multiplied by the balance when they are read.

    Value tiles are transposed, and within 16 keys position 4t + 2a + b holds key 8a + 2t + b. That
    is the order in which a tensor core leaves the scores in a thread's registers, so the weights
    feed the second product without moving between threads.
    """

    k8: Tensor  # [batch, kv_heads, tiles * tile, width]
    v8: Tensor  # [batch, kv_heads, tiles * width, tile]
    steps: Tensor  # [batch, kv_heads, tiles, 2]: of k, of v
    statistics: Tensor  # [batch, kv_heads, 4, width]
    #: [batch, kv_heads, tiles, width]: 128 times each channel's sum over the tile, plus MAGIC_BITS.
    #: None when v8 is stored unsigned, with 128 added.
    offsets: Tensor | None


def quantise(call: Call, bias: Tensor | None, tile: int, unsigned_values: bool) -> Quantised:
    batch, kv_heads = call.k.shape[:2]
    tiles, width = cdiv(call.keys, tile), padded_dim(call.dim)

    def new(dtype: torch.dtype, *shape: int) -> Tensor:
        return call.k.new_empty((batch, kv_heads, *shape), dtype=dtype)

    result = Quantised(
        new(torch.int8, tiles * tile, width),
        new(torch.int8, tiles * width, tile),
        new(torch.float32, tiles, 2),
        new(torch.float32, 4, width),
        None if unsigned_values else new(torch.int32, tiles, width),
    )
    padding = optional(bias if call.mask is not None and call.mask.shape[1] == 1 else None, 1)
    inputs = (*rows(call.k), *rows(call.v), *padding, result.statistics)
    launch(
        channel_statistics, batch * kv_heads,
        *rows(call.q), *inputs, kv_heads, call.group, call.queries, call.keys,
        DIM=call.dim, WIDTH=width, SAMPLES=_SAMPLES, num_warps=16,
    )  # fmt: skip
    launch(
        quantise_tiles, batch * kv_heads * tiles,
        *inputs, result.k8, result.v8, result.steps, result.offsets, kv_heads, call.keys,
        DIM=call.dim, WIDTH=width, TILE=tile, num_warps=8,
    )  # fmt: skip
    return result

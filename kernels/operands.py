"""Hand tensors to the kernels."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Storage:
    """How a kernel wants its keys and values in INT8. See `ops.quantise.Quantised`."""

    block_n: int
    unsigned_values: bool
    #: For k and for v: whether a tile is stored as the tensor cores read it, with no swizzle. That
    #: is in slabs of 32 columns, each a row of 8 x 16 matrices, left and right half in turn.
    core_matrices: tuple[bool, bool] = (False, False)
    #: Keeps v's scales from falling far below the usual one. That is for a kernel that folds their
    #: ratios into 8-bit weights, and sums those.
    even_v_scales: bool = False


def padded_dim(dim: int) -> int:
    """The head dim that a kernel is compiled for."""
    return max(64, 1 << (dim - 1).bit_length())


def aligned(x: Tensor) -> Tensor:
    """`x` with rows that can be read 16 bytes at a time. Usual layouts are not copied."""
    if x.shape[3] % 8:
        return F.pad(x, (0, -x.shape[3] % 8)).contiguous()
    batch, head, row, channel = strides(x)
    if channel != 1 or x.data_ptr() % 16 or (batch | head | row) % 8:
        return x.clone(memory_format=torch.contiguous_format)
    return x


def strides(x: Tensor) -> list[int]:
    """Strides, with 0 on axes of size 1 so that those broadcast."""
    return [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]


def row_arguments(x: Tensor) -> tuple[Tensor, int, int, int]:
    """An aligned tensor and its batch, head and row strides, in units of 8 elements."""
    batch, head, row = strides(x)[:3]
    return x, batch // 8, head // 8, row // 8


def bias_arguments(bias: Tensor | None) -> tuple[Any, ...]:
    """A `tile_lists.key_bias`, its strides, and the number of keys that it covers."""
    return (*optional(bias, 3), 0 if bias is None else bias.shape[3])


def optional(x: Tensor | None, axes: int) -> tuple[Any, ...]:
    """A tensor that may be absent, and the strides of its first `axes` axes."""
    if x is None:
        return (None,) + (0,) * axes
    return (x.view(torch.uint8) if x.dtype == torch.bool else x, *strides(x)[:axes])

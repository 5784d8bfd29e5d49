"""Helpers that the Triton kernels share."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from ..jit.triton_launch import UNALIGNED

LOG2_E = tl.constexpr(1.4426950408889634)
#: Additive masks are clamped here, so that the dtype's lowest value stays finite in log2 units.
LOWEST_BIAS = tl.constexpr(-1e38)
#: Below every score: a running maximum that starts here never forms inf - inf.
LOWEST = tl.constexpr(-3e38)
#: 1.5 * 2**23 and its bits. Floats near it are integers, so one add converts in either direction.
MAGIC = tl.constexpr(12582912.0)
MAGIC_BITS = tl.constexpr(0x4B400000)

#: Rows of the per-channel statistics, [batch, kv_heads, 4, dim].
KEY_MEAN, BALANCE, VALUE_MEAN, VALUE_SPREAD = (tl.constexpr(row) for row in range(4))
#: What a token mask does to a tile. In between is the number of its pieces that need masking; the
#: pieces after those are hidden.
HIDDEN, FULL = tl.constexpr(0), tl.constexpr(127)
#: A listed tile has this many bits, and above them the number of its pieces less one.
TILE_BITS, TILE_NUMBER = tl.constexpr(28), tl.constexpr((1 << 28) - 1)


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, without the recompilation that Triton does for special integer values."""
    hints = function.__annotations__
    integers = [name for name, hint in hints.items() if hint is tl.int32 or hint is tl.int64]
    unaligned = [name for name in hints if name in UNALIGNED]
    return triton.jit(function, do_not_specialize=integers + unaligned)


def padded_heads(heads: int) -> int:
    """For a kernel that holds all heads at once. Up to 32 share one compilation."""
    return max(32, 1 << (heads - 1).bit_length())


@triton.jit
def load_rows(
    x: tl.tensor,
    offsets: tl.tensor,
    live: tl.tensor,
    ACTUAL_DIM: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """[rows, HEAD_DIM], zero where not live or past ACTUAL_DIM. Offsets count 8 elements."""
    channels = tl.arange(0, HEAD_DIM)[None, :]
    return tl.load(
        x + offsets[:, None] * 8 + channels, live[:, None] & (channels < ACTUAL_DIM), 0.0
    )


@triton.jit
def spread_out(tokens: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Rows to sample, in golden-ratio steps: even, and blind to any grid."""
    return (((tl.arange(0, COUNT).to(tl.int64) * 2654435769) & 0xFFFFFFFF) * tokens) >> 32


@triton.jit
def largest(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """max |x| of fp32 values. Comparing the bits keeps a NaN, which `tl.max` may drop."""
    bits = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    return tl.max(bits, AXIS).to(tl.float32, bitcast=True)


@triton.jit
def rounded(x: tl.tensor) -> tl.tensor:
    """The nearest int32 to small fp32 values."""
    return (x + MAGIC).to(tl.int32, bitcast=True) - MAGIC_BITS


@triton.jit
def log2_bias(mask: tl.tensor) -> tl.tensor:
    """Mask entries (bytes for a bool mask) as what they add to a score, in log2 units."""
    if mask.dtype.is_int():
        bias = tl.where(mask != 0, 0.0, -float("inf"))
    else:
        wide = mask.to(tl.float32)
        bias = tl.where(wide == -float("inf"), wide, tl.maximum(wide, LOWEST_BIAS) * LOG2_E)
    return bias

"""Turn k and v into INT8 tiles.

Centring keys and quantising by block follow SageAttention (Zhang et al.); moving the scale of
outlier channels between q and k follows SmoothQuant (Xiao et al.).
"""

import triton
import triton.language as tl

from .common import (
    BALANCE,
    KEY_MEAN,
    MAGIC_BITS,
    VALUE_MEAN,
    VALUE_SPREAD,
    kernel,
    largest,
    load_rows,
    rounded,
    spread_out,
)


@triton.jit
def _moments(x: tl.tensor, live: tl.tensor) -> tl.tuple:
    """Mean and variance of each channel over the live rows."""
    count = tl.maximum(tl.sum(live.to(tl.float32)), 1.0)
    mean = tl.sum(x, 0) / count
    centred = tl.where(live[:, None], x - mean[None, :], 0.0)
    return mean, tl.sum(centred * centred, 0) / count


@triton.jit
def _relative(power: tl.tensor, FLOOR: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    """Each channel's power over the mean. The floor covers what the sample may have missed."""
    mean = tl.sum(power) / DIM
    usable = (mean > 1e-30) & (mean < 1e38)
    return tl.where(usable, power / tl.where(usable, mean, 1.0) + FLOOR, 1.0)


@kernel
def channel_statistics(
    q: tl.tensor, q_batch: tl.int64, q_head: tl.int64, q_row: tl.int64,
    k: tl.tensor, k_batch: tl.int64, k_head: tl.int64, k_row: tl.int64,
    v: tl.tensor, v_batch: tl.int64, v_head: tl.int64, v_row: tl.int64,
    bias: tl.tensor, bias_batch: tl.int64, statistics: tl.tensor,
    kv_heads: tl.int32, group: tl.int32, queries: tl.int32, keys: tl.int32,
    DIM: tl.constexpr, WIDTH: tl.constexpr, SAMPLES: tl.constexpr,
) -> None:  # fmt: skip
    """Estimate shifts and scales per channel from a few rows.

    Attention is invariant to all four, so a poor estimate costs precision and nothing else.
    """
    program = tl.program_id(0)
    batch, head = program // kv_heads, program % kv_heads
    sample, rows = tl.arange(0, SAMPLES), spread_out(keys, SAMPLES)
    live = sample >= 0
    q_offsets = batch * q_batch + (head * group + sample % group) * q_head
    q_offsets += spread_out(queries, SAMPLES) * q_row
    x = load_rows(q, q_offsets, live, DIM, WIDTH).to(tl.float32)
    q_power = _relative(tl.sum(x * x, 0), 1 / 4096, DIM)
    if bias is not None:
        live = tl.load(bias + batch * bias_batch + rows) > -1000.0  # padding may hold anything

    row = statistics + program * 4 * WIDTH + tl.arange(0, WIDTH)
    x = load_rows(k, batch * k_batch + head * k_head + rows * k_row, live, DIM, WIDTH)
    mean, variance = _moments(x.to(tl.float32), live)
    tl.store(row + KEY_MEAN * WIDTH, mean)
    tl.store(row + BALANCE * WIDTH, tl.sqrt(tl.sqrt(_relative(variance, 1 / 4096, DIM) / q_power)))

    x = load_rows(v, batch * v_batch + head * v_head + rows * v_row, live, DIM, WIDTH)
    mean, variance = _moments(x.to(tl.float32), live)
    tl.store(row + VALUE_MEAN * WIDTH, mean)
    tl.store(row + VALUE_SPREAD * WIDTH, tl.sqrt(_relative(variance, 1 / 16, DIM)))


@triton.jit
def _to_int8(x: tl.tensor, live: tl.tensor, mean: tl.tensor, spread: tl.tensor) -> tl.tuple:
    """A tile's (x - mean) / spread as int32 in [-127, 127], and the size of one step."""
    x = (x.to(tl.float32) - tl.load(mean)[None, :]) * (1.0 / tl.load(spread))[None, :]
    x = tl.where(live[:, None], x, 0.0)
    step = largest(x, None) / 127
    return rounded(x * (1.0 / tl.maximum(step, 1e-37))), step


@kernel
def quantise_tiles(
    k: tl.tensor, k_batch: tl.int64, k_head: tl.int64, k_row: tl.int64,
    v: tl.tensor, v_batch: tl.int64, v_head: tl.int64, v_row: tl.int64,
    bias: tl.tensor, bias_batch: tl.int64, statistics: tl.tensor,
    k8: tl.tensor, v8: tl.tensor, steps: tl.tensor, offsets: tl.tensor,
    kv_heads: tl.int32, keys: tl.int32,
    DIM: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One program a tile. The layouts are described at `kernels.quantise.Quantised`."""
    program = tl.program_id(0).to(tl.int64)
    tiles = tl.cdiv(keys, TILE)
    pair, first = tl.program_id(0) // tiles, tl.program_id(0) % tiles * TILE
    batch, head = pair // kv_heads, pair % kv_heads
    within, channels = tl.arange(0, TILE), tl.arange(0, WIDTH)
    row = statistics + pair * 4 * WIDTH + channels
    tile = program * TILE * WIDTH

    rows = first + within
    live = rows < keys
    if bias is not None:
        live &= tl.load(bias + batch * bias_batch + rows) != -float("inf")
    x = load_rows(k, batch * k_batch + head * k_head + rows * k_row, live, DIM, WIDTH)
    x, step = _to_int8(x, live, row + KEY_MEAN * WIDTH, row + BALANCE * WIDTH)
    tl.store(k8 + tile + within[:, None] * WIDTH + channels[None, :], x.to(tl.int8))
    tl.store(steps + program * 2, step)

    rows = first + (within & ~14) + ((within & 2) << 2) + ((within & 12) >> 1)
    live = rows < keys
    if bias is not None:
        live &= tl.load(bias + batch * bias_batch + rows) != -float("inf")
    x = load_rows(v, batch * v_batch + head * v_head + rows * v_row, live, DIM, WIDTH)
    x, step = _to_int8(x, live, row + VALUE_MEAN * WIDTH, row + VALUE_SPREAD * WIDTH)
    if offsets is None:
        x += 128
    else:
        tl.store(offsets + program * WIDTH + channels, tl.sum(x, 0) * 128 + MAGIC_BITS)
    tl.store(v8 + tile + within[:, None] + channels[None, :] * TILE, x.to(tl.int8))
    tl.store(steps + program * 2 + 1, step)

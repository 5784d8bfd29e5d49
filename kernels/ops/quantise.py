"""Turn k and v into INT8 tiles.

Centring keys and quantising by block follow SageAttention (Zhang et al.); moving the scale of
outlier channels between q and k follows SmoothQuant (Xiao et al.).
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...core.blocks import cdiv
from ...core.inputs import AttentionInputs
from ..jit.triton_launch import launch
from ..operands import Storage, optional, padded_dim, row_arguments
from .common import (
    BALANCE,
    KEY_MEAN,
    LOWEST,
    MAGIC_BITS,
    VALUE_MEAN,
    VALUE_SPREAD,
    kernel,
    largest,
    load_rows,
    rounded,
    spread_out,
)

_SAMPLES = 256
_SCORED_AT_ONCE = 128
#: A key counts as a sink from this share of the mean query's weight...
_SINK = tl.constexpr(1 / 64)
#: ...if all such keys together have this much, and a value with under this much of the usual power.
_SINKS, _SMALL_VALUE = tl.constexpr(0.25), tl.constexpr(0.25)
#: Keeps a constant tile's inverse scale, and sums of it, far from overflow.
_LEAST_SCALE = tl.constexpr(2.0**-60)


@dataclass(frozen=True)
class Quantised:
    """INT8 tiles, zero-padded to whole tiles and to the padded head dim (`head_dim`).

    k = k8 * scale * balance + mean and v = v8 * scale * spread + mean, with a scale for each tile
    and the other terms for each channel. Queries are multiplied by the balance when they are read.

    Value tiles are transposed, and within 16 keys position 4t + 2a + b holds key 8a + 2t + b. That
    is the order in which a tensor core leaves the scores in a thread's registers, so the weights
    feed the second product without moving between threads.

    Where no mask tells them apart, the keys that one entry of the tile list stands for are
    shuffled, in a way that the head's values decide. The kernels dither by position, and the same
    error in every step of a render would add up.
    """

    k8: Tensor  # [batch, kv_heads, tiles * block_n, head_dim]
    v8: Tensor  # [batch, kv_heads, tiles * head_dim, block_n]
    scales: Tensor  # [batch, kv_heads, tiles, 4]: k's, v's, and the log2 and inverse of v's
    statistics: Tensor  # [batch, kv_heads, 4, head_dim]
    #: [batch, kv_heads, tiles, head_dim]: 128 times each channel's sum over the tile, plus
    #: MAGIC_BITS. None when v8 is stored unsigned, with 128 added.
    offsets: Tensor | None
    #: [batch, kv_heads], under `even_v_scales`.
    least_v_range: Tensor | None
    storage: Storage

    def arguments(self) -> tuple[Any, ...]:
        """For a kernel that fills tiles: the tensors, and how many tiles a head has."""
        tensors = (self.statistics, self.least_v_range, self.k8, self.v8, self.scales, self.offsets)
        return *tensors, self.scales.shape[2]

    def options(self) -> dict[str, bool]:
        return dict(zip(("K_MATRICES", "V_MATRICES"), self.storage.core_matrices, strict=True))


def quantise(
    call: AttentionInputs, bias: Tensor | None, storage: Storage, listed: int
) -> Quantised:
    """An entry of the tile list stands for `listed` keys, a power of two from a tile to 128."""
    result = empty_tiles(call, bias, storage, call.seqlen_k)
    shuffled = listed if bias is None and not call.causal else 1
    fill_tiles(result, call.k, call.v, _padding(call, bias), shuffled)
    return result


def empty_tiles(
    call: AttentionInputs, bias: Tensor | None, storage: Storage, keys: int
) -> Quantised:
    """With the statistics of the call's keys and values, and room for so many."""
    (batch, kv_heads), block_n = call.k.shape[:2], storage.block_n
    tiles, head_dim = cdiv(keys, block_n), padded_dim(call.head_dim)

    def new(dtype: torch.dtype, *shape: int) -> Tensor:
        return call.k.new_empty((batch, kv_heads, *shape), dtype=dtype)

    result = Quantised(
        new(torch.int8, tiles * block_n, head_dim),
        new(torch.int8, tiles * head_dim, block_n),
        new(torch.float32, tiles, 4),
        new(torch.float32, 4, head_dim),
        None if storage.unsigned_values else new(torch.int32, tiles, head_dim),
        new(torch.float32) if storage.even_v_scales else None,
        storage,
    )
    padding, scores = optional(_padding(call, bias), 1), new(torch.float32, call.seqlen_k)
    sizes = (kv_heads, call.gqa_ratio, call.seqlen_q, call.seqlen_k)
    inputs = (*row_arguments(call.q), *sizes, *row_arguments(call.k))
    launch(
        score_keys, batch * kv_heads * cdiv(call.seqlen_k, _SCORED_AT_ONCE),
        *inputs, *padding, scores, call.scale,
        ACTUAL_DIM=call.head_dim, HEAD_DIM=head_dim, KEYS=_SCORED_AT_ONCE, STEP=64,
    )  # fmt: skip
    launch(
        channel_statistics, batch * kv_heads,
        *inputs, *row_arguments(call.v), *padding, result.statistics, result.least_v_range, scores,
        ACTUAL_DIM=call.head_dim, HEAD_DIM=head_dim, SAMPLES=_SAMPLES, num_warps=16,
    )  # fmt: skip
    return result


def fill_tiles(
    into: Quantised, k: Tensor, v: Tensor, padding: Tensor | None = None, shuffled: int = 1
) -> None:
    """As many of the first tiles as these keys fill."""
    (batch, kv_heads, keys, dim), block_n = k.shape, into.storage.block_n
    launch(
        quantise_tiles, batch * kv_heads * cdiv(keys, block_n),
        *row_arguments(k), *row_arguments(v), *optional(padding, 1), *into.arguments(),
        kv_heads, keys, shuffled,
        ACTUAL_DIM=dim, HEAD_DIM=padded_dim(dim), BLOCK_N=block_n, **into.options(),
        num_warps=8 if block_n > 32 else 2,
    )  # fmt: skip


def _padding(call: AttentionInputs, bias: Tensor | None) -> Tensor | None:
    """The bias, if it is the call's mask and hides the same keys from every head."""
    return bias if call.mask is not None and call.mask.shape[1] == 1 else None


@triton.jit
def _moments(x: tl.tensor, live: tl.tensor) -> tl.tuple:
    """Mean and variance of each channel over the live rows."""
    count = tl.maximum(tl.sum(live.to(tl.float32)), 1.0)
    mean = tl.sum(x, 0) / count
    centred = tl.where(live[:, None], x - mean[None, :], 0.0)
    return mean, tl.sum(centred * centred, 0) / count


@triton.jit
def _relative(power: tl.tensor, FLOOR: tl.constexpr, ACTUAL_DIM: tl.constexpr) -> tl.tensor:
    """Each channel's power over the mean. The floor covers what the sample may have missed."""
    mean = tl.sum(power) / ACTUAL_DIM
    usable = (mean > 1e-30) & (mean < 1e38)
    return tl.where(usable, power / tl.where(usable, mean, 1.0) + FLOOR, 1.0)


@triton.jit
def _sample_queries(
    q: tl.tensor, strides: tl.tuple, pair: tl.tensor, kv_heads: tl.tensor, gqa_ratio: tl.tensor,
    seqlen_q: tl.tensor, ACTUAL_DIM: tl.constexpr, HEAD_DIM: tl.constexpr, COUNT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Rows of all the query heads that share one key head."""
    sample = tl.arange(0, COUNT)
    heads = pair % kv_heads * gqa_ratio + sample % gqa_ratio
    offsets = pair // kv_heads * strides[0] + heads * strides[1]
    offsets += spread_out(seqlen_q, COUNT) * strides[2]
    return load_rows(q, offsets, sample >= 0, ACTUAL_DIM, HEAD_DIM).to(tl.float32)


@kernel
def score_keys(
    q: tl.tensor, q_batch: tl.int64, q_head: tl.int64, q_row: tl.int64,
    kv_heads: tl.int32, gqa_ratio: tl.int32, seqlen_q: tl.int32, seqlen_k: tl.int32,
    k: tl.tensor, k_batch: tl.int64, k_head: tl.int64, k_row: tl.int64,
    bias: tl.tensor, bias_batch: tl.int64, scores: tl.tensor, scale: tl.float32,
    ACTUAL_DIM: tl.constexpr, HEAD_DIM: tl.constexpr, KEYS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """The mean query's score of every key, since a sample would miss a sink."""
    parts = tl.cdiv(seqlen_k, KEYS)
    pair, first = tl.program_id(0) // parts, tl.program_id(0) % parts * KEYS
    x = _sample_queries(q, (q_batch, q_head, q_row), pair, kv_heads, gqa_ratio, seqlen_q,
                        ACTUAL_DIM, HEAD_DIM, STEP)  # fmt: skip
    mean, base = (
        tl.sum(x, 0) * (scale / STEP),
        pair // kv_heads * k_batch + pair % kv_heads * k_head,
    )
    for start in range(first, tl.minimum(first + KEYS, seqlen_k), STEP):
        rows = start + tl.arange(0, STEP)
        live = rows < seqlen_k
        x = load_rows(k, base + rows * k_row, live, ACTUAL_DIM, HEAD_DIM).to(tl.float32)
        score = tl.sum(x * mean[None, :], 1)
        if bias is not None:
            shown = tl.load(bias + pair // kv_heads * bias_batch + rows, live, 0.0) > -1000.0
            score = tl.where(shown, score, LOWEST)
        tl.store(scores + pair.to(tl.int64) * seqlen_k + rows, score, live)


@triton.jit
def _heavy_keys(scores: tl.tensor, seqlen_k: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """The best key of each residue modulo COUNT, and its weight: zero unless it may be a sink."""
    places = tl.arange(0, 16)[:, None] * COUNT + tl.arange(0, COUNT)[None, :]
    best, total = tl.full(places.shape, LOWEST, tl.float32), tl.zeros(places.shape, tl.float32)
    rows = tl.zeros(places.shape, tl.int32)
    for start in range(0, seqlen_k, 16 * COUNT):
        score = tl.load(scores + start + places, start + places < seqlen_k, -float("inf"))
        rows, top = tl.where(score > best, start + places, rows), tl.maximum(best, score)
        best, total = top, total * tl.exp(best - top) + tl.exp(score - top)
    top, own = tl.max(best), tl.max(best, 0)
    weights = tl.exp(own - top) / tl.sum(total * tl.exp(best - top))
    rows = tl.max(tl.where(best == own[None, :], rows, 0), 0)
    return rows, tl.where(weights > _SINK, weights, 0.0)


@kernel
def channel_statistics(
    q: tl.tensor, q_batch: tl.int64, q_head: tl.int64, q_row: tl.int64,
    kv_heads: tl.int32, gqa_ratio: tl.int32, seqlen_q: tl.int32, seqlen_k: tl.int32,
    k: tl.tensor, k_batch: tl.int64, k_head: tl.int64, k_row: tl.int64,
    v: tl.tensor, v_batch: tl.int64, v_head: tl.int64, v_row: tl.int64,
    bias: tl.tensor, bias_batch: tl.int64, statistics: tl.tensor, least_v_range: tl.tensor,
    scores: tl.tensor,
    ACTUAL_DIM: tl.constexpr, HEAD_DIM: tl.constexpr, SAMPLES: tl.constexpr,
) -> None:  # fmt: skip
    """Estimate shifts and scales per channel from a few rows.

    Attention is invariant to all four, so a poor estimate costs precision and nothing else.

    An attention sink takes most of the weight and has a small value, so the output is small too,
    and a rounding step of that value would swamp it. Values are then centred on the sink's, and the
    keys' centre moves by under a step to put the sink's key on the grid. That makes both exact.
    """
    program = tl.program_id(0)
    batch, head = program // kv_heads, program % kv_heads
    k_base, v_base = batch * k_batch + head * k_head, batch * v_batch + head * v_head
    rows = spread_out(seqlen_k, SAMPLES)
    live = rows >= 0
    if bias is not None:
        live = tl.load(bias + batch * bias_batch + rows) > -1000.0  # padding may hold anything
    row = statistics + program * 4 * HEAD_DIM + tl.arange(0, HEAD_DIM)

    values = load_rows(v, v_base + rows * v_row, live, ACTUAL_DIM, HEAD_DIM)
    mean, variance = _moments(values.to(tl.float32), live)
    heavy, weights = _heavy_keys(scores + program.to(tl.int64) * seqlen_k, seqlen_k, SAMPLES)
    share = tl.sum(weights)
    has_sink = share > _SINKS
    if has_sink:
        theirs = load_rows(v, v_base + heavy * v_row, weights > 0, ACTUAL_DIM, HEAD_DIM)
        sink = tl.sum(theirs.to(tl.float32) * weights[:, None], 0) / share
        has_sink = tl.sum(sink * sink) < _SMALL_VALUE * tl.sum(mean * mean + variance)
        variance += tl.where(has_sink, (mean - sink) * (mean - sink), 0.0)
        mean = tl.where(has_sink, sink, mean)
    spread = tl.sqrt(_relative(variance, 1 / 16, ACTUAL_DIM))
    tl.store(row + VALUE_MEAN * HEAD_DIM, mean)
    tl.store(row + VALUE_SPREAD * HEAD_DIM, spread)
    if least_v_range is not None:  # by the mean deviation, which one huge value moves little
        deviations = tl.where(live[:, None], tl.abs(values - mean[None, :]), 0.0)
        usual = tl.sum(tl.sum(deviations, 0) / spread) / (SAMPLES * ACTUAL_DIM)
        tl.store(least_v_range + program, 2 * usual)

    x = load_rows(k, k_base + rows * k_row, live, ACTUAL_DIM, HEAD_DIM)
    mean, variance = _moments(x.to(tl.float32), live)
    apart = tl.zeros((HEAD_DIM,), tl.float32)
    if has_sink:
        away = load_rows(k, k_base + heavy * k_row, weights > 0, ACTUAL_DIM, HEAD_DIM)
        apart = tl.sum((away.to(tl.float32) - mean[None, :]) * weights[:, None], 0) / share
        variance += apart * apart * _SINK  # its channels may be flat in every other key
    x = _sample_queries(q, (q_batch, q_head, q_row), program, kv_heads, gqa_ratio, seqlen_q,
                        ACTUAL_DIM, HEAD_DIM, SAMPLES)  # fmt: skip
    q_power = _relative(tl.sum(x * x, 0), 1 / 4096, ACTUAL_DIM)
    balance = tl.sqrt(tl.sqrt(_relative(variance, 1 / 4096, ACTUAL_DIM) / q_power))
    tl.store(row + BALANCE * HEAD_DIM, balance)
    step = (tl.max(tl.abs(apart) / balance) / 127 + _LEAST_SCALE) * balance
    tl.store(row + KEY_MEAN * HEAD_DIM, mean + apart - rounded(apart / step) * step)


@triton.jit
def _to_int8(
    x: tl.tensor, live: tl.tensor, mean: tl.tensor, spread: tl.tensor, least_range: tl.tensor
) -> tl.tuple:
    """A tile's (x - mean) / spread as int32 in [-127, 127], and its scale."""
    x = (x.to(tl.float32) - tl.load(mean)[None, :]) * (1.0 / tl.load(spread))[None, :]
    x = tl.where(live[:, None], x, 0.0)
    reach = largest(x, None)
    scale = tl.where(reach < least_range, least_range, reach) / 127 + _LEAST_SCALE  # keeps a NaN
    return rounded(x * (1.0 / scale)), scale


@triton.jit
def _place(
    row: tl.tensor, column: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CORE_MATRICES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if CORE_MATRICES:
        matrix = column // 32 * (ROWS // 4) + row // 8 * 2 + column // 16 % 2
        place = matrix * 128 + row % 8 * 16 + column % 16
    else:
        place = row * COLUMNS + column
    return place


@triton.jit
def value_order(BLOCK_N: tl.constexpr) -> tl.tensor:
    """The key of a tile that each position of its values holds."""
    within = tl.arange(0, BLOCK_N)
    return (within & ~14) + ((within & 2) << 2) + ((within & 12) >> 1)


@triton.jit
def store_keys(
    x: tl.tensor, keys: tl.tensor, live: tl.tensor, tiles: tl.tuple, pair: tl.tensor,
    tile: tl.tensor, CORE_MATRICES: tl.constexpr,
) -> None:  # fmt: skip
    """Quantise one tile, counted through all heads. The rows of x are these `keys` of it."""
    statistics, k8, scales = tiles
    BLOCK_N: tl.constexpr = x.shape[0]
    HEAD_DIM: tl.constexpr = x.shape[1]
    channels = tl.arange(0, HEAD_DIM)
    row = statistics + pair * 4 * HEAD_DIM + channels
    x, scale = _to_int8(x, live, row + KEY_MEAN * HEAD_DIM, row + BALANCE * HEAD_DIM, 0.0)
    places = _place(keys[:, None], channels[None, :], BLOCK_N, HEAD_DIM, CORE_MATRICES)
    tl.store(k8 + tile * BLOCK_N * HEAD_DIM + places, x.to(tl.int8))
    tl.store(scales + tile * 4, scale)


@triton.jit
def store_values(
    x: tl.tensor, live: tl.tensor, tiles: tl.tuple, least_v_range: tl.tensor, offsets: tl.tensor,
    pair: tl.tensor, tile: tl.tensor, CORE_MATRICES: tl.constexpr,
) -> None:  # fmt: skip
    """The same for values, whose rows are in `value_order`."""
    statistics, v8, scales = tiles
    BLOCK_N: tl.constexpr = x.shape[0]
    HEAD_DIM: tl.constexpr = x.shape[1]
    within, channels = tl.arange(0, BLOCK_N), tl.arange(0, HEAD_DIM)
    row, least = statistics + pair * 4 * HEAD_DIM + channels, 0.0
    if least_v_range is not None:
        least = tl.load(least_v_range + pair)
    x, scale = _to_int8(x, live, row + VALUE_MEAN * HEAD_DIM, row + VALUE_SPREAD * HEAD_DIM, least)
    if offsets is None:
        x += 128
    else:
        tl.store(offsets + tile * HEAD_DIM + channels, tl.sum(x, 0) * 128 + MAGIC_BITS)
    places = _place(channels[None, :], within[:, None], HEAD_DIM, BLOCK_N, CORE_MATRICES)
    tl.store(v8 + tile * BLOCK_N * HEAD_DIM + places, x.to(tl.int8))
    tl.store(scales + tile * 4 + 1, scale)
    tl.store(scales + tile * 4 + 2, tl.log2(scale))
    tl.store(scales + tile * 4 + 3, 1.0 / scale)


@kernel
def quantise_tiles(
    k: tl.tensor, k_batch: tl.int64, k_head: tl.int64, k_row: tl.int64,
    v: tl.tensor, v_batch: tl.int64, v_head: tl.int64, v_row: tl.int64,
    bias: tl.tensor, bias_batch: tl.int64, statistics: tl.tensor, least_v_range: tl.tensor,
    k8: tl.tensor, v8: tl.tensor, scales: tl.tensor, offsets: tl.tensor, all_tiles: tl.int64,
    kv_heads: tl.int32, seqlen_k: tl.int32, shuffled: tl.int32,
    ACTUAL_DIM: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_N: tl.constexpr,
    K_MATRICES: tl.constexpr, V_MATRICES: tl.constexpr,
) -> None:  # fmt: skip
    """One program a tile. The layouts are described at `Quantised`."""
    tiles = tl.cdiv(seqlen_k, BLOCK_N)
    pair, first = tl.program_id(0) // tiles, tl.program_id(0) % tiles * BLOCK_N
    batch, head = pair // kv_heads, pair % kv_heads
    within, tile = tl.arange(0, BLOCK_N), pair * all_tiles + first // BLOCK_N

    seed = tl.load(statistics + (pair * 4 + VALUE_MEAN) * HEAD_DIM).to(tl.int32, bitcast=True)
    flips = ((seed + (first & -shuffled)).to(tl.int64) * 2654435769 >> 25).to(tl.int32)
    flips = tl.where(first | (shuffled - 1) < seqlen_k, flips & (shuffled - 1), 0)

    rows = (first + within) ^ flips
    live = rows < seqlen_k
    if bias is not None:
        live &= tl.load(bias + batch * bias_batch + rows) != -float("inf")
    x = load_rows(k, batch * k_batch + head * k_head + rows * k_row, live, ACTUAL_DIM, HEAD_DIM)
    store_keys(x, within, live, (statistics, k8, scales), pair, tile, K_MATRICES)

    rows = (first + value_order(BLOCK_N)) ^ flips
    live = rows < seqlen_k
    if bias is not None:
        live &= tl.load(bias + batch * bias_batch + rows) != -float("inf")
    x = load_rows(v, batch * v_batch + head * v_head + rows * v_row, live, ACTUAL_DIM, HEAD_DIM)
    store_values(x, live, (statistics, v8, scales), least_v_range, offsets, pair, tile, V_MATRICES)

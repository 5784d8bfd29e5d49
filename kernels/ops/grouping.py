"""Gather ordered tokens, summarise the keys, and rank their runs.

Fused twins of the functions in `reference.grouping`. Tensors must be 16-bit and aligned.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...core.blocks import cdiv
from ..jit.triton_launch import launch
from ..operands import padded_dim, row_arguments, strides
from ..reference import grouping as twin
from ..reference.grouping import CLUSTERS, Keys, Queries, Ranking, summaries_for
from ..reference.ordering import BLOCK, FEATURES, RUN, Side
from .common import LOG2_E, LOWEST, kernel, load_rows
from .quantise import Quantised, store_keys, store_values, value_order

LEVELS, _LEVEL_WIDTH = tl.constexpr(twin.LEVELS), tl.constexpr(twin.LEVEL_WIDTH)
_LEAST_VALUE_VARIANCE = tl.constexpr(twin.LEAST_VALUE_VARIANCE)
_LOUD, _LOG_RUN = tl.constexpr(twin.LOUD), tl.constexpr(math.log(RUN))
_SPREADS_AT_ONCE = 64
_NO_MATRICES = {"K_MATRICES": False, "V_MATRICES": False}


def gather_queries(side: Side, order: Tensor, into: Tensor) -> Queries:
    q, mean = side.x, side.mean
    batch, heads, tokens, dim = into.shape
    blocks = cdiv(tokens, BLOCK)
    clusters = (batch, heads, blocks * CLUSTERS)
    result = Queries(
        into, q.new_empty((*clusters, dim)),
        *map(mean.new_empty, (clusters, (batch, heads, blocks, dim), (batch, heads, tokens))),
    )  # fmt: skip
    launch(
        gather_query_blocks, batch * heads * blocks,
        *row_arguments(q), order, order.stride(1), mean, side.metric, *vars(result).values(),
        into.stride(1) // dim, heads, tokens,
        ACTUAL_DIM=dim, HEAD_DIM=padded_dim(dim), BLOCK=BLOCK, CLUSTERS=CLUSTERS,
        num_warps=max(4, padded_dim(dim) // 32),
    )  # fmt: skip
    return result


def gather_keys(
    side: Side, values: Side, order: Tensor, mean_query: Tensor, scale: float,
    into: Sequence[Tensor], quantised: Quantised | None = None,
) -> Keys:  # fmt: skip
    """With `quantised`, the runs become its last tiles, and `into` gets only the summaries."""
    assert quantised is None or quantised.storage.block_n == RUN
    k = side.x
    (batch, heads, tokens), dim = order.shape, k.shape[3]
    each = (batch, heads, summaries_for(tokens))
    features = k.new_empty((batch, heads, each[2] + tokens, FEATURES), dtype=torch.float16)
    result = Keys(
        into[0], into[1], features, k.new_empty((*each, dim)),
        *map(mean_query.new_empty, (each, (*each, dim), each, each)),
    )  # fmt: skip
    launch(
        gather_key_runs, math.prod(each),
        *row_arguments(k), *row_arguments(values.x), order, order.stride(1), mean_query, scale,
        side.metric, values.gain, values.basis, *vars(result).values(),
        *(quantised.arguments() if quantised else (None,) * 6 + (0,)),
        into[0].stride(1) // dim, heads, tokens, each[2],
        ACTUAL_DIM=dim, HEAD_DIM=padded_dim(dim), RUN=RUN, FEATURES=FEATURES,
        **(quantised.options() if quantised else _NO_MATRICES), num_warps=cdiv(dim, 128),
    )  # fmt: skip
    return result


def rank_runs(queries: Queries, keys: Keys, scale: float) -> Ranking:
    batch, heads, blocks, dim = queries.reach.shape
    summaries, side = keys.entropies.shape[2], _SPREADS_AT_ONCE
    spreads, ranks, bias = (
        queries.reach.new_empty((batch, heads, blocks, summaries)) for _ in "srb"
    )
    launch(
        spread_of_scores, batch * heads * cdiv(blocks, side) * (summaries // side),
        queries.reach, keys.key_variances, spreads, blocks, summaries, scale**2,
        ACTUAL_DIM=dim, SIDE=side,
    )  # fmt: skip
    at_once = 8 if dim <= 128 else 4
    counts = ranks.new_empty((batch, heads, cdiv(blocks, at_once), twin.LEVELS), dtype=torch.int32)
    launch(
        rank_by_cost, counts.numel() // twin.LEVELS,
        queries.centroids, queries.sizes, keys.k, keys.outliers, keys.entropies,
        keys.value_variances, keys.peaks, spreads, ranks, counts, bias,
        blocks, summaries, keys.k.stride(1) // dim, keys.runs, scale * LOG2_E.value,
        ACTUAL_DIM=dim, HEAD_DIM=padded_dim(dim), BLOCK=BLOCK, CLUSTERS=CLUSTERS, BLOCKS=at_once,
        STEP=32, num_stages=2,
    )  # fmt: skip
    return Ranking(ranks, counts, bias)


def thresholds_for(ranking: Ranking, densities: Tensor) -> Tensor:
    batch, heads, parts, _ = ranking.counts.shape
    thresholds = ranking.ranks.new_empty((batch, heads))
    launch(
        find_thresholds, batch * heads,
        ranking.counts, densities, *strides(densities), thresholds, heads, parts,
    )  # fmt: skip
    return thresholds


def keep_runs(ranking: Ranking, thresholds: Tensor, runs: int) -> Tensor:
    batch, heads, blocks, summaries = ranking.ranks.shape
    marks = thresholds.new_empty((batch, heads, blocks, summaries // RUN + runs), dtype=torch.uint8)
    launch(
        mark_runs, batch * heads * blocks,
        ranking.ranks, thresholds, ranking.bias, marks, blocks, summaries, runs, RUN=RUN,
    )  # fmt: skip
    return marks.view(torch.bool)


@triton.jit
def _store_rows(
    target: tl.tensor, rows: tl.tensor, x: tl.tensor, live: tl.tensor, ACTUAL_DIM: tl.constexpr
) -> None:  # fmt: skip
    channels = tl.arange(0, x.shape[1])[None, :]
    tl.store(
        target + rows[:, None] * ACTUAL_DIM + channels, x, live[:, None] & (channels < ACTUAL_DIM)
    )


@kernel
def gather_query_blocks(
    q: tl.tensor, q_batch: tl.int64, q_head: tl.int64, q_row: tl.int64, order: tl.tensor,
    room: tl.int64, mean: tl.tensor, metric: tl.tensor, grouped: tl.tensor, centroids: tl.tensor,
    sizes: tl.tensor, reach: tl.tensor, distances: tl.tensor,
    pitch: tl.int32, heads: tl.int32, tokens: tl.int32,
    ACTUAL_DIM: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr, CLUSTERS: tl.constexpr,
) -> None:  # fmt: skip
    """`pitch` is the rows from one head of `grouped` to the next."""
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(tokens, BLOCK)
    pair, first = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK
    rows, channels = first + tl.arange(0, BLOCK), tl.arange(0, HEAD_DIM)
    live, inside, count = rows < tokens, channels < ACTUAL_DIM, tl.minimum(tokens - first, BLOCK)
    base, start = pair // heads * q_batch + pair % heads * q_head, pair.to(tl.int64) * tokens
    order += pair * room
    offsets = base + tl.load(order + rows, live, 0) * q_row
    x = load_rows(q, offsets, live, ACTUAL_DIM, HEAD_DIM)
    _store_rows(grouped + pair.to(tl.int64) * pitch * ACTUAL_DIM, rows, x, live, ACTUAL_DIM)
    x = x.to(tl.float32)
    middle = tl.sum(x, 0) / count
    x = tl.where(live[:, None], x - middle[None, :], 0.0)
    away = middle - tl.load(mean + pair * ACTUAL_DIM + channels, inside, 0.0)
    tl.store(
        reach + program * ACTUAL_DIM + channels, tl.sum(x * x, 0) / count + away * away, inside
    )
    root = tl.sqrt(tl.load(metric + pair * ACTUAL_DIM + channels, inside, 1.0))[None, :]
    x *= root
    squares = tl.sum(x * x, 1)
    tl.store(distances + start + rows, squares, live)

    clusters = tl.arange(0, CLUSTERS)
    farthest = tl.argmax(squares.reshape(CLUSTERS, BLOCK // CLUSTERS), 1)
    farthest += first + clusters * (BLOCK // CLUSTERS)
    offsets = base + tl.load(order + farthest, farthest < tokens, 0) * q_row
    seeds = load_rows(q, offsets, farthest < tokens, ACTUAL_DIM, HEAD_DIM).to(tl.float32)
    seeds = tl.where(farthest[:, None] < tokens, (seeds - middle[None, :]) * root, 0.0)
    narrow = x.to(q.dtype.element_ty)
    closeness = tl.dot(narrow, seeds.to(narrow.dtype).T) - tl.sum(seeds * seeds, 1)[None, :] / 2
    members = (tl.argmax(closeness, 1)[None, :] == clusters[:, None]) & live[None, :]
    size = tl.sum(members.to(tl.float32), 1)
    sums = tl.dot(members.to(tl.float32).to(narrow.dtype), narrow) / root
    places = program * CLUSTERS + clusters
    tl.store(sizes + places, size)
    target = centroids + places[:, None] * ACTUAL_DIM + channels[None, :]
    tl.store(target, middle[None, :] + sums / tl.maximum(size, 1.0)[:, None], inside[None, :])


@triton.jit
def _run_of(
    x: tl.tensor, strides: tl.tuple, where: tl.tuple, ACTUAL_DIM: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    batch, head, order, live = where
    offsets = batch * strides[0] + head * strides[1] + tl.load(order, live, 0) * strides[2]
    return load_rows(x, offsets, live, ACTUAL_DIM, HEAD_DIM)


@kernel
def gather_key_runs(
    k: tl.tensor, k_batch: tl.int64, k_head: tl.int64, k_row: tl.int64,
    v: tl.tensor, v_batch: tl.int64, v_head: tl.int64, v_row: tl.int64,
    order: tl.tensor, room: tl.int64, mean_query: tl.tensor, scale: tl.float32, metric: tl.tensor,
    gain: tl.tensor, basis: tl.tensor,
    new_k: tl.tensor, new_v: tl.tensor, features: tl.tensor, outliers: tl.tensor,
    entropies: tl.tensor, key_variances: tl.tensor, value_variances: tl.tensor, peaks: tl.tensor,
    statistics: tl.tensor, least_v_range: tl.tensor, k8: tl.tensor, v8: tl.tensor,
    scales: tl.tensor, v_offsets: tl.tensor, all_tiles: tl.int64,
    pitch: tl.int32, heads: tl.int32, tokens: tl.int32, summaries: tl.int32,
    ACTUAL_DIM: tl.constexpr, HEAD_DIM: tl.constexpr, RUN: tl.constexpr, FEATURES: tl.constexpr,
    K_MATRICES: tl.constexpr, V_MATRICES: tl.constexpr,
) -> None:  # fmt: skip
    """One program a summary. It reads its run once, for all that is made of it."""
    program, runs = tl.program_id(0), tl.cdiv(tokens, RUN)
    pair, slot = program // summaries, program % summaries
    run = tl.minimum(slot, runs - 1)  # padding repeats the last run, and stores the same again
    within, channels = value_order(RUN), tl.arange(0, HEAD_DIM)
    rows, tile = run * RUN + within, (pair + 1) * all_tiles - runs + run
    live, inside = rows < tokens, channels < ACTUAL_DIM
    where = (pair // heads, pair % heads, order + pair * room + rows, live)
    base, own = pair.to(tl.int64) * pitch * ACTUAL_DIM, program.to(tl.int64) * ACTUAL_DIM + channels

    x = _run_of(k, (k_batch, k_head, k_row), where, ACTUAL_DIM, HEAD_DIM)
    if k8 is None:
        _store_rows(new_k + base, summaries + rows, x, live, ACTUAL_DIM)
    x = x.to(tl.float32)
    tilt = tl.load(mean_query + pair * ACTUAL_DIM + channels, inside, 0.0) * scale
    scores = tl.sum(x * tilt[None, :], 1)
    scores -= tl.max(tl.where(live, scores, -float("inf")))
    weights = tl.where(live, tl.exp(scores), 0.0)
    total = tl.sum(weights)
    weights /= total
    entropy = tl.log(total) - tl.sum(weights * scores)
    tl.store(entropies + program, tl.where(slot == run, entropy, -float("inf")))
    mean = tl.sum(x * weights[:, None], 0)
    tl.store(new_k + base + slot * ACTUAL_DIM + channels, mean, inside)
    squares = (x - mean[None, :]) * (x - mean[None, :])
    tl.store(key_variances + own, tl.sum(squares * weights[:, None], 0), inside)
    squares *= tl.load(metric + pair * ACTUAL_DIM + channels, inside, 0.0)[None, :]
    farthest = tl.arange(0, RUN) == tl.argmax(tl.where(live, tl.sum(squares, 1), -1.0), 0)
    token = tl.load(order + pair * room + tl.sum(tl.where(farthest & live, rows, 0)))
    outlier = k + (pair // heads * k_batch + pair % heads * k_head + token * k_row) * 8 + channels
    tl.store(outliers + own, tl.load(outlier, inside), inside)
    if k8 is not None:  # what is loaded again comes from the cache; held instead, it would spill
        x = _run_of(k, (k_batch, k_head, k_row), where, ACTUAL_DIM, HEAD_DIM)
        store_keys(x, within, live, (statistics, k8, scales), pair, tile, K_MATRICES)

    x = _run_of(v, (v_batch, v_head, v_row), where, ACTUAL_DIM, HEAD_DIM)
    if k8 is None:
        _store_rows(new_v + base, summaries + rows, x, live, ACTUAL_DIM)
    columns = tl.arange(0, FEATURES)
    onto = basis + (pair * ACTUAL_DIM + channels[:, None]) * FEATURES + columns[None, :]
    sketch = tl.dot(x, tl.load(onto, inside[:, None], 0.0)) * tl.load(gain + pair)
    features += pair.to(tl.int64) * (summaries + tokens) * FEATURES
    _store_rows(features, summaries + rows, sketch, live, FEATURES)
    tl.store(features + slot * FEATURES + columns, tl.sum(sketch * weights[:, None], 0))
    x = x.to(tl.float32)
    tl.store(peaks + program, tl.where(slot == run, tl.max(tl.sum(x * x, 1)), 0.0))
    mean = tl.sum(x * weights[:, None], 0)
    tl.store(new_v + base + slot * ACTUAL_DIM + channels, mean, inside)
    x -= mean[None, :]
    tl.store(value_variances + program, tl.sum(x * x * weights[:, None]))
    if k8 is not None:
        x = _run_of(v, (v_batch, v_head, v_row), where, ACTUAL_DIM, HEAD_DIM)
        tiles = (statistics, v8, scales)
        store_values(x, live, tiles, least_v_range, v_offsets, pair, tile, V_MATRICES)


@kernel
def spread_of_scores(
    reach: tl.tensor, key_variances: tl.tensor, spreads: tl.tensor,
    blocks: tl.int32, summaries: tl.int32, factor: tl.float32,
    ACTUAL_DIM: tl.constexpr, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    """The variance of a run's scores about its summary's. A program does SIDE x SIDE of them."""
    across, down = summaries // SIDE, tl.cdiv(blocks, SIDE)
    pair = (tl.program_id(0) // across // down).to(tl.int64)
    rows = tl.program_id(0) // across % down * SIDE + tl.arange(0, SIDE)[:, None]
    slots = tl.program_id(0) % across * SIDE + tl.arange(0, SIDE)
    reach += (pair * blocks + tl.minimum(rows, blocks - 1)) * ACTUAL_DIM
    key_variances += (pair * summaries + slots[:, None]) * ACTUAL_DIM
    spread = tl.zeros((SIDE, SIDE), tl.float32)
    for start in tl.range(0, ACTUAL_DIM, 32, num_stages=2):
        channels = start + tl.arange(0, 32)[None, :]
        widths = tl.load(key_variances + channels, channels < ACTUAL_DIM, 0.0)
        spread = tl.dot(tl.load(reach + channels, channels < ACTUAL_DIM, 0.0), widths.T, spread)
    target = spreads + (pair * blocks + rows) * summaries + slots[None, :]
    tl.store(target, spread * factor, rows < blocks)


@triton.jit
def _scores(
    x: tl.tensor, keys: tl.tensor, slots: tl.tensor, qk_scale: tl.tensor,
    ACTUAL_DIM: tl.constexpr, BLOCKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of the centroids `x`, as [BLOCKS, clusters, slots]."""
    tile = load_rows(keys, slots * (ACTUAL_DIM // 8), slots >= 0, ACTUAL_DIM, x.shape[1])
    return (tl.dot(x, tile.T) * qk_scale).reshape(BLOCKS, x.shape[0] // BLOCKS, slots.shape[0])


@kernel
def rank_by_cost(
    centroids: tl.tensor, sizes: tl.tensor, new_k: tl.tensor, outliers: tl.tensor,
    entropies: tl.tensor, value_variances: tl.tensor, peaks: tl.tensor, spreads: tl.tensor,
    ranks: tl.tensor, counts: tl.tensor, bias: tl.tensor,
    blocks: tl.int32, summaries: tl.int32, pitch: tl.int32, runs: tl.int32, qk_scale: tl.float32,
    ACTUAL_DIM: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr, CLUSTERS: tl.constexpr,
    BLOCKS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """One program for BLOCKS blocks of queries. A first pass finds each centroid's total weight."""
    parts = tl.cdiv(blocks, BLOCKS)
    pair, first = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts * BLOCKS
    rows = first + tl.arange(0, BLOCKS)[:, None]
    lines, live = pair * blocks + tl.minimum(rows, blocks - 1), rows < blocks
    own = tl.minimum(first * CLUSTERS + tl.arange(0, BLOCKS * CLUSTERS), blocks * CLUSTERS - 1)
    own += pair * blocks * CLUSTERS
    x = load_rows(centroids, own * (ACTUAL_DIM // 8), own >= 0, ACTUAL_DIM, HEAD_DIM)
    new_k += pair * pitch * ACTUAL_DIM
    outliers += pair * summaries * ACTUAL_DIM
    entropies += pair * summaries
    value_variances += pair * summaries
    peaks += pair * summaries
    within, lines = tl.arange(0, STEP), lines * tl.multiple_of(summaries, 128)

    top = tl.full((BLOCKS, CLUSTERS), LOWEST, tl.float32)
    total, usual = tl.zeros((BLOCKS, CLUSTERS), tl.float32), tl.zeros((STEP,), tl.float32)
    all_peaks = tl.zeros((STEP,), tl.float32)
    for start in tl.range(0, summaries, STEP, num_stages=2):
        slots = start + within
        all_peaks += tl.load(peaks + slots)
        spread = tl.load(spreads + lines + slots[None, :])
        lift = (tl.load(entropies + slots)[None, :] + tl.minimum(spread / 2, _LOG_RUN)) * LOG2_E
        scores = _scores(x, new_k, slots, qk_scale, ACTUAL_DIM, BLOCKS) + lift[:, None, :]
        raised = tl.maximum(top, tl.max(scores, 2))
        total = total * tl.exp2(top - raised) + tl.sum(tl.exp2(scores - raised[:, :, None]), 2)
        top, usual = raised, usual + tl.load(value_variances + slots)
    top += tl.log2(total)
    gain, loud = 1.0 / (tl.sum(usual) / summaries + 1e-30), tl.sum(all_peaks) * _LOUD / runs

    weights = tl.load(sizes + own).reshape(BLOCKS, CLUSTERS) / BLOCK
    found = tl.zeros((LEVELS,), tl.int32)
    for start in range(0, summaries, STEP):
        slots = start + within
        places, entropy = lines + slots[None, :], tl.load(entropies + slots)[None, :]
        spread = tl.load(spreads + places)
        lift = (entropy + tl.minimum(spread / 2, _LOG_RUN)) * LOG2_E
        scores = _scores(x, new_k, slots, qk_scale, ACTUAL_DIM, BLOCKS) + lift[:, None, :]
        scores = tl.maximum(scores, _scores(x, outliers, slots, qk_scale, ACTUAL_DIM, BLOCKS))
        squares = tl.exp2(2 * tl.minimum(scores - top[:, :, None], 0.0)) * weights[:, :, None]
        variance = tl.load(value_variances + slots)[None, :] * gain + _LEAST_VALUE_VARIANCE
        level = tl.log(tl.sum(squares, 1) * spread * variance + 1e-37) / (2 * _LEVEL_WIDTH) + LEVELS
        level = tl.where(tl.load(peaks + slots)[None, :] > loud, LEVELS, level)
        level = tl.where(level < LEVELS - 1, tl.maximum(level, 0.0), LEVELS - 1).to(tl.int32)
        rank = level + (rows * 27146 + slots[None, :] * 40503 & 0xFFFF) * (1 / 0x10000)
        tl.store(ranks + places, tl.where(slots[None, :] < runs, rank, -1.0), live)
        tl.store(bias + places, entropy + tl.minimum(spread / 4, 1.0), live)
        level = tl.where(live & (slots[None, :] < runs), level, 0)
        found += tl.histogram(level.reshape(BLOCKS * STEP), LEVELS)
    padding = BLOCKS * summaries - tl.minimum(blocks - first, BLOCKS) * runs  # counted in level 0
    levels = tl.arange(0, LEVELS)
    tl.store(counts + tl.program_id(0) * LEVELS + levels, found - tl.where(levels == 0, padding, 0))


@kernel
def find_thresholds(
    counts: tl.tensor, densities: tl.tensor, density_stride: tl.int32, thresholds: tl.tensor,
    heads: tl.int32, parts: tl.int32,
) -> None:  # fmt: skip
    pair, lines = tl.program_id(0), tl.arange(0, 32)[:, None]
    counts += (pair * parts + lines) * LEVELS + tl.arange(0, LEVELS)[None, :]
    found = tl.zeros((LEVELS,), tl.int32)
    for start in range(0, parts, 32):
        found += tl.sum(tl.load(counts + start * LEVELS, start + lines < parts, 0), 0)
    total, density = tl.sum(found), tl.load(densities + pair % heads * density_stride)
    surplus = (total - tl.cumsum(found) + found).to(tl.float32) - density * total.to(tl.float32)
    skipped = surplus / tl.maximum(found.to(tl.float32), 1e-6)
    tl.store(thresholds + pair, tl.sum(tl.minimum(tl.maximum(skipped, 0.0), 1.0)))


@kernel
def mark_runs(
    ranks: tl.tensor, thresholds: tl.tensor, bias: tl.tensor, marks: tl.tensor,
    blocks: tl.int32, summaries: tl.int32, runs: tl.int32, RUN: tl.constexpr,
) -> None:  # fmt: skip
    """One program a block of queries."""
    line, leading = tl.program_id(0).to(tl.int64), summaries // RUN
    threshold = tl.load(thresholds + tl.program_id(0) // blocks)
    marks += line * (leading + runs)
    for start in range(0, leading, 32):
        groups = start + tl.arange(0, 32)
        slots = groups[:, None] * RUN + tl.arange(0, RUN)[None, :]
        rank = tl.load(ranks + line * summaries + slots, slots < summaries, -1.0)
        keep = rank >= threshold
        tl.store(bias + line * summaries + slots, -float("inf"), keep)
        tl.store(marks + leading + slots, keep.to(tl.uint8), slots < runs)
        summarised = tl.max(((rank >= 0) & (rank < threshold)).to(tl.int32), 1)
        tl.store(marks + groups, summarised.to(tl.uint8), groups < leading)

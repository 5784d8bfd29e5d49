"""Choose each head's threshold from sampled rows, with no wait for the device.

Fused twins of the functions in `reference.planning`. Tensors must be 16-bit and aligned.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...core.blocks import cdiv
from ..jit.triton_launch import launch
from ..operands import optional, padded_dim, row_arguments
from ..reference import ordering
from ..reference import planning as twin
from ..reference.ordering import Side, count_of
from ..reference.planning import Evidence
from .common import LOG2_E, LOWEST, kernel, load_rows, padded_heads
from .grouping import LEVELS
from .ordering import spread_over

_BLOCK, _RUN, _FEATURES = map(tl.constexpr, (ordering.BLOCK, ordering.RUN, ordering.FEATURES))
_FARTHEST, _DENSEST = tl.constexpr(twin.FARTHEST), tl.constexpr(twin.DENSEST)
_SKETCH_SAMPLES, _LEAST_WEIGHT = tl.constexpr(twin.SKETCH_SAMPLES), tl.constexpr(twin.LEAST_WEIGHT)
_LOUD_ROW = tl.constexpr(twin.LOUD_ROW)
_PRICES, _HALVINGS = tl.constexpr(twin.PRICES), tl.constexpr(twin.HALVINGS)
#: Runs for one program, and for one step of its loop.
_CHUNK, _STEP = tl.constexpr(32), tl.constexpr(2)


def pick_rows(
    distances: Tensor, count: int, seed: int, first_head: int, squares: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    batch, heads, tokens = distances.shape
    running = distances.new_empty(distances.shape, dtype=torch.int32)
    rows = running.new_zeros((batch, heads, count), dtype=torch.int64)  # valid in a dry run too
    weights = distances.new_empty(rows.shape)
    launch(
        sample_by_risk, batch * heads, distances, squares, running, rows, weights,
        heads, first_head, tokens, count, seed << 20 & 0xFFFFFFFF, tokens.bit_length(),
        STEP=8192, num_warps=16,
    )  # fmt: skip
    return rows, weights


def sketch_of(v: Tensor, rows: Tensor | None = None) -> Side:
    batch, heads, _, dim = v.shape
    mean, gain = (v.new_empty((batch, heads, *x), dtype=torch.float32) for x in ((dim,), ()))
    basis = v.new_empty((batch, heads, dim, ordering.FEATURES))  # to multiply values as they lie
    launch(
        draw_sketch, batch * heads, *row_arguments(v), rows, mean, gain, basis, heads,
        count_of(v, rows), ACTUAL_DIM=dim, HEAD_DIM=padded_dim(dim),
    )  # fmt: skip
    return Side(v, mean, gain, basis, ordering.RUN)


def error_curves(evidence: Evidence, rows: Tensor, weights: Tensor) -> Tensor:
    ranking, (batch, heads, count) = evidence.ranking, rows.shape
    blocks, ranked = ranking.ranks.shape[2:]
    dim, features = evidence.q.shape[3], evidence.features
    keys = features.shape[2] - (0 if evidence.summaries is None else ranked)
    dense = 0 if evidence.dense_keys is None else evidence.dense_keys[0].shape[2]
    # A row has a column for each ranked run, and then for each always-dense one; both are padded.
    runs, end = cdiv(keys, ordering.RUN), ranked + dense // ordering.RUN
    width = cdiv(end, ordering.BLOCK) * ordering.BLOCK
    masses = weights.new_empty((2, *rows.shape, width))  # of each run, and of its summary
    means = weights.new_empty((*rows.shape, width, ordering.FEATURES), dtype=torch.float16)

    def measure(
        span: range, k: Tensor, features: Tensor, bias: Tensor | None,
        order: Tensor | None = None, summaries: Tensor | None = None,
    ) -> None:  # fmt: skip
        # In a single stage, Triton 3.6 miscompiles this with wgmma, which needs 64 rows.
        at_once, warps, stages = (128, 8, 3) if dim <= 128 else (32, 4, 1)
        lead, chunks = 0 if summaries is None else ranked, cdiv(len(span), _CHUNK.value)
        launch(
            measure_runs, batch * heads * cdiv(count, at_once) * chunks,
            *row_arguments(evidence.q), rows, *row_arguments(k), *optional(order, 2),
            *optional(summaries, 2), features, *optional(bias, 2), masses, means,
            batch * heads, heads, count, features.shape[2] - lead, lead,
            span.start, chunks, width, evidence.scale * LOG2_E.value,
            ACTUAL_DIM=dim, HEAD_DIM=padded_dim(dim), ROWS=at_once,
            num_warps=warps, num_stages=stages,
        )  # fmt: skip

    measure(range(runs), evidence.k, features, None, evidence.key_order, evidence.summaries)
    if evidence.dense_keys is not None:
        measure(range(ranked, end), *evidence.dense_keys)
    errors = weights.new_empty((*rows.shape, LEVELS.value))
    launch(
        row_errors, rows.numel(), masses, means, features, ranking.ranks, ranking.bias, rows,
        weights, errors, rows.numel(), count, blocks, runs, ranked, end, width, features.shape[2],
        num_stages=1,
    )  # fmt: skip
    return errors


def allocate(
    curves: Tensor, counts: Tensor, gains: Tensor, mean_aim: float, head_aim: float
) -> tuple[Tensor, Tensor]:
    batch, heads, _ = curves.shape
    thresholds, densities = (curves.new_empty((batch, heads)) for _ in "td")
    launch(
        share_the_error, batch, curves, counts.sum(2), gains, thresholds, densities, heads,
        mean_aim, head_aim, twin.price_floor(mean_aim), HEADS=padded_heads(heads), num_warps=8,
    )  # fmt: skip
    return thresholds, densities


@triton.jit
def _scrambled(numbers: tl.tensor) -> tl.tensor:
    numbers = numbers.to(tl.int64)
    for _ in tl.static_range(2):
        numbers = (numbers ^ numbers >> 16) * 0x45D9F3B & 0xFFFFFFFF
    return numbers ^ numbers >> 16


@triton.jit
def _inverse_mean(x: tl.tensor, tokens: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    sums = tl.zeros((STEP,), tl.float32)
    for start in range(0, tokens, STEP):
        sums += tl.load(x + start + tl.arange(0, STEP), start + tl.arange(0, STEP) < tokens, 0.0)
    return 1.0 / (tl.sum(sums) / tokens + 1e-30)


@kernel
def sample_by_risk(
    distances: tl.tensor, squares: tl.tensor, running: tl.tensor, rows: tl.tensor,
    weights: tl.tensor, heads: tl.int32, first_head: tl.int32, tokens: tl.int32, count: tl.int32,
    seed: tl.int64, bits: tl.int32, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """One program a head."""
    pair, within = tl.program_id(0), tl.arange(0, STEP)
    distances += pair.to(tl.int64) * tokens
    running += pair.to(tl.int64) * tokens
    gain, total = _inverse_mean(distances, tokens, STEP), 0
    if squares is not None:
        squares += pair.to(tl.int64) * tokens
        loudness = _inverse_mean(squares, tokens, STEP)
    for start in range(0, tokens, STEP):
        inside = start + within < tokens
        ratio = tl.load(distances + start + within, inside, 0.0) * gain
        ratio = tl.where(ratio >= 0, tl.minimum(ratio, _FARTHEST), 1.0)
        risk = tl.where(inside, (16 * ratio * ratio * ratio).to(tl.int32) + 16, 0)
        if squares is not None:
            excess = tl.load(squares + start + within, inside, 0.0) * loudness - _LOUD_ROW
            risk += (24 * tl.where(excess > 0, excess, 0.0)).to(tl.int32)
        tl.store(running + start + within, total + tl.cumsum(risk), inside)
        total += tl.sum(risk)
    tl.debug_barrier()

    for start in range(0, count, 512):
        draws = start + tl.arange(0, 512)
        jitter = _scrambled((first_head + pair % heads) * count + draws + seed) >> 16
        target = (((draws % count).to(tl.int64) << 16) + jitter) * total
        target //= count.to(tl.int64) << 16
        row = tl.zeros((512,), tl.int32)  # how many rows end at or before the target
        for bit in range(bits):
            more = row + (1 << (bits - 1 - bit))
            row = tl.where(tl.load(running + tl.minimum(more, tokens) - 1) <= target, more, row)
        own = tl.load(running + row) - tl.load(running + row - 1, row > 0, 0)
        tl.store(rows + pair * count + draws, row, draws < count)
        tl.store(weights + pair * count + draws, total / count / own, draws < count)


@kernel
def draw_sketch(
    v: tl.tensor, v_batch: tl.int64, v_head: tl.int64, v_row: tl.int64,
    among: tl.tensor, mean: tl.tensor, gain: tl.tensor, basis: tl.tensor, heads: tl.int32,
    tokens: tl.int32, ACTUAL_DIM: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> None:  # fmt: skip
    pair, rows = tl.program_id(0), spread_over(among, tokens, _SKETCH_SAMPLES)
    offsets = pair // heads * v_batch + pair % heads * v_head + rows * v_row
    x = load_rows(v, offsets, rows >= 0, ACTUAL_DIM, HEAD_DIM).to(tl.float32)
    inverse_norm = tl.rsqrt(tl.sum(x * x) / _SKETCH_SAMPLES + 1e-30)
    along = tl.sum(x, 0) * (inverse_norm / _SKETCH_SAMPLES)
    along = (along * tl.rsqrt(tl.sum(along * along) + 1e-12))[:, None]
    channels, columns = tl.arange(0, HEAD_DIM), tl.arange(0, _FEATURES)[None, :]
    places = (pair * ACTUAL_DIM + channels[:, None]) * _FEATURES + columns
    signs = (_scrambled(channels[:, None] * _FEATURES + columns) & 2).to(tl.float32) - 1
    across = (signs - along * tl.sum(along * signs, 0)[None, :]) * (_FEATURES - 2) ** -0.5
    sketch = tl.where(columns > 1, across, along * columns)
    tl.store(basis + places, sketch, channels[:, None] < ACTUAL_DIM)
    tl.store(mean + pair * ACTUAL_DIM + channels, 0.0, channels < ACTUAL_DIM)
    tl.store(gain + pair, inverse_norm)


@kernel
def measure_runs(
    q: tl.tensor, q_batch: tl.int64, q_head: tl.int64, q_row: tl.int64, rows: tl.tensor,
    k: tl.tensor, k_batch: tl.int64, k_head: tl.int64, k_row: tl.int64,
    order: tl.tensor, order_batch: tl.int64, order_head: tl.int64,
    summary_keys: tl.tensor, summary_batch: tl.int64, summary_head: tl.int64, features: tl.tensor,
    bias: tl.tensor, bias_batch: tl.int64, bias_head: tl.int64, masses: tl.tensor, means: tl.tensor,
    pairs: tl.int32, heads: tl.int32, count: tl.int32, keys: tl.int32, summaries: tl.int32,
    first_column: tl.int32, chunks: tl.int32, width: tl.int32, qk_scale: tl.float32,
    ACTUAL_DIM: tl.constexpr, HEAD_DIM: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """For each sampled row and run: the log2 of its weight, its mean feature, and its summary's
    score. The features lie on a block diagonal, so one product keeps the runs of a tile apart."""
    tiles = tl.cdiv(count, ROWS)
    pair = tl.program_id(0) // tiles // chunks
    first, batch, head = tl.program_id(0) // tiles % chunks * _CHUNK, pair // heads, pair % heads
    samples = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    lines, live = pair.to(tl.int64) * count + samples, samples < count
    offsets = batch * q_batch + head * q_head + tl.load(rows + lines, live, 0) * q_row
    x = load_rows(q, offsets, live, ACTUAL_DIM, HEAD_DIM)
    k += (batch * k_batch + head * k_head) * 8
    features += (pair.to(tl.int64) * (summaries + keys) + summaries) * _FEATURES
    lines = (lines * (width // _BLOCK) * _BLOCK + first_column // _BLOCK * _BLOCK)[:, None]

    if summary_keys is not None:
        slots = first + tl.arange(0, _CHUNK)
        offsets = (batch * summary_batch + head * summary_head + slots * ACTUAL_DIM) // 8
        theirs = load_rows(summary_keys, offsets, slots >= 0, ACTUAL_DIM, HEAD_DIM)
        own = masses + pairs.to(tl.int64) * count * width + lines + slots[None, :]
        tl.store(own, tl.dot(x, theirs.T) * qk_scale, live[:, None])

    within, wide = tl.arange(0, _STEP * _RUN), tl.arange(0, _STEP * _FEATURES)[None, :]
    diagonal = within[:, None] // _RUN == wide // _FEATURES
    for run in range(first, first + _CHUNK, _STEP):
        tokens = run * _RUN + within
        homes = tokens
        if order is not None:
            homes = tl.load(order + batch * order_batch + head * order_head + tokens, tokens < keys)
        tile = load_rows(k, homes * k_row, tokens < keys, ACTUAL_DIM, HEAD_DIM)
        scores = tl.dot(x, tile.T) * qk_scale
        if bias is not None:
            own = bias + batch * bias_batch + head * bias_head + tokens
            scores += tl.load(own, tokens < keys, 0.0)[None, :] * LOG2_E
        scores = tl.where(tokens[None, :] < keys, scores, -float("inf")).reshape(ROWS, _STEP, _RUN)
        top = tl.maximum(tl.max(scores, 2), LOWEST)
        p = tl.exp2(scores - top[:, :, None])
        total = tl.maximum(tl.sum(p, 2), 1.0)
        values = features + tokens[:, None] * _FEATURES + wide % _FEATURES
        values = tl.load(values, diagonal & (tokens[:, None] < keys), 0.0)
        sums = tl.dot(p.reshape(ROWS, _STEP * _RUN).to(tl.float16), values)
        mean = sums.reshape(ROWS, _STEP, _FEATURES) * (1.0 / total)[:, :, None]
        target = means + (lines + run) * _FEATURES + wide
        tl.store(target, mean.reshape(ROWS, _STEP * _FEATURES), live[:, None])
        target = masses + lines + run + tl.arange(0, _STEP)[None, :]
        tl.store(target, top + tl.log2(total), live[:, None])


@kernel
def row_errors(
    masses: tl.tensor, means: tl.tensor, features: tl.tensor, ranks: tl.tensor, bias: tl.tensor,
    rows: tl.tensor, weights: tl.tensor, errors: tl.tensor, samples: tl.int64, count: tl.int32,
    blocks: tl.int32, visual: tl.int32, ranked: tl.int32, end: tl.int32, width: tl.int32,
    tokens: tl.int64,
) -> None:  # fmt: skip
    """One program a sampled row. A product with the mask of each threshold sums what it changes."""
    line, pair = tl.program_id(0).to(tl.int64), (tl.program_id(0) // count).to(tl.int64)
    within, columns = tl.arange(0, _BLOCK), tl.arange(0, _FEATURES)[None, :]
    masses += line * width
    means += line * width * _FEATURES + columns
    block = (pair * blocks + tl.load(rows + line) // _BLOCK) * ranked
    best = tl.full((_BLOCK,), LOWEST, tl.float32)
    for start in range(0, width, _BLOCK):
        runs = start + within
        live = (runs < visual) | ((runs >= ranked) & (runs < end))
        best = tl.maximum(best, tl.load(masses + runs, live, LOWEST))
    top = tl.max(best) - 6  # the largest weight is 64, which puts the small ones in fp16's range

    levels = tl.arange(0, LEVELS)
    sums = tl.zeros((_BLOCK, _FEATURES), tl.float32)
    changes = tl.zeros((LEVELS, _FEATURES), tl.float32)
    for start in range(0, width, _BLOCK):
        runs = start + within
        live = (runs < visual) | ((runs >= ranked) & (runs < end))
        exact = tl.load(means + runs[:, None] * _FEATURES, live[:, None], 0.0)
        exact = tl.where(columns == 0, 1.0, exact)
        exact *= tl.exp2(tl.load(masses + runs, live, -float("inf")) - top)[:, None]
        sums += exact
        change = -exact
        if bias is not None:
            score = tl.load(masses + samples * width + runs, runs < visual, 0.0) - top
            score += tl.load(bias + block + runs, runs < visual, -float("inf")) * LOG2_E
            summary = features + (pair * tokens + runs[:, None]) * _FEATURES + columns
            summary = tl.where(columns == 0, 1.0, tl.load(summary, runs[:, None] < visual, 0.0))
            change += tl.exp2(score)[:, None] * summary
        skipped = tl.load(ranks + block + runs, runs < ranked, LEVELS)[None, :] < levels[:, None]
        changes = tl.dot(skipped.to(tl.float16), change.to(tl.float16), changes)

    out = tl.sum(sums, 0)[None, :]
    inverse = 1.0 / tl.sum(tl.where(columns == 0, out, 0.0))
    out, changes = out * inverse, changes * inverse
    gained = tl.sum(tl.where(columns == 0, changes, 0.0), 1)
    wrong = changes - gained[:, None] * out  # zero in the first column
    square = tl.sum(tl.where(columns == 0, 0.0, out * out))
    error = tl.sum(wrong * wrong, 1) / ((1 + gained) * (1 + gained))
    error = tl.where(levels == 0, square, tl.where(1 + gained > _LEAST_WEIGHT, error, square + 1))
    tl.store(errors + line * LEVELS + levels, error * tl.load(weights + line))


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _at(curves: tl.tensor, levels: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, LEVELS)[None, :] == levels[:, None], curves, 0.0), 1)


@kernel
def share_the_error(
    curves: tl.tensor, counts: tl.tensor, gains: tl.tensor, thresholds: tl.tensor,
    densities: tl.tensor, heads: tl.int32, mean_aim: tl.float32, head_aim: tl.float32,
    price_floor: tl.float32, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """One program a batch item."""
    pairs, live = tl.program_id(0) * heads + tl.arange(0, HEADS), tl.arange(0, HEADS) < heads
    levels = tl.arange(0, LEVELS)[None, :]
    found = tl.load(counts + pairs[:, None] * LEVELS + levels, live[:, None], 1)
    total = tl.sum(found, 1)[:, None]
    density = (total - tl.cumsum(found, 1) + found).to(tl.float32) / total.to(tl.float32)
    squares = tl.load(curves + pairs * LEVELS, live, 0.0)
    errors = tl.load(curves + pairs[:, None] * LEVELS + levels, live[:, None], 0.0)
    errors = tl.sqrt(errors / (squares[:, None] + 1e-30))
    errors = tl.where(levels == 0, 0.0, tl.where(errors < 1e9, errors, 1e9))
    errors = tl.associative_scan(errors, 1, _larger)
    allowed = (levels == 0) | ((errors <= head_aim) & (density <= _DENSEST))
    loudness = tl.sqrt(squares) / tl.load(gains + pairs, live, 1.0)
    loudness = tl.where(loudness < float("inf"), loudness, 0.0)
    loudness /= tl.sum(loudness) / heads + 1e-30
    weights = loudness * tl.sqrt(loudness)
    harm = errors / mean_aim * (weights / (tl.sum(weights) / heads + 1e-30))[:, None]

    best, price, stride = tl.zeros((HEADS,), tl.int32), 0.0, _PRICES / 2
    for _ in range(_HALVINGS):
        costs = density + tl.maximum(tl.exp2(price), price_floor) * harm
        trial = tl.argmin(tl.where(allowed, costs, float("inf")), 1)
        holds = tl.sum(_at(errors, trial)) <= mean_aim * heads
        best = tl.where(holds, trial, best)
        price, stride = price + tl.where(holds, -stride, stride), stride / 2

    higher = best + ((best > 0) & (_at(allowed.to(tl.float32), best + 1) > 0)).to(tl.int32)
    now, then = tl.sum(_at(errors, best)) / heads, tl.sum(_at(errors, higher)) / heads
    share = tl.minimum(tl.maximum((mean_aim - now) / (then - now + 1e-12), 0.0), 1.0)
    tl.store(thresholds + pairs, best + share * (higher - best), live)
    before = _at(density, best)
    tl.store(densities + pairs, before + share * (_at(density, higher) - before), live)

"""Sort similar tokens together, and summarise the keys.

Fused twins of the functions in `reference.grouping`. Tensors must be 16-bit and aligned.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...core.blocks import cdiv
from ..jit.triton_launch import launch
from ..operands import padded_dim, row_arguments
from ..reference.grouping import (
    BLOCK,
    FEATURES,
    RUN,
    SAMPLES,
    Keys,
    Queries,
    Side,
    basis_samples,
    levels_for,
    summaries_for,
)
from .common import kernel, load_rows, spread_out

_PROJECTED_AT_ONCE = 64
_ERRORS_AT_ONCE = 64
#: Tokens at once, warps and pipeline stages, by the least size of the parts.
_HALVING = [(12_000, (256, 8, 3)), (3000, (256, 4, 3)), (129, (128, 2, 1)), (0, (64, 1, 1))]


def sides(q: Tensor, k: Tensor, means_only: bool = False) -> tuple[Side, Side]:
    batch, heads, queries, dim = q.shape
    means, gains, bases = (
        q.new_empty((2, batch, heads, *shape), dtype=torch.float32)
        for shape in ((dim,), (), (dim, FEATURES))
    )
    launch(
        find_basis, 2 * batch * heads, *row_arguments(q), *row_arguments(k), means, gains, bases,
        batch * heads, heads, queries, k.shape[2], 0 if means_only else 3,
        ACTUAL_DIM=dim, HEAD_DIM=padded_dim(dim), FEATURES=FEATURES, SAMPLES=basis_samples(dim),
        num_warps=8,
    )  # fmt: skip
    return Side(q, means[0], gains[0], bases[0], BLOCK), Side(k, means[1], gains[1], bases[1], RUN)


def orders(queries: Side, keys: Side) -> tuple[Tensor, Tensor]:
    """Both sides share each launch. Tokens near a median may part otherwise than in the twin."""
    batch, heads, _, dim = queries.x.shape
    lists, lengths = batch * heads, [side.x.shape[2] for side in (queries, keys)]
    room = cdiv(max(lengths), 16) * 16
    features = queries.x.new_empty((2, batch, heads, room, FEATURES), dtype=torch.float16)
    order = queries.x.new_empty((2, 2, batch, heads, room), dtype=torch.int32)  # in turn
    bins = queries.x.new_empty(order.shape[1:], dtype=torch.int8)
    for which, side in enumerate((queries, keys)):
        launch(
            project, lists * cdiv(lengths[which], _PROJECTED_AT_ONCE),
            *row_arguments(side.x), side.mean, side.gain, side.basis, features[which],
            order[0, which], heads, lengths[which], room,
            ACTUAL_DIM=dim, HEAD_DIM=padded_dim(dim), FEATURES=FEATURES, STEP=_PROJECTED_AT_ONCE,
        )  # fmt: skip

    depths = [levels_for(side.x.shape[2], side.leaf) for side in (queries, keys)]
    buffers = order.unbind()
    for level in range(max(depths)):
        active = [which for which in range(2) if level < depths[which]]
        chunk, warps, stages = next(way for least, way in _HALVING if room >> level >= least)
        launch(
            halve_parts, len(active) * lists << level,
            features, buffers[level % 2], buffers[1 - level % 2], bins,
            level, active[0] * lists, lists, room, lengths[0], queries.leaf, lengths[1], keys.leaf,
            FEATURES=FEATURES, SAMPLES=min(SAMPLES, chunk), CHUNK=chunk, STAGES=stages,
            num_warps=warps,
        )  # fmt: skip
    return order[depths[0] % 2, 0, :, :, : lengths[0]], order[depths[1] % 2, 1, :, :, : lengths[1]]


def gather_queries(q: Tensor, order: Tensor) -> Queries:
    batch, heads, tokens, dim = q.shape
    shape = (batch, heads, cdiv(tokens, BLOCK), dim)
    result = Queries(q.new_empty(q.shape), *(q.new_empty(shape, dtype=torch.float32) for _ in "mv"))
    launch(
        gather_query_blocks, math.prod(shape[:3]),
        *row_arguments(q), order, order.stride(1), result.q, result.means, result.variances, heads,
        tokens, ACTUAL_DIM=dim, HEAD_DIM=padded_dim(dim), BLOCK=BLOCK,
        num_warps=padded_dim(dim) // 16,
    )  # fmt: skip
    return result


def gather_keys(k: Tensor, v: Tensor, order: Tensor, tilt: Tensor) -> Keys:
    batch, heads, tokens, dim = k.shape
    each = (batch, heads, summaries_for(tokens))
    new_k, new_v = (k.new_empty((batch, heads, each[2] + tokens, dim)) for _ in "kv")
    result = Keys(new_k, new_v, *map(tilt.new_empty, (each, (*each, dim), each)))
    launch(
        gather_key_runs, math.prod(each),
        *row_arguments(k), *row_arguments(v), order, order.stride(1), tilt, new_k, new_v,
        result.entropies, result.key_variances, result.value_variances, heads, tokens, each[2],
        ACTUAL_DIM=dim, HEAD_DIM=padded_dim(dim), RUN=RUN, num_warps=padded_dim(dim) // 64,
    )  # fmt: skip
    return result


def block_errors(
    queries: Queries, keys: Keys, tilt: Tensor, key_mean: Tensor, scale: float
) -> Tensor:
    batch, heads, blocks, dim = queries.means.shape
    summaries, side = keys.entropies.shape[2], _ERRORS_AT_ONCE
    errors = tilt.new_empty((batch, heads, blocks, summaries * RUN // BLOCK))
    launch(
        estimate_errors, batch * heads * cdiv(blocks, side) * (summaries // side),
        queries.means, queries.variances, keys.k, keys.entropies, keys.key_variances,
        keys.value_variances, tilt, key_mean, errors,
        blocks, summaries, keys.k.shape[2] - summaries, scale,
        ACTUAL_DIM=dim, RUNS=BLOCK // RUN, LOG_RUN=math.log(RUN), SIDE=side, num_warps=8,
    )  # fmt: skip
    return errors


#: A part is split by a histogram of this many bins over one deviation each side of its mean,
#: which is as far as a median can lie. Tokens in the median's bin go either way.
BINS = tl.constexpr(64)


@triton.jit
def _normalised(x: tl.tensor) -> tl.tensor:
    return (x / tl.maximum(tl.max(tl.abs(x)), 1e-30)).to(tl.float16)


@triton.jit
def _sample(
    sides: tl.tuple, of_queries: tl.tensor, ACTUAL_DIM: tl.constexpr, HEAD_DIM: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    q, q_row, seqlen_q, k, k_row, seqlen_k = sides
    every = tl.full((COUNT,), True, tl.int1)
    if of_queries:
        rows = load_rows(q, spread_out(seqlen_q, COUNT) * q_row, every, ACTUAL_DIM, HEAD_DIM)
    else:
        rows = load_rows(k, spread_out(seqlen_k, COUNT) * k_row, every, ACTUAL_DIM, HEAD_DIM)
    return rows.to(tl.float32)


@triton.jit
def _standardised(rows: tl.tensor, ACTUAL_DIM: tl.constexpr) -> tl.tuple:
    """Centred rows with unit variance, their mean, and the gain that gave them that variance."""
    mean = tl.sum(rows, 0) / rows.shape[0]
    rows -= mean[None, :]
    gain = 1.0 / tl.sqrt(tl.sum(rows * rows) / (rows.shape[0] * ACTUAL_DIM) + 1e-30)
    return (rows * gain).to(tl.float16), mean, gain


@triton.jit
def _orthonormal(rows: tl.tensor) -> tl.tensor:
    """Gram-Schmidt. A row that the earlier ones nearly span fades to zero."""
    numbers = tl.arange(0, rows.shape[0])[:, None]
    floor = tl.max(tl.sum(rows * rows, 1)) * 1e-5 + 1e-30
    for number in range(rows.shape[0]):
        row = tl.sum(tl.where(numbers == number, rows, 0.0), 0)[None, :]
        row /= tl.sqrt(tl.sum(row * row) + floor)
        rest = tl.where(numbers > number, rows - tl.sum(rows * row, 1)[:, None] * row, rows)
        rows = tl.where(numbers == number, row, rest)
    return rows.to(tl.float16)


@kernel
def find_basis(
    q: tl.tensor, q_batch: tl.int64, q_head: tl.int64, q_row: tl.int64,
    k: tl.tensor, k_batch: tl.int64, k_head: tl.int64, k_row: tl.int64,
    means: tl.tensor, gains: tl.tensor, bases: tl.tensor,
    lists: tl.int32, heads: tl.int32, seqlen_q: tl.int32, seqlen_k: tl.int32, steps: tl.int32,
    ACTUAL_DIM: tl.constexpr, HEAD_DIM: tl.constexpr, FEATURES: tl.constexpr, SAMPLES: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each head of q, and then one for each head of k. `steps` is 3, or 0."""
    program = tl.program_id(0)
    batch, head = program % lists // heads, program % heads
    sides = (q + (batch * q_batch + head * q_head) * 8, q_row, seqlen_q,
             k + (batch * k_batch + head * k_head) * 8, k_row, seqlen_k)  # fmt: skip
    for_queries = program < lists
    _, mean, gain = _standardised(
        _sample(sides, for_queries, ACTUAL_DIM, HEAD_DIM, SAMPLES), ACTUAL_DIM
    )
    basis = _sample(sides, for_queries, ACTUAL_DIM, HEAD_DIM, FEATURES) - mean[None, :]
    # Multiply by the other side's covariance, this side's, and the other's again. As a loop, only
    # one sample is in shared memory at a time.
    for step in tl.range(steps, num_stages=1):
        sample = _sample(sides, for_queries == (step == 1), ACTUAL_DIM, HEAD_DIM, SAMPLES)
        narrow, _mean, _gain = _standardised(sample, ACTUAL_DIM)
        scores = tl.dot(_normalised(basis), narrow.T)
        rows = _normalised(scores) if step == 1 else _orthonormal(scores)
        basis = tl.dot(rows, narrow) * SAMPLES**-0.5

    channels, columns = tl.arange(0, HEAD_DIM), tl.arange(0, FEATURES)[:, None]
    tl.store(means + program * ACTUAL_DIM + channels, mean, channels < ACTUAL_DIM)
    tl.store(gains + program, gain)
    target = bases + (program * ACTUAL_DIM + channels[None, :]) * FEATURES + columns
    tl.store(target, basis, channels[None, :] < ACTUAL_DIM)


@kernel
def project(
    x: tl.tensor, x_batch: tl.int64, x_head: tl.int64, x_row: tl.int64,
    mean: tl.tensor, gain: tl.tensor, basis: tl.tensor, features: tl.tensor, order: tl.tensor,
    heads: tl.int32, tokens: tl.int32, room: tl.int64,
    ACTUAL_DIM: tl.constexpr, HEAD_DIM: tl.constexpr, FEATURES: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Write each token's features, and the order that leaves it where it is."""
    steps = tl.cdiv(tokens, STEP)
    pair, rows = tl.program_id(0) // steps, tl.program_id(0) % steps * STEP + tl.arange(0, STEP)
    channels, columns = tl.arange(0, HEAD_DIM), tl.arange(0, FEATURES)
    offsets = pair // heads * x_batch + pair % heads * x_head + rows * x_row
    centred = load_rows(x, offsets, rows < tokens, ACTUAL_DIM, HEAD_DIM).to(tl.float32)
    centred -= tl.load(mean + pair * ACTUAL_DIM + channels, channels < ACTUAL_DIM, 0.0)[None, :]
    onto = basis + (pair * ACTUAL_DIM + channels[:, None]) * FEATURES + columns[None, :]
    onto = tl.load(onto, channels[:, None] < ACTUAL_DIM, 0.0).to(tl.float16)
    result = tl.dot((centred * tl.load(gain + pair)).to(tl.float16), onto)
    places = pair * room + rows
    tl.store(
        features + places[:, None] * FEATURES + columns[None, :], result, rows[:, None] < tokens
    )
    tl.store(order + places, rows, rows < tokens)


@triton.jit
def _leading_direction(sample: tl.tensor) -> tl.tuple:
    """A direction, scaled so that the sample has unit variance along it, and the sample's mean."""
    mean = tl.sum(sample, 0) / sample.shape[0]
    centred = sample - mean[None, :]
    power = tl.dot(centred.to(tl.float16).T, centred.to(tl.float16))
    for _ in tl.static_range(3):
        narrow = _normalised(power)
        power = tl.dot(narrow, narrow)
    rows = tl.arange(0, sample.shape[1])[:, None]
    strongest = tl.argmax(tl.sum(tl.where(rows == rows.T, power, 0.0), 1), 0)
    direction = tl.sum(tl.where(rows == strongest, power, 0.0), 0)
    along = tl.sum(centred * direction[None, :], 1)
    direction /= tl.sqrt(tl.sum(along * along) / sample.shape[0] + 1e-30)
    return direction, tl.sum(mean * direction)


@kernel
def halve_parts(
    features: tl.tensor, order: tl.tensor, new_order: tl.tensor, bins: tl.tensor,
    level: tl.int32, first_list: tl.int32, query_lists: tl.int32, room: tl.int64,
    seqlen_q: tl.int32, query_leaf: tl.int32, seqlen_k: tl.int32, key_leaf: tl.int32,
    FEATURES: tl.constexpr, SAMPLES: tl.constexpr, CHUNK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """One program a part: move its tokens below the median first. Query lists precede key lists."""
    which, part = first_list + (tl.program_id(0) >> level), tl.program_id(0) % (1 << level)
    tokens = tl.where(which < query_lists, seqlen_q, seqlen_k)
    leaf = tl.where(which < query_lists, query_leaf, key_leaf)
    leaves = tl.cdiv(tokens, leaf).to(tl.int64)
    first = tl.minimum(((part * leaves) >> level) * leaf, tokens)
    lower = tl.minimum((((2 * part + 1) * leaves) >> (level + 1)) * leaf, tokens) - first
    size = tl.minimum((((part + 1) * leaves) >> level) * leaf, tokens) - first
    lower, size = lower.to(tl.int32), size.to(tl.int32)
    start = which * room + first
    features += which * room * FEATURES + tl.arange(0, FEATURES)[None, :]
    within = tl.arange(0, CHUNK)

    places = spread_out(size, SAMPLES)
    sampled = tl.load(order + start + places, places < size, 0)
    direction, middle = _leading_direction(
        tl.load(features + sampled[:, None] * FEATURES).to(tl.float32)
    )
    counts = tl.zeros((BINS,), tl.int32)
    for done in tl.range(0, size, CHUNK, num_stages=STAGES):
        inside = done + within < size
        token = tl.load(order + start + done + within, inside, 0)
        x = tl.load(features + token[:, None] * FEATURES).to(tl.float32)
        along = (tl.sum(x * direction[None, :], 1) - middle + 1) * (BINS / 2)
        # Written so that a NaN lands in the top bin too: the result must be a permutation.
        found = tl.where(inside & (along < BINS - 1), tl.maximum(along, 0.0), BINS - 1).to(tl.int32)
        tl.store(bins + start + done + within, found.to(tl.int8), inside)
        counts += tl.histogram(found, BINS)
    tl.debug_barrier()

    below = tl.cumsum(counts) < lower
    median = tl.sum(below.to(tl.int32))
    ties_wanted = lower - tl.sum(tl.where(below, counts, 0))
    smaller, tied = 0, 0
    for done in tl.range(0, size, CHUNK, num_stages=STAGES):
        inside = done + within < size
        found = tl.load(bins + start + done + within, inside, BINS)
        # Both running counts in one scan: below the median in the low half, tied in the high.
        flags = (found < median).to(tl.int32) + ((found == median).to(tl.int32) << 16)
        running = tl.cumsum(flags)
        ties = tied + (running >> 16)
        gone_down = smaller + (running & 0xFFFF) + tl.minimum(ties, ties_wanted)
        down = (found < median) | ((found == median) & (ties <= ties_wanted))
        place = tl.where(down, gone_down - 1, lower + done + within - gone_down)
        tl.store(new_order + start + place, tl.load(order + start + done + within, inside), inside)
        total = tl.sum(flags)
        smaller, tied = smaller + (total & 0xFFFF), tied + (total >> 16)


@triton.jit
def _copy_rows(
    x: tl.tensor, offsets: tl.tensor, live: tl.tensor, target: tl.tensor, write: tl.tensor,
    ACTUAL_DIM: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Gather rows, store those marked `write` one after another, and return all in fp32."""
    values = load_rows(x, offsets, live, ACTUAL_DIM, HEAD_DIM)
    rows, channels = tl.arange(0, values.shape[0])[:, None], tl.arange(0, HEAD_DIM)[None, :]
    tl.store(
        target + rows * ACTUAL_DIM + channels, values, write[:, None] & (channels < ACTUAL_DIM)
    )
    return values.to(tl.float32)


@triton.jit
def _weighted_moments(x: tl.tensor, weights: tl.tensor) -> tl.tuple:
    mean = tl.sum(x * weights[:, None], 0)
    centred = x - mean[None, :]
    return mean, tl.sum(centred * centred * weights[:, None], 0)


@kernel
def gather_query_blocks(
    q: tl.tensor, q_batch: tl.int64, q_head: tl.int64, q_row: tl.int64, order: tl.tensor,
    room: tl.int64, grouped: tl.tensor, means: tl.tensor, variances: tl.tensor,
    heads: tl.int32, tokens: tl.int32, ACTUAL_DIM: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    program, blocks = tl.program_id(0), tl.cdiv(tokens, BLOCK)
    pair, first = program // blocks, program % blocks * BLOCK
    rows, channels = first + tl.arange(0, BLOCK), tl.arange(0, HEAD_DIM)
    live = rows < tokens
    offsets = pair // heads * q_batch + pair % heads * q_head
    offsets += tl.load(order + pair * room + rows, live, 0) * q_row
    target = grouped + (pair.to(tl.int64) * tokens + first) * ACTUAL_DIM
    x = _copy_rows(q, offsets, live, target, live, ACTUAL_DIM, HEAD_DIM)
    mean, variance = _weighted_moments(x, live.to(tl.float32) / tl.minimum(tokens - first, BLOCK))
    tl.store(means + program.to(tl.int64) * ACTUAL_DIM + channels, mean, channels < ACTUAL_DIM)
    tl.store(
        variances + program.to(tl.int64) * ACTUAL_DIM + channels, variance, channels < ACTUAL_DIM
    )


@kernel
def gather_key_runs(
    k: tl.tensor, k_batch: tl.int64, k_head: tl.int64, k_row: tl.int64,
    v: tl.tensor, v_batch: tl.int64, v_head: tl.int64, v_row: tl.int64,
    order: tl.tensor, room: tl.int64, tilt: tl.tensor, new_k: tl.tensor, new_v: tl.tensor,
    entropies: tl.tensor, key_variances: tl.tensor, value_variances: tl.tensor,
    heads: tl.int32, tokens: tl.int32, summaries: tl.int32,
    ACTUAL_DIM: tl.constexpr, HEAD_DIM: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    """One program a summary."""
    program = tl.program_id(0)
    pair, slot = program // summaries, program % summaries
    run = tl.minimum(slot, tl.cdiv(tokens, RUN) - 1)  # padding repeats the last run
    rows, channels = run * RUN + tl.arange(0, RUN), tl.arange(0, HEAD_DIM)
    live = rows < tokens
    token = tl.load(order + pair * room + rows, live, 0)
    write = rows < tl.where(slot == run, tokens, 0)
    base = pair.to(tl.int64) * (summaries + tokens) * ACTUAL_DIM
    summary, copy = base + slot * ACTUAL_DIM + channels, base + (summaries + run * RUN) * ACTUAL_DIM

    offsets = pair // heads * k_batch + pair % heads * k_head + token * k_row
    x = _copy_rows(k, offsets, live, new_k + copy, write, ACTUAL_DIM, HEAD_DIM)
    scores = tl.sum(
        x * tl.load(tilt + pair * ACTUAL_DIM + channels, channels < ACTUAL_DIM, 0.0)[None, :], 1
    )
    scores -= tl.max(tl.where(live, scores, -float("inf")))
    weights = tl.where(live, tl.exp(scores), 0.0)
    total = tl.sum(weights)
    weights /= total
    entropy = tl.log(total) - tl.sum(weights * scores)
    tl.store(entropies + program, tl.where(slot == run, entropy, -float("inf")))
    mean, variance = _weighted_moments(x, weights)
    tl.store(new_k + summary, mean, channels < ACTUAL_DIM)
    tl.store(
        key_variances + program.to(tl.int64) * ACTUAL_DIM + channels,
        variance,
        channels < ACTUAL_DIM,
    )

    offsets = pair // heads * v_batch + pair % heads * v_head + token * v_row
    x = _copy_rows(v, offsets, live, new_v + copy, write, ACTUAL_DIM, HEAD_DIM)
    mean, variance = _weighted_moments(x, weights)
    tl.store(new_v + summary, mean, channels < ACTUAL_DIM)
    tl.store(value_variances + program, tl.sum(variance))


@kernel
def estimate_errors(
    means: tl.tensor, variances: tl.tensor, new_k: tl.tensor, entropies: tl.tensor,
    key_variances: tl.tensor, value_variances: tl.tensor, tilt: tl.tensor, key_mean: tl.tensor,
    errors: tl.tensor, blocks: tl.int32, summaries: tl.int32, tokens: tl.int32, scale: tl.float32,
    ACTUAL_DIM: tl.constexpr, RUNS: tl.constexpr, LOG_RUN: tl.constexpr, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    """One program for SIDE blocks of queries and SIDE summaries, of which RUNS make a block."""
    across, down = summaries // SIDE, tl.cdiv(blocks, SIDE)
    pair = (tl.program_id(0) // across // down).to(tl.int64)
    rows = tl.program_id(0) // across % down * SIDE + tl.arange(0, SIDE)
    first = tl.program_id(0) % across * SIDE
    slots = first + tl.arange(0, SIDE)
    q_rows = (pair * blocks + tl.minimum(rows, blocks - 1))[:, None] * ACTUAL_DIM
    mass, spread = tl.zeros((SIDE, SIDE), tl.float32), tl.zeros((SIDE, SIDE), tl.float32)
    for start in tl.range(0, ACTUAL_DIM, 32, num_stages=1):
        channels = start + tl.arange(0, 32)[None, :]
        inside = channels < ACTUAL_DIM
        mean = tl.load(means + q_rows + channels, inside, 0.0) * scale
        away = mean - tl.load(tilt + pair * ACTUAL_DIM + channels, inside, 0.0)
        reach = away * away + tl.load(variances + q_rows + channels, inside, 0.0) * (scale * scale)
        keys = tl.load(
            new_k + (pair * (summaries + tokens) + slots)[:, None] * ACTUAL_DIM + channels,
            inside,
            0.0,
        )
        keys = keys.to(tl.float32) - tl.load(key_mean + pair * ACTUAL_DIM + channels, inside, 0.0)
        widths = tl.load(
            key_variances + (pair * summaries + slots)[:, None] * ACTUAL_DIM + channels, inside, 0.0
        )
        mass, spread = tl.dot(mean, keys.T, mass), tl.dot(reach, widths.T, spread)
    mass += tl.load(entropies + pair * summaries + slots)[None, :] + tl.minimum(spread / 2, LOG_RUN)
    spread *= tl.load(value_variances + pair * summaries + slots)[None, :]
    each = (mass + tl.log(spread + 1e-30) / 2).reshape(SIDE, SIDE // RUNS, RUNS)
    top = tl.maximum(tl.max(each, 2), -3e38)
    summed = top + tl.log(tl.sum(tl.exp(each - top[:, :, None]), 2))
    columns = first // RUNS + tl.arange(0, SIDE // RUNS)[None, :]
    target = errors + (pair * blocks + rows)[:, None] * (summaries // RUNS) + columns
    tl.store(target, summed, rows[:, None] < blocks)

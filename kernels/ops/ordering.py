"""Sort similar tokens together.

Fused twins of the functions in `reference.ordering`. Tensors must be 16-bit and aligned.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...core.blocks import cdiv
from ..jit.triton_launch import launch
from ..operands import padded_dim, row_arguments
from ..reference import ordering as twin
from ..reference.ordering import FEATURES, SAMPLES, Rows, Side, basis_samples, count_of, levels_for
from .common import kernel, load_rows, spread_out

_LEAST_VARIANCE = tl.constexpr(twin.LEAST_VARIANCE)
_PROJECTED_AT_ONCE = 8192  # elements
#: Sampled tokens, tokens at once and warps, by the least size of the parts.
_HALVING = [
    (6000, (SAMPLES, 2048, 16)), (1500, (SAMPLES, 512, 4)), (750, (SAMPLES, 256, 2)),
    (300, (SAMPLES, 64, 1)), (0, (64, 64, 1)),
]  # fmt: skip


def sides(q: Tensor, k: Tensor, rows: Rows = (None, None)) -> tuple[Side, Side]:
    batch, heads, _, dim = q.shape
    found = [
        q.new_empty((2, batch, heads, *shape), dtype=torch.float32)
        for shape in ((dim,), (), (dim, FEATURES), (dim,))
    ]
    launch(
        find_basis, 2 * batch * heads, *row_arguments(q), *row_arguments(k), *rows, *found,
        batch * heads, heads, count_of(q, rows[0]), count_of(k, rows[1]), 3,
        ACTUAL_DIM=dim, HEAD_DIM=padded_dim(dim), FEATURES=FEATURES, SAMPLES=basis_samples(dim),
        num_warps=8,
    )  # fmt: skip
    return twin.both_sides(q, k, rows, *found)


def features_of(side: Side) -> Tensor:
    features = side.x.new_empty((*side.x.shape[:3], FEATURES), dtype=torch.float16)
    _project(side, features, None)
    return features


def _project(side: Side, features: Tensor, order: Tensor | None) -> None:
    batch, heads, tokens, dim = side.x.shape
    step = _PROJECTED_AT_ONCE // padded_dim(dim)
    launch(
        project, batch * heads * cdiv(tokens, step),
        *row_arguments(side.x), side.mean, side.gain, side.basis, features, order,
        heads, tokens, features.shape[2],
        ACTUAL_DIM=dim, HEAD_DIM=padded_dim(dim), FEATURES=FEATURES, STEP=step,
    )  # fmt: skip


def orders(queries: Side, keys: Side) -> tuple[Tensor, Tensor]:
    """Both sides share each launch. Tokens near a median may part otherwise than in the twin."""
    batch, heads = queries.x.shape[:2]
    lists, lengths = batch * heads, [side.tokens for side in (queries, keys)]
    room = cdiv(max(queries.x.shape[2], keys.x.shape[2]), 16) * 16
    features = queries.x.new_empty((2, batch, heads, room, FEATURES), dtype=torch.float16)
    # Two buffers, used in turn. Zeros are valid indices, in a dry run too.
    order = queries.x.new_zeros((2, 2, batch, heads, room), dtype=torch.int32)
    bins = queries.x.new_empty(order.shape[1:], dtype=torch.int8)
    for which, side in enumerate((queries, keys)):
        _project(side, features[which], order[0, which])
        if side.rows is not None:
            order[0, which, :, :, : side.tokens] = side.rows

    depths = [levels_for(side.tokens, side.leaf) for side in (queries, keys)]
    buffers, longest = order.unbind(), cdiv(max(lengths), 16) * 16
    for level in range(max(depths)):
        active = [which for which in range(2) if level < depths[which]]
        samples, chunk, warps = next(way for least, way in _HALVING if longest >> level >= least)
        launch(
            halve_parts, len(active) * lists << level,
            features, buffers[level % 2], buffers[1 - level % 2], bins,
            level, active[0] * lists, lists, room, lengths[0], queries.leaf, lengths[1], keys.leaf,
            FEATURES=FEATURES, SAMPLES=samples, CHUNK=chunk, num_warps=warps,
        )  # fmt: skip
    return order[depths[0] % 2, 0, :, :, : lengths[0]], order[depths[1] % 2, 1, :, :, : lengths[1]]


#: A part is split by a histogram of this many bins over one deviation each side of its mean,
#: which is as far as a median can lie. Tokens in the median's bin go either way.
BINS = tl.constexpr(64)


@triton.jit
def _normalised(x: tl.tensor) -> tl.tensor:
    return (x / tl.maximum(tl.max(tl.abs(x)), 1e-30)).to(tl.float16)


@triton.jit
def spread_over(rows: tl.tensor, tokens: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    places = spread_out(tokens, COUNT)
    if rows is not None:
        places = tl.load(rows + places).to(tl.int64)
    return places


@triton.jit
def _sample(
    sides: tl.tuple, q_rows: tl.tensor, k_rows: tl.tensor, of_queries: tl.tensor,
    ACTUAL_DIM: tl.constexpr, HEAD_DIM: tl.constexpr, COUNT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    q, q_row, seqlen_q, k, k_row, seqlen_k = sides
    every = tl.full((COUNT,), True, tl.int1)
    if of_queries:
        offsets = spread_over(q_rows, seqlen_q, COUNT) * q_row
        rows = load_rows(q, offsets, every, ACTUAL_DIM, HEAD_DIM)
    else:
        offsets = spread_over(k_rows, seqlen_k, COUNT) * k_row
        rows = load_rows(k, offsets, every, ACTUAL_DIM, HEAD_DIM)
    return rows.to(tl.float32)


@triton.jit
def _standardised(rows: tl.tensor, ACTUAL_DIM: tl.constexpr) -> tl.tuple:
    """Centred rows with unit variance, their mean, and the gain that gave them that variance."""
    mean = tl.sum(rows, 0) / rows.shape[0]
    rows -= mean[None, :]
    gain = 1.0 / tl.sqrt(tl.sum(rows * rows) / (rows.shape[0] * ACTUAL_DIM) + 1e-30)
    return (rows * gain).to(tl.float16), mean, gain


@triton.jit
def _variances(standardised: tl.tensor) -> tl.tensor:
    wide = standardised.to(tl.float32)
    return tl.sum(wide * wide, 0) / wide.shape[0] + _LEAST_VARIANCE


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
    q_rows: tl.tensor, k_rows: tl.tensor,
    means: tl.tensor, gains: tl.tensor, bases: tl.tensor, metrics: tl.tensor,
    lists: tl.int32, heads: tl.int32, seqlen_q: tl.int32, seqlen_k: tl.int32, steps: tl.int32,
    ACTUAL_DIM: tl.constexpr, HEAD_DIM: tl.constexpr, FEATURES: tl.constexpr, SAMPLES: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each head of q, and then one for each head of k. `steps` is always 3."""
    program = tl.program_id(0)
    batch, head = program % lists // heads, program % heads
    sides = (q + (batch * q_batch + head * q_head) * 8, q_row, seqlen_q,
             k + (batch * k_batch + head * k_head) * 8, k_row, seqlen_k)  # fmt: skip
    for_queries = program < lists
    channels, columns = tl.arange(0, HEAD_DIM), tl.arange(0, FEATURES)[:, None]
    others = _sample(sides, q_rows, k_rows, program >= lists, ACTUAL_DIM, HEAD_DIM, SAMPLES)
    metric = _variances(_standardised(others, ACTUAL_DIM)[0])
    own, mean, gain = _standardised(
        _sample(sides, q_rows, k_rows, for_queries, ACTUAL_DIM, HEAD_DIM, SAMPLES), ACTUAL_DIM
    )
    metric = tl.where(channels < ACTUAL_DIM, tl.sqrt(metric / _variances(own)), 0.0)
    metric /= tl.max(metric)
    tl.store(metrics + program * ACTUAL_DIM + channels, metric, channels < ACTUAL_DIM)

    basis = (
        _sample(sides, q_rows, k_rows, for_queries, ACTUAL_DIM, HEAD_DIM, FEATURES) - mean[None, :]
    )
    # Multiply by the other side's covariance, this side's, and the other's again. As a loop, only
    # one sample is in shared memory at a time.
    for step in tl.range(steps, num_stages=1):
        sample = _sample(
            sides, q_rows, k_rows, for_queries == (step == 1), ACTUAL_DIM, HEAD_DIM, SAMPLES
        )
        narrow, _mean, _gain = _standardised(sample, ACTUAL_DIM)
        scores = tl.dot(_normalised(basis), narrow.T)
        rows = _normalised(scores) if step == 1 else _orthonormal(scores)
        basis = tl.dot(rows, narrow) * SAMPLES**-0.5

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
    if order is not None:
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
    FEATURES: tl.constexpr, SAMPLES: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """One program a part: move its tokens below the median first. Query lists precede key lists."""
    which, part = first_list + (tl.program_id(0) >> level), tl.program_id(0) % (1 << level)
    tokens = tl.where(which < query_lists, seqlen_q, seqlen_k)
    leaf = tl.where(which < query_lists, query_leaf, key_leaf)
    leaves = tl.cdiv(tokens, leaf).to(tl.int64)
    first = ((part * leaves) >> level) * leaf
    lower = tl.minimum((((2 * part + 1) * leaves) >> (level + 1)) * leaf, tokens) - first
    size = tl.minimum((((part + 1) * leaves) >> level) * leaf, tokens) - first
    lower, size = lower.to(tl.int32), size.to(tl.int32)
    # A part has room for whole sixteens, which lets the last two loops load several at once.
    start, padded = (which * room + first) // 16 * 16, tl.cdiv(size, 16) * 16
    order, new_order, bins = order + start, new_order + start, bins + start
    features += which * room * FEATURES + tl.arange(0, FEATURES)[None, :]

    sampled = tl.load(order + spread_out(size, SAMPLES))
    direction, middle = _leading_direction(
        tl.load(features + sampled[:, None] * FEATURES).to(tl.float32)
    )
    for done in tl.range(0, size, CHUNK, num_stages=1):
        places = done + tl.arange(0, CHUNK)
        token = tl.load(order + places, places < size, 0)
        x = tl.load(features + token[:, None] * FEATURES).to(tl.float32)
        along = (tl.sum(x * direction[None, :], 1) - middle + 1) * (BINS / 2)
        # Written so that a NaN lands in the top bin too: the result must be a permutation.
        along = tl.where((places < size) & (along < BINS - 1), tl.maximum(along, 0.0), BINS - 1)
        tl.store(bins + places, along.to(tl.int32).to(tl.int8), places < padded)
    tl.debug_barrier()

    counts, within = tl.zeros((BINS,), tl.int32), tl.arange(0, 2 * CHUNK)
    for done in tl.range(0, size, 2 * CHUNK, num_stages=1):
        found = tl.load(bins + done + within, done + within < padded, BINS - 1)
        counts += tl.histogram(found.to(tl.int32), BINS)
    below = tl.cumsum(counts) < lower
    median = tl.sum(below.to(tl.int32))
    ties_wanted = lower - tl.sum(tl.where(below, counts, 0))
    smaller, tied = 0, 0
    for done in tl.range(0, size, 2 * CHUNK, num_stages=1):
        found = tl.load(bins + done + within, done + within < padded, BINS)
        token = tl.load(order + done + within, done + within < padded)
        # Both running counts in one scan: below the median in the low half, tied in the high.
        flags = (found < median).to(tl.int32) + ((found == median).to(tl.int32) << 16)
        running = tl.cumsum(flags)
        ties = tied + (running >> 16)
        gone_down = smaller + (running & 0xFFFF) + tl.minimum(ties, ties_wanted)
        down = (found < median) | ((found == median) & (ties <= ties_wanted))
        place = tl.where(down, gone_down - 1, lower + done + within - gone_down)
        tl.store(new_order + place, token, done + within < size)
        total = tl.sum(flags)
        smaller, tied = smaller + (total & 0xFFFF), tied + (total >> 16)

"""Sort similar tokens together, and summarise the keys. See `kernels.grouping_reference`."""

import triton
import triton.language as tl

from .common import kernel, load_rows, spread_out

#: A part is split by a histogram of this many bins over one deviation each side of its mean,
#: which is as far as a median can lie. Tokens in the median's bin go either way.
BINS = tl.constexpr(64)


@triton.jit
def _normalised(x: tl.tensor) -> tl.tensor:
    return (x / tl.maximum(tl.max(tl.abs(x)), 1e-30)).to(tl.float16)


@triton.jit
def _sample(
    sides: tl.tuple, of_queries: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    q, q_row, queries, k, k_row, keys = sides
    every = tl.full((COUNT,), True, tl.int1)
    if of_queries:
        rows = load_rows(q, spread_out(queries, COUNT) * q_row, every, DIM, WIDTH)
    else:
        rows = load_rows(k, spread_out(keys, COUNT) * k_row, every, DIM, WIDTH)
    return rows.to(tl.float32)


@triton.jit
def _standardised(rows: tl.tensor, DIM: tl.constexpr) -> tl.tuple:
    """Centred rows with unit variance, their mean, and the gain that gave them that variance."""
    mean = tl.sum(rows, 0) / rows.shape[0]
    rows -= mean[None, :]
    gain = 1.0 / tl.sqrt(tl.sum(rows * rows) / (rows.shape[0] * DIM) + 1e-30)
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
    lists: tl.int32, heads: tl.int32, queries: tl.int32, keys: tl.int32, steps: tl.int32,
    DIM: tl.constexpr, WIDTH: tl.constexpr, FEATURES: tl.constexpr, SAMPLES: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each head of q, and then one for each head of k. `steps` is 3, or 0."""
    program = tl.program_id(0)
    batch, head = program % lists // heads, program % heads
    sides = (q + (batch * q_batch + head * q_head) * 8, q_row, queries,
             k + (batch * k_batch + head * k_head) * 8, k_row, keys)  # fmt: skip
    for_queries = program < lists
    _, mean, gain = _standardised(_sample(sides, for_queries, DIM, WIDTH, SAMPLES), DIM)
    basis = _sample(sides, for_queries, DIM, WIDTH, FEATURES) - mean[None, :]
    # Multiply by the other side's covariance, this side's, and the other's again. As a loop, only
    # one sample is in shared memory at a time.
    for step in tl.range(steps, num_stages=1):
        sample = _sample(sides, for_queries == (step == 1), DIM, WIDTH, SAMPLES)
        narrow, _mean, _gain = _standardised(sample, DIM)
        scores = tl.dot(_normalised(basis), narrow.T)
        rows = _normalised(scores) if step == 1 else _orthonormal(scores)
        basis = tl.dot(rows, narrow) * SAMPLES**-0.5

    channels, columns = tl.arange(0, WIDTH), tl.arange(0, FEATURES)[:, None]
    tl.store(means + program * DIM + channels, mean, channels < DIM)
    tl.store(gains + program, gain)
    target = bases + (program * DIM + channels[None, :]) * FEATURES + columns
    tl.store(target, basis, channels[None, :] < DIM)


@kernel
def project(
    x: tl.tensor, x_batch: tl.int64, x_head: tl.int64, x_row: tl.int64,
    mean: tl.tensor, gain: tl.tensor, basis: tl.tensor, features: tl.tensor, order: tl.tensor,
    heads: tl.int32, tokens: tl.int32, room: tl.int64,
    DIM: tl.constexpr, WIDTH: tl.constexpr, FEATURES: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Write each token's features, and the order that leaves it where it is."""
    steps = tl.cdiv(tokens, STEP)
    pair, rows = tl.program_id(0) // steps, tl.program_id(0) % steps * STEP + tl.arange(0, STEP)
    channels, columns = tl.arange(0, WIDTH), tl.arange(0, FEATURES)
    offsets = pair // heads * x_batch + pair % heads * x_head + rows * x_row
    centred = load_rows(x, offsets, rows < tokens, DIM, WIDTH).to(tl.float32)
    centred -= tl.load(mean + pair * DIM + channels, channels < DIM, 0.0)[None, :]
    onto = basis + (pair * DIM + channels[:, None]) * FEATURES + columns[None, :]
    onto = tl.load(onto, channels[:, None] < DIM, 0.0).to(tl.float16)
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
    queries: tl.int32, query_leaf: tl.int32, keys: tl.int32, key_leaf: tl.int32,
    FEATURES: tl.constexpr, SAMPLES: tl.constexpr, CHUNK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """One program a part: move its tokens below the median first. Query lists precede key lists."""
    which, part = first_list + (tl.program_id(0) >> level), tl.program_id(0) % (1 << level)
    tokens = tl.where(which < query_lists, queries, keys)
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
    DIM: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Gather rows, store those marked `write` one after another, and return all in fp32."""
    values = load_rows(x, offsets, live, DIM, WIDTH)
    rows, channels = tl.arange(0, values.shape[0])[:, None], tl.arange(0, WIDTH)[None, :]
    tl.store(target + rows * DIM + channels, values, write[:, None] & (channels < DIM))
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
    heads: tl.int32, tokens: tl.int32, DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    program, blocks = tl.program_id(0), tl.cdiv(tokens, BLOCK)
    pair, first = program // blocks, program % blocks * BLOCK
    rows, channels = first + tl.arange(0, BLOCK), tl.arange(0, WIDTH)
    live = rows < tokens
    offsets = pair // heads * q_batch + pair % heads * q_head
    offsets += tl.load(order + pair * room + rows, live, 0) * q_row
    target = grouped + (pair.to(tl.int64) * tokens + first) * DIM
    x = _copy_rows(q, offsets, live, target, live, DIM, WIDTH)
    mean, variance = _weighted_moments(x, live.to(tl.float32) / tl.minimum(tokens - first, BLOCK))
    tl.store(means + program.to(tl.int64) * DIM + channels, mean, channels < DIM)
    tl.store(variances + program.to(tl.int64) * DIM + channels, variance, channels < DIM)


@kernel
def gather_key_runs(
    k: tl.tensor, k_batch: tl.int64, k_head: tl.int64, k_row: tl.int64,
    v: tl.tensor, v_batch: tl.int64, v_head: tl.int64, v_row: tl.int64,
    order: tl.tensor, room: tl.int64, tilt: tl.tensor, new_k: tl.tensor, new_v: tl.tensor,
    entropies: tl.tensor, key_variances: tl.tensor, value_variances: tl.tensor,
    heads: tl.int32, tokens: tl.int32, summaries: tl.int32,
    DIM: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    """One program a summary."""
    program = tl.program_id(0)
    pair, slot = program // summaries, program % summaries
    run = tl.minimum(slot, tl.cdiv(tokens, RUN) - 1)  # padding repeats the last run
    rows, channels = run * RUN + tl.arange(0, RUN), tl.arange(0, WIDTH)
    live = rows < tokens
    token = tl.load(order + pair * room + rows, live, 0)
    write = rows < tl.where(slot == run, tokens, 0)
    base = pair.to(tl.int64) * (summaries + tokens) * DIM
    summary, copy = base + slot * DIM + channels, base + (summaries + run * RUN) * DIM

    offsets = pair // heads * k_batch + pair % heads * k_head + token * k_row
    x = _copy_rows(k, offsets, live, new_k + copy, write, DIM, WIDTH)
    scores = tl.sum(x * tl.load(tilt + pair * DIM + channels, channels < DIM, 0.0)[None, :], 1)
    scores -= tl.max(tl.where(live, scores, -float("inf")))
    weights = tl.where(live, tl.exp(scores), 0.0)
    total = tl.sum(weights)
    weights /= total
    entropy = tl.log(total) - tl.sum(weights * scores)
    tl.store(entropies + program, tl.where(slot == run, entropy, -float("inf")))
    mean, variance = _weighted_moments(x, weights)
    tl.store(new_k + summary, mean, channels < DIM)
    tl.store(key_variances + program.to(tl.int64) * DIM + channels, variance, channels < DIM)

    offsets = pair // heads * v_batch + pair % heads * v_head + token * v_row
    x = _copy_rows(v, offsets, live, new_v + copy, write, DIM, WIDTH)
    mean, variance = _weighted_moments(x, weights)
    tl.store(new_v + summary, mean, channels < DIM)
    tl.store(value_variances + program, tl.sum(variance))


@kernel
def estimate_errors(
    means: tl.tensor, variances: tl.tensor, new_k: tl.tensor, entropies: tl.tensor,
    key_variances: tl.tensor, value_variances: tl.tensor, tilt: tl.tensor, key_mean: tl.tensor,
    errors: tl.tensor, blocks: tl.int32, summaries: tl.int32, tokens: tl.int32, scale: tl.float32,
    DIM: tl.constexpr, RUNS: tl.constexpr, LOG_RUN: tl.constexpr, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    """One program for SIDE blocks of queries and SIDE summaries, of which RUNS make a block."""
    across, down = summaries // SIDE, tl.cdiv(blocks, SIDE)
    pair = (tl.program_id(0) // across // down).to(tl.int64)
    rows = tl.program_id(0) // across % down * SIDE + tl.arange(0, SIDE)
    first = tl.program_id(0) % across * SIDE
    slots = first + tl.arange(0, SIDE)
    q_rows = (pair * blocks + tl.minimum(rows, blocks - 1))[:, None] * DIM
    mass, spread = tl.zeros((SIDE, SIDE), tl.float32), tl.zeros((SIDE, SIDE), tl.float32)
    for start in tl.range(0, DIM, 32, num_stages=1):
        channels = start + tl.arange(0, 32)[None, :]
        inside = channels < DIM
        mean = tl.load(means + q_rows + channels, inside, 0.0) * scale
        away = mean - tl.load(tilt + pair * DIM + channels, inside, 0.0)
        reach = away * away + tl.load(variances + q_rows + channels, inside, 0.0) * (scale * scale)
        keys = tl.load(
            new_k + (pair * (summaries + tokens) + slots)[:, None] * DIM + channels, inside, 0.0
        )
        keys = keys.to(tl.float32) - tl.load(key_mean + pair * DIM + channels, inside, 0.0)
        widths = tl.load(
            key_variances + (pair * summaries + slots)[:, None] * DIM + channels, inside, 0.0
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

"""Verify a sample of a result on the device, so that the CPU need not wait for it.

Fused twins of the functions in `reference.judging`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...core.blocks import cdiv
from ...core.inputs import PreparedInputs
from ..jit.triton_launch import launch
from ..operands import bias_arguments, optional, padded_dim, row_arguments
from ..reference import judging as twin
from ..reference.judging import Limits, Mark
from ..tile_configs import Tile
from .attention import tile_16bit
from .common import LOG2_E, LOWEST, kernel, load_rows, padded_heads
from .tile_lists import key_bias

#: A sample has too few rows to fill a GPU, so the keys are split to make about this many programs.
_PROGRAMS = 256
_ROWS_AT_ONCE, _SQUARES_AT_ONCE = 4, 1024
_TOO_FAR, _NOT_FINITE, _EXACT_NOT_FINITE = (tl.constexpr(mark.value) for mark in Mark)
_TO_STAND, _AFTER_A_REDO = map(tl.constexpr, twin.MARGINS)


def picking(rows: Tensor | range) -> tuple[int, Tensor | None, int, int]:
    """How many rows a head has, and the first arguments of `picked`."""
    if isinstance(rows, range):
        return len(rows), None, rows.start, rows.step
    return rows.shape[2], rows, 0, 0


def attend_rows(
    work: PreparedInputs, rows: Tensor | range, tile: Tile, items: int
) -> tuple[Tensor, int]:
    """Partial results for `merged`, and how many a row has: enough to fill a GPU with so many batch
    items. The call is `launchable`, and has no causality and no mask but one of keys. A tensor of
    rows is contiguous, and under blocks the rows are a range."""
    call, blocks = work.call, work.blocks
    tile = tile.within((tile.block_m, blocks.block_size[1]) if blocks else None)
    kept, block_bias = (blocks.kept, blocks.bias) if blocks else (None, None)
    bias = key_bias(call, blocks, tile.block_n) if block_bias is None else None
    (batch, heads, _, dim), (count, *choice) = call.q.shape, picking(rows)
    row_tiles, key_tiles = heads * cdiv(count, tile.block_m), cdiv(call.seqlen_k, tile.block_n)
    each = max(4, cdiv(key_tiles, max(1, _PROGRAMS // (items * row_tiles))))
    splits, head_dim = cdiv(key_tiles, each), padded_dim(dim)
    # The count varies from call to call, but ComfyUI's compiler wants allocations that do not.
    programs = batch * row_tiles * splits
    partials = call.q.new_empty((programs * tile.block_m, head_dim + 4), dtype=torch.float32)
    launch(
        attend_sampled_rows, programs,
        *row_arguments(call.q), *row_arguments(call.k), *row_arguments(call.v), *choice,
        *optional(bias, 2), *optional(kept, 4), *bias_arguments(block_bias),
        *(blocks.block_size if blocks else (1, 1)), partials, heads, call.gqa_ratio, count,
        call.seqlen_k, splits, each * tile.block_n, call.scale * LOG2_E.value,
        ACTUAL_DIM=dim, HEAD_DIM=head_dim, BLOCK_M=tile.block_m, BLOCK_N=tile.block_n,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return partials, splits


def compare(
    work: PreparedInputs, rows: Tensor | range, weights: Tensor | None, out: Tensor, tile: Tile
) -> Tensor:
    """In two launches, for what `attend_rows` takes. The weights are contiguous."""
    call, (batch, heads, _, dim) = work.call, work.call.q.shape
    partials, splits = attend_rows(work, rows, tile, batch)
    pairs, room, (count, *choice) = batch * heads, len(partials) // splits, picking(rows)
    squares = out.new_empty(2 * room, dtype=torch.float64)[: 2 * pairs * count]
    squares = squares.view(2, batch, heads, count)
    launch(
        compare_rows, pairs * cdiv(count, _ROWS_AT_ONCE),
        *row_arguments(out), *choice, *optional(work.order, 2), weights, partials, squares,
        pairs, heads, count, call.seqlen_q, splits,
        ACTUAL_DIM=dim, HEAD_DIM=padded_dim(dim), ROWS=_ROWS_AT_ONCE,
    )  # fmt: skip
    return twin.without_moot_rows(squares, call.mask)


def judge(squares: Tensor, visual: range, unseen: float, limits: Limits) -> Tensor:
    _, batch, heads, rows = squares.shape
    figures = squares.new_empty((batch, 3, heads), dtype=torch.float32)
    room = padded_heads(heads)
    launch(
        mark_heads, batch, squares, figures, batch, heads, rows, visual.start, visual.stop,
        *map(float, (unseen, *limits)),
        HEADS=room, STEP=max(1, _SQUARES_AT_ONCE // room), num_warps=8,
    )  # fmt: skip
    return figures


def judge_spans(
    squares: Tensor, rows: Tensor, tokens: range, limit: float, figures: Tensor
) -> None:
    _, batch, heads, count = squares.shape
    room = padded_heads(heads)
    launch(
        mark_spans, batch * twin.SPANS, squares, rows, figures.clone(), figures, batch, heads,
        count, tokens.start, len(tokens), twin.SPAN_LIMIT * limit,
        SPANS=twin.SPANS, HEADS=room, STEP=max(1, _SQUARES_AT_ONCE // room), num_warps=8,
    )  # fmt: skip


@triton.jit
def picked(
    rows: tl.tensor, first: tl.tensor, step: tl.tensor, pair: tl.tensor, count: tl.tensor,
    samples: tl.tensor,
) -> tl.tensor:  # fmt: skip
    samples = tl.minimum(samples, count - 1)
    if rows is None:  # noqa: SIM108 (this is settled when compiling)
        numbers = first + samples * step
    else:
        numbers = tl.load(rows + pair * count + samples)
    return numbers


@kernel
def attend_sampled_rows(
    q: tl.tensor, q_batch: tl.int64, q_head: tl.int64, q_row: tl.int64,
    k: tl.tensor, k_batch: tl.int64, k_head: tl.int64, k_row: tl.int64,
    v: tl.tensor, v_batch: tl.int64, v_head: tl.int64, v_row: tl.int64,
    rows: tl.tensor, first_row: tl.int32, row_step: tl.int32,
    bias: tl.tensor, bias_batch: tl.int64, bias_head: tl.int64,
    kept: tl.tensor, kept_batch: tl.int64, kept_head: tl.int64, kept_row: tl.int64,
    kept_key: tl.int64, lifts: tl.tensor, lifts_batch: tl.int64, lifts_head: tl.int64,
    lifts_row: tl.int64, lifted: tl.int32, block_q: tl.int32, block_k: tl.int32,
    partials: tl.tensor,
    heads: tl.int32, gqa_ratio: tl.int32, count: tl.int32, seqlen_k: tl.int32, splits: tl.int32,
    keys_a_split: tl.int32, qk_scale: tl.float32,
    ACTUAL_DIM: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Split-KV attention, as in Flash-Decoding. A partial is the weighted values, their weight and
    the score that both are relative to. `kept` and `lifts` are a `BlockMask`'s blocks and bias, and
    a tile of keys lies within one block."""
    tiles = tl.cdiv(count, BLOCK_M)
    pair, split = tl.program_id(0) // tiles // splits, tl.program_id(0) // tiles % splits
    batch, head = pair // heads, pair % heads
    samples = tl.program_id(0) % tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    numbers = picked(rows, first_row, row_step, pair, count, samples)
    offsets = batch * q_batch + head * q_head + numbers * q_row
    x = load_rows(q, offsets, samples >= 0, ACTUAL_DIM, HEAD_DIM)
    k += (batch * k_batch + head // gqa_ratio * k_head) * 8
    v += (batch * v_batch + head // gqa_ratio * v_head) * 8
    if bias is not None:
        bias += batch * bias_batch + head * bias_head
    state = (
        tl.zeros((BLOCK_M, HEAD_DIM), tl.float32),
        tl.zeros((BLOCK_M,), tl.float32),
        tl.full((BLOCK_M,), LOWEST, tl.float32),
    )
    last_seen = tl.full((BLOCK_M,), -1, tl.int32) + seqlen_k
    start = split * keys_a_split
    stop, within = tl.minimum(start + keys_a_split, seqlen_k), tl.arange(0, BLOCK_N)
    operands = (k, k_row, v, v_row)
    if kept is not None:
        kept += batch * kept_batch + head * kept_head + numbers // block_q * kept_row
    if lifts is not None:
        lines = batch * lifts_batch + head * lifts_head + numbers // block_q * lifts_row
        for first in tl.range(start, tl.minimum(stop, lifted), BLOCK_N, num_stages=1):
            seen = tl.where(tl.load(kept + first // block_k * kept_key) != 0, last_seen, -1)
            state = tile_16bit(state, x, qk_scale, first, within, operands,
                               (seen, seqlen_k, lines, 1), None, lifts, ACTUAL_DIM, True,
                               True)  # fmt: skip
        start = tl.maximum(start, lifted)
    if bias is None and kept is None:
        for first in range(start, stop - BLOCK_N + 1, BLOCK_N):
            state = tile_16bit(state, x, qk_scale, first, within, operands,
                               (last_seen, seqlen_k, samples, 0), None, None, ACTUAL_DIM, False,
                               False)  # fmt: skip
        start = stop - stop % BLOCK_N
    for first in tl.range(start, stop, BLOCK_N, num_stages=1 if kept is None else None):
        shown, seen = within, last_seen
        if bias is not None:  # padding may hold anything
            shown = tl.where(tl.load(bias + first + within) == -float("inf"), seqlen_k, within)
        if kept is not None:
            seen = tl.where(tl.load(kept + first // block_k * kept_key) != 0, last_seen, -1)
        state = tile_16bit(state, x, qk_scale, first, shown, operands,
                           (seen, seqlen_k, samples, 0), bias, None, ACTUAL_DIM, True,
                           True)  # fmt: skip
    partials += ((pair.to(tl.int64) * count + samples) * splits + split) * (HEAD_DIM + 4)
    live = samples < count
    tl.store(partials[:, None] + tl.arange(0, HEAD_DIM)[None, :], state[0], live[:, None])
    tl.store(partials + HEAD_DIM, state[1], live)
    tl.store(partials + HEAD_DIM + 1, state[2], live)


@triton.jit
def merged(
    partials: tl.tensor, lines: tl.tensor, splits: tl.tensor, HEAD_DIM: tl.constexpr
) -> tl.tensor:  # fmt: skip
    """The results of these sampled rows, counted through all heads."""
    ROWS: tl.constexpr = lines.shape[0]
    partials += lines * splits * (HEAD_DIM + 4)
    exact, total = tl.zeros((ROWS, HEAD_DIM), tl.float32), tl.zeros((ROWS,), tl.float32)
    top = tl.full((ROWS,), LOWEST, tl.float32)
    for split in range(splits):
        own = partials + split * (HEAD_DIM + 4)
        level = tl.load(own + HEAD_DIM + 1)
        raised = tl.maximum(top, level)
        decay, share = tl.exp2(top - raised), tl.exp2(level - raised)
        values = tl.load(own[:, None] + tl.arange(0, HEAD_DIM)[None, :])
        exact = exact * decay[:, None] + values * share[:, None]
        total, top = total * decay + tl.load(own + HEAD_DIM) * share, raised
    return exact / tl.where(total == 0, 1.0, total)[:, None]


@kernel
def compare_rows(
    out: tl.tensor, out_batch: tl.int64, out_head: tl.int64, out_row: tl.int64,
    rows: tl.tensor, first_row: tl.int32, row_step: tl.int32,
    order: tl.tensor, order_batch: tl.int64, order_head: tl.int64, weights: tl.tensor,
    partials: tl.tensor, squares: tl.tensor,
    pairs: tl.int64, heads: tl.int32, count: tl.int32, seqlen_q: tl.int32, splits: tl.int32,
    ACTUAL_DIM: tl.constexpr, HEAD_DIM: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program also scans its share of the whole head for NaN and infinity."""
    parts = tl.cdiv(count, ROWS)
    pair, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    base = pair // heads * out_batch + pair % heads * out_head
    SCANNED: tl.constexpr = 8192 // HEAD_DIM
    zeros = tl.zeros((SCANNED, HEAD_DIM), tl.float32)
    for start in range(part * SCANNED, seqlen_q, parts * SCANNED):
        scanned = start + tl.arange(0, SCANNED)
        zeros += (
            load_rows(out, base + scanned * out_row, scanned < seqlen_q, ACTUAL_DIM, HEAD_DIM) * 0
        )

    samples = part * ROWS + tl.arange(0, ROWS)
    lines = pair.to(tl.int64) * count + tl.minimum(samples, count - 1)
    exact = merged(partials, lines, splits, HEAD_DIM)
    homes = picked(rows, first_row, row_step, pair, count, samples)
    if order is not None:
        homes = tl.load(order + pair // heads * order_batch + pair % heads * order_head + homes)
    offsets = base + homes * out_row
    wrong = load_rows(out, offsets, samples >= 0, ACTUAL_DIM, HEAD_DIM).to(tl.float32) - exact
    # Squares of large bfloat16 values overflow float32.
    wide, right = wrong.to(tl.float64), exact.to(tl.float64)
    missed, whole = tl.sum(wide * wide, 1) + tl.sum(zeros), tl.sum(right * right, 1)
    if weights is not None:
        missed, whole = missed * tl.load(weights + lines), whole * tl.load(weights + lines)
    tl.store(squares + lines, missed, samples < count)
    tl.store(squares + pairs * count + lines, whole, samples < count)


@triton.jit
def _sums(
    lines: tl.tuple, first: tl.tensor, last: tl.tensor, STEP: tl.constexpr
) -> tl.tuple:  # fmt: skip
    """Of the squared errors and the squared outputs of each head."""
    wrong, right, live = lines
    missed, whole = tl.zeros(live.shape, tl.float64), tl.zeros(live.shape, tl.float64)
    for start in tl.range(first, last, STEP, num_stages=1):
        columns = start + tl.arange(0, STEP)[None, :]
        inside = live[:, None] & (columns < last)
        missed += tl.sum(tl.load(wrong[:, None] + columns, inside, 0.0), 1)
        whole += tl.sum(tl.load(right[:, None] + columns, inside, 0.0), 1)
    return missed, whole


@triton.jit
def _misses(
    lines: tl.tuple, first: tl.tensor, last: tl.tensor, sums: tl.tuple, heads: tl.tensor,
    limits: tl.tuple, STEP: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each head's error on these columns, and whether it is to be redone. Those that are not live
    count as exact."""
    wrong, right, live = lines
    unseen, ceiling, head_limit = limits
    whole = tl.where(live, sums[1], 1.0) + 1e-30
    share = tl.where(live, sums[0], 0.0) / whole
    errors = tl.sqrt(share)

    # How far each row pulls its head's error one way or the other.
    lever = 0.5 / (whole * (errors + 1e-12))
    of_mean, of_each = tl.zeros((STEP,), tl.float64), tl.zeros(live.shape, tl.float64)
    for start in tl.range(first, last, STEP, num_stages=1):
        columns = start + tl.arange(0, STEP)[None, :]
        inside = live[:, None] & (columns < last)
        pulls = tl.load(wrong[:, None] + columns, inside, 0.0)
        pulls -= share[:, None] * tl.load(right[:, None] + columns, inside, 0.0)
        pulls *= lever[:, None]
        pull = tl.sum(pulls, 0)
        of_mean, of_each = of_mean + pull * pull, of_each + tl.sum(pulls * pulls, 1)
    stderr, noise = tl.sqrt(tl.sum(of_mean) * unseen) / heads, tl.sqrt(of_each * unseen)

    room = ceiling - tl.sum(errors + noise * noise / (errors + 1e-12) / 2) / heads
    excess = tl.where(_TO_STAND * stderr > room, (_AFTER_A_REDO * stderr - room) * heads, 0.0)
    gains = (errors - noise)[None, :]
    of_worse_heads = tl.sum(tl.where(errors[None, :] > errors[:, None], gains, 0.0), 1)
    return errors, (of_worse_heads < excess) | (errors > head_limit)


@kernel
def mark_heads(
    squares: tl.tensor, figures: tl.tensor, batch: tl.int64, heads: tl.int32, rows: tl.int32,
    first: tl.int32, last: tl.int32, unseen: tl.float32, ceiling: tl.float32,
    head_limit: tl.float32, HEADS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """One program a batch item. See `judge`."""
    numbers = tl.arange(0, HEADS)
    wrong = squares + (tl.program_id(0).to(tl.int64) * heads + numbers) * rows
    right, limits = wrong + batch * heads * rows, (unseen, ceiling, head_limit)
    missed, whole = _sums((wrong, right, numbers < heads), 0, rows, STEP)
    lines = (wrong, right, (numbers < heads) & (missed + whole < float("inf")))
    errors, redo = _misses(lines, 0, rows, (missed, whole), heads, limits, STEP)
    visual = errors
    if last - first < rows:
        visual, too = _misses(
            lines, first, last, _sums(lines, first, last, STEP), heads, limits, STEP
        )
        redo |= too
    mark = tl.where(missed < float("inf"), redo.to(tl.int32) * _TOO_FAR, _NOT_FINITE)
    figures += tl.program_id(0) * 3 * heads + numbers
    tl.store(figures, visual, numbers < heads)
    tl.store(figures + heads, errors, numbers < heads)
    mark = tl.where(whole < float("inf"), mark, _EXACT_NOT_FINITE)
    tl.store(figures + 2 * heads, mark, numbers < heads)


@kernel
def mark_spans(
    squares: tl.tensor, rows: tl.tensor, before: tl.tensor, figures: tl.tensor, batch: tl.int64,
    heads: tl.int32, count: tl.int32, first: tl.int32, tokens: tl.int32, limit: tl.float32,
    SPANS: tl.constexpr, HEADS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """One program a span of a batch item. Each reads the marks from `before` any wrote."""
    item, span, numbers = tl.program_id(0) // SPANS, tl.program_id(0) % SPANS, tl.arange(0, HEADS)
    marks = (item * 3 + 2) * heads + numbers
    stands = tl.load(before + marks, numbers < heads, 1.0) == 0
    wrong, right = tl.zeros((HEADS,), tl.float64), tl.zeros((HEADS,), tl.float64)
    for start in tl.range(0, count, STEP, num_stages=1):
        columns = start + tl.arange(0, STEP)[None, :]
        places = (item.to(tl.int64) * heads + numbers[:, None]) * count + columns
        inside = stands[:, None] & (columns < count)
        offset = (tl.load(rows + places, inside, 0) - first) * SPANS - span * tokens
        inside &= (offset >= 0) & (offset < tokens)
        wrong += tl.sum(tl.load(squares + places, inside, 0.0), 1)
        right += tl.sum(tl.load(squares + batch * heads * count + places, inside, 0.0), 1)
    errors = tl.sqrt(wrong / (right + 1e-30))
    tl.store(figures + marks, _TOO_FAR, tl.minimum(errors, tl.sum(errors) / heads) > limit)

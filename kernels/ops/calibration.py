"""Correct a sparse result by a linear fit to a few exact rows, with no wait for the device.

The fused twin of `reference.calibration`. Tensors must be 16-bit and aligned.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...core.blocks import cdiv
from ...core.inputs import PreparedInputs
from ...core.layout import Span
from ..jit.triton_launch import launch
from ..operands import padded_dim, row_arguments
from ..reference import calibration as twin
from ..tile_configs import Tile
from .common import kernel, load_rows
from .judging import attend_rows, merged, picked, picking

_RIDGE, _ITERATIONS = tl.constexpr(twin.RIDGE), tl.constexpr(twin.ITERATIONS)
_LOUDEST, _FARTHEST = tl.constexpr(twin.LOUDEST), tl.constexpr(twin.FARTHEST)
_VARIANCE_FLOOR, _ROUNDING = tl.constexpr(twin.VARIANCE_FLOOR), tl.constexpr(twin.ROUNDING)
_FARTHEST_FIT, _KEEP_NAN = tl.constexpr(twin.FARTHEST_FIT), tl.constexpr(tl.PropagateNan.ALL)
#: A sampled row has three parts. The first two are the features, and the last is their target.
_RESULT, _QUERY, _RESIDUAL, _PARTS = map(tl.constexpr, range(4))
_GATHERED_AT_ONCE = 8


def calibrate(
    work: PreparedInputs, rows: Tensor | range, out: Tensor, spans: Sequence[Span],
    squares: Tensor, tile: Tile,
) -> None:  # fmt: skip
    """For a dense call that `judging.attend_rows` takes. The bits do not depend on the batch."""
    q, (batch, heads, _, dim) = work.call.q, out.shape
    partials, splits = attend_rows(work, rows, tile, items=1)
    pairs, head_dim, (count, *choice) = batch * heads, padded_dim(dim), picking(rows)
    dims = {"ACTUAL_DIM": dim, "HEAD_DIM": head_dim}
    # The count varies from call to call, but ComfyUI's compiler wants allocations that do not.
    shape = (pairs, cdiv(count, 128) * 128, _PARTS.value, head_dim)
    sample, narrow = (q.new_empty(shape, dtype=kind) for kind in (torch.float32, torch.float16))
    moments = sample.new_empty((pairs, _PARTS.value, 2, head_dim))
    weights = q.new_empty((pairs, 2 * head_dim, head_dim))
    intercepts = sample.new_empty((pairs, head_dim))
    launch(
        gather_residuals, pairs * cdiv(count, _GATHERED_AT_ONCE),
        *row_arguments(q), *row_arguments(out), *choice, partials, sample, heads, count, splits,
        ROWS=_GATHERED_AT_ONCE, **dims,
    )  # fmt: skip
    launch(
        standardise, pairs * _PARTS.value, sample, narrow, moments, count,
        ROWS=16384 // head_dim, num_warps=16, **dims,
    )  # fmt: skip
    columns = 32 if head_dim <= 128 else 16
    launch(
        fit_ridge, pairs * head_dim // columns, narrow, moments, weights, intercepts, count,
        HEAD_DIM=head_dim, ROWS=8192 // head_dim, COLUMNS=columns, num_warps=8, num_stages=1,
    )  # fmt: skip
    at_once = 64 if head_dim <= 128 else 32
    for start, stop in spans:
        launch(
            add_fit, pairs * cdiv(stop - start, at_once),
            *row_arguments(q), *row_arguments(out), moments, weights, intercepts, squares,
            squares.shape[2], heads, start, stop, torch.finfo(out.dtype).max,
            ROWS=at_once, STEP=32, num_stages=3, **dims,
        )  # fmt: skip


@triton.jit
def _size(x: tl.tensor, ACTUAL_DIM: tl.constexpr) -> tl.tensor:
    return tl.sqrt(tl.sum(x * x, 1) / ACTUAL_DIM)[:, None] + 1e-30


@kernel
def gather_residuals(
    q: tl.tensor, q_batch: tl.int64, q_head: tl.int64, q_row: tl.int64,
    out: tl.tensor, out_batch: tl.int64, out_head: tl.int64, out_row: tl.int64,
    rows: tl.tensor, first_row: tl.int32, row_step: tl.int32, partials: tl.tensor,
    sample: tl.tensor, heads: tl.int32, count: tl.int32, splits: tl.int32,
    ROWS: tl.constexpr, ACTUAL_DIM: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """`sample` is filled as [pairs, count, parts, HEAD_DIM]."""
    pair = tl.program_id(0) // tl.cdiv(count, ROWS)
    samples = tl.program_id(0) % tl.cdiv(count, ROWS) * ROWS + tl.arange(0, ROWS)
    lines, live = pair.to(tl.int64) * count + tl.minimum(samples, count - 1), samples < count
    homes = picked(rows, first_row, row_step, pair, count, samples)
    offsets = pair // heads * out_batch + pair % heads * out_head + homes * out_row
    own = load_rows(out, offsets, live, ACTUAL_DIM, HEAD_DIM).to(tl.float32)
    offsets = pair // heads * q_batch + pair % heads * q_head + homes * q_row
    query = load_rows(q, offsets, live, ACTUAL_DIM, HEAD_DIM).to(tl.float32)
    exact, size = merged(partials, lines, splits, HEAD_DIM), _size(own, ACTUAL_DIM)
    sample += lines[:, None] * _PARTS * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    tl.store(sample + _RESULT * HEAD_DIM, own / size, live[:, None])
    tl.store(sample + _QUERY * HEAD_DIM, query, live[:, None])
    tl.store(sample + _RESIDUAL * HEAD_DIM, (exact - own) / size, live[:, None])


@triton.jit
def _limited(
    lines: tl.tensor, live: tl.tensor, limit: tl.tensor, ACTUAL_DIM: tl.constexpr
) -> tl.tensor:  # fmt: skip
    x = tl.load(lines, live, 0.0)
    size = _size(x, ACTUAL_DIM)
    return x * tl.where(size > limit, limit / size, 1.0)


@kernel
def standardise(
    sample: tl.tensor, narrow: tl.tensor, moments: tl.tensor, count: tl.int32,
    ROWS: tl.constexpr, ACTUAL_DIM: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """One program a part of a head. `moments` gets each channel's mean and inverse deviation."""
    pair, part = tl.program_id(0) // _PARTS, tl.program_id(0) % _PARTS
    within, channels = tl.arange(0, ROWS)[:, None], tl.arange(0, HEAD_DIM)[None, :]
    PITCH: tl.constexpr = _PARTS * HEAD_DIM
    first = pair.to(tl.int64) * count * PITCH + part * HEAD_DIM
    places, limit = within * PITCH + channels, float("inf")
    sample += first
    if part == _RESIDUAL:
        limit = 0.0
        for start in tl.range(0, count, ROWS, num_stages=1):
            x = tl.load(sample + start * PITCH + places, start + within < count, 0.0)
            limit += tl.sum(tl.minimum(_size(x, ACTUAL_DIM), 1.0)) * _LOUDEST / count

    mean, variance = tl.zeros((1, HEAD_DIM), tl.float32), tl.zeros((1, HEAD_DIM), tl.float32)
    for start in tl.range(0, count, ROWS, num_stages=1):
        x = _limited(sample + start * PITCH + places, start + within < count, limit, ACTUAL_DIM)
        mean += tl.sum(x, 0)[None, :] / count
    for start in tl.range(0, count, ROWS, num_stages=1):
        x = _limited(sample + start * PITCH + places, start + within < count, limit, ACTUAL_DIM)
        x = tl.where(start + within < count, x - mean, 0.0)
        variance += tl.sum(x * x, 0)[None, :] / count
    floor = tl.sum(variance * _VARIANCE_FLOOR + mean * mean * _ROUNDING) / ACTUAL_DIM
    gain = tl.rsqrt(variance + floor + 1e-30)
    tl.store(moments + tl.program_id(0) * 2 * HEAD_DIM + channels, mean)
    tl.store(moments + (tl.program_id(0) * 2 + 1) * HEAD_DIM + channels, gain)
    for start in tl.range(0, count, ROWS, num_stages=1):
        live = start + within < count
        x = _limited(sample + start * PITCH + places, live, limit, ACTUAL_DIM)
        x = tl.minimum(tl.maximum((x - mean) * gain, -_FARTHEST), _FARTHEST)
        tl.store(narrow + first + start * PITCH + places, x, live)


@kernel
def fit_ridge(
    narrow: tl.tensor, moments: tl.tensor, weights: tl.tensor, intercepts: tl.tensor,
    count: tl.int32, HEAD_DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program for some columns of a head's weights. Sums over rows are taken as means, which
    keeps the directions within fp16's range. The weights that it stores take the features as they
    lie, so that applying them is a plain matrix product."""
    PITCH: tl.constexpr = _PARTS * HEAD_DIM
    pair = (tl.program_id(0) // (HEAD_DIM // COLUMNS)).to(tl.int64)
    columns = tl.program_id(0) % (HEAD_DIM // COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    within, features = tl.arange(0, ROWS)[:, None], tl.arange(0, 2 * HEAD_DIM)
    narrow += pair * count * PITCH
    gap = tl.zeros((2 * HEAD_DIM, COLUMNS), tl.float32)
    for start in range(0, count, ROWS):
        lines, live = narrow + (start + within) * PITCH, start + within < count
        targets = tl.load(lines + _RESIDUAL * HEAD_DIM + columns, live, 0.0)
        gap = tl.dot(tl.load(lines + features[None, :], live, 0.0).T, targets, gap)
    gap /= count

    found, direction, left = tl.zeros(gap.shape, tl.float32), gap, tl.sum(gap * gap, 0)
    for _ in range(_ITERATIONS):
        product, rounded = direction * _RIDGE, direction.to(tl.float16)
        for start in range(0, count, ROWS):
            lines, live = narrow + (start + within) * PITCH, start + within < count
            x = tl.load(lines + features[None, :], live, 0.0)
            product = tl.dot(x.T, tl.dot(x, rounded).to(tl.float16), product)
        product /= count
        step = (left / (tl.sum(direction * product, 0) + 1e-30))[None, :]
        found, gap, before = found + step * direction, gap - step * product, left
        left = tl.sum(gap * gap, 0)
        direction = gap + (left / (before + 1e-30))[None, :] * direction

    moments += (pair * _PARTS + features[:, None] // HEAD_DIM) * 2 * HEAD_DIM
    moments += features[:, None] % HEAD_DIM
    stored = (found * tl.load(moments + HEAD_DIM)).to(weights.dtype.element_ty)
    tl.store(weights + (pair * 2 * HEAD_DIM + features[:, None]) * HEAD_DIM + columns, stored)
    intercept = -tl.sum(tl.load(moments) * stored.to(tl.float32), 0)  # so the rounding cancels
    tl.store(intercepts + pair * HEAD_DIM + columns, intercept[None, :])


@triton.jit
def _add_product(
    fit: tl.tensor, lines: tl.tensor, weights: tl.tensor, STEP: tl.constexpr,
    ACTUAL_DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A few channels at a time, so that the weights of any head dim fit in shared memory."""
    HEAD_DIM: tl.constexpr = fit.shape[1]
    for start in range(0, ACTUAL_DIM, STEP):
        some = start + tl.arange(0, STEP)
        x = tl.load(lines + some[None, :], some[None, :] < ACTUAL_DIM, 0.0)
        own = tl.load(weights + some[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :])
        fit = tl.dot(x, own, fit)
    return fit


@kernel
def add_fit(
    q: tl.tensor, q_batch: tl.int64, q_head: tl.int64, q_row: tl.int64,
    out: tl.tensor, out_batch: tl.int64, out_head: tl.int64, out_row: tl.int64,
    moments: tl.tensor, weights: tl.tensor, intercepts: tl.tensor, squares: tl.tensor,
    seqlen_q: tl.int32, heads: tl.int32, start: tl.int32, stop: tl.int32, largest: tl.float32,
    ROWS: tl.constexpr, STEP: tl.constexpr, ACTUAL_DIM: tl.constexpr, HEAD_DIM: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(stop - start, ROWS)
    pair = (tl.program_id(0) // tiles).to(tl.int64)
    rows = start + tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)[:, None]
    live, rows, channels = rows < stop, tl.minimum(rows, stop - 1), tl.arange(0, HEAD_DIM)[None, :]
    q += (pair // heads * q_batch + pair % heads * q_head + rows * q_row) * 8
    out += (pair // heads * out_batch + pair % heads * out_head + rows * out_row) * 8
    moments += (pair * _PARTS + _RESIDUAL) * 2 * HEAD_DIM + channels
    weights += pair * 2 * HEAD_DIM * HEAD_DIM
    size = _size(tl.load(out + channels, channels < ACTUAL_DIM, 0.0).to(tl.float32), ACTUAL_DIM)
    tl.store(squares + pair * seqlen_q + rows, size * size)
    fit = _add_product(tl.zeros((ROWS, HEAD_DIM), tl.float32), out, weights, STEP, ACTUAL_DIM)
    fit = fit * (1 / size) + tl.load(intercepts + pair * HEAD_DIM + channels)
    fit = _add_product(fit, q, weights + HEAD_DIM * HEAD_DIM, STEP, ACTUAL_DIM)
    fit = tl.minimum(tl.maximum(fit, -_FARTHEST_FIT, _KEEP_NAN), _FARTHEST_FIT, _KEEP_NAN)
    fit = (fit * (1 / tl.load(moments + HEAD_DIM)) + tl.load(moments)) * size
    tl.debug_barrier()  # or the compiler would hold the rows that it loaded above, and spill
    own = tl.load(out + channels, channels < ACTUAL_DIM, 0.0)
    corrected = own.to(tl.float32) + fit.to(own.dtype).to(tl.float32)  # narrow between layouts
    corrected = tl.where(tl.abs(corrected) <= largest, corrected.to(own.dtype), own)
    tl.debug_barrier()  # other threads read these rows too
    # With a mask that differs between channels, each element would be stored on its own.
    tl.store(out + channels, corrected, live & (channels < ACTUAL_DIM))

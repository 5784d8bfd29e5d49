"""Fused twins of the functions in `grouping_reference`. Tensors must be 16-bit and aligned."""

import math

import torch
from torch import Tensor

from ..core.blocks import cdiv
from .device import grouping as device
from .grouping_reference import (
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
from .launcher import launch
from .operands import rows
from .tables import padded_dim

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
        device.find_basis, 2 * batch * heads, *rows(q), *rows(k), means, gains, bases,
        batch * heads, heads, queries, k.shape[2], 0 if means_only else 3,
        DIM=dim, WIDTH=padded_dim(dim), FEATURES=FEATURES, SAMPLES=basis_samples(dim), num_warps=8,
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
            device.project, lists * cdiv(lengths[which], _PROJECTED_AT_ONCE),
            *rows(side.x), side.mean, side.gain, side.basis, features[which], order[0, which],
            heads, lengths[which], room,
            DIM=dim, WIDTH=padded_dim(dim), FEATURES=FEATURES, STEP=_PROJECTED_AT_ONCE,
        )  # fmt: skip

    depths = [levels_for(side.x.shape[2], side.leaf) for side in (queries, keys)]
    buffers = order.unbind()
    for level in range(max(depths)):
        active = [which for which in range(2) if level < depths[which]]
        chunk, warps, stages = next(way for least, way in _HALVING if room >> level >= least)
        launch(
            device.halve_parts, len(active) * lists << level,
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
        device.gather_query_blocks, math.prod(shape[:3]),
        *rows(q), order, order.stride(1), result.q, result.means, result.variances, heads, tokens,
        DIM=dim, WIDTH=padded_dim(dim), BLOCK=BLOCK, num_warps=padded_dim(dim) // 16,
    )  # fmt: skip
    return result


def gather_keys(k: Tensor, v: Tensor, order: Tensor, tilt: Tensor) -> Keys:
    batch, heads, tokens, dim = k.shape
    each = (batch, heads, summaries_for(tokens))
    new_k, new_v = (k.new_empty((batch, heads, each[2] + tokens, dim)) for _ in "kv")
    result = Keys(new_k, new_v, *map(tilt.new_empty, (each, (*each, dim), each)))
    launch(
        device.gather_key_runs, math.prod(each),
        *rows(k), *rows(v), order, order.stride(1), tilt, new_k, new_v,
        result.entropies, result.key_variances, result.value_variances, heads, tokens, each[2],
        DIM=dim, WIDTH=padded_dim(dim), RUN=RUN, num_warps=padded_dim(dim) // 64,
    )  # fmt: skip
    return result


def block_errors(
    queries: Queries, keys: Keys, tilt: Tensor, key_mean: Tensor, scale: float
) -> Tensor:
    batch, heads, blocks, dim = queries.means.shape
    summaries, side = keys.entropies.shape[2], _ERRORS_AT_ONCE
    errors = tilt.new_empty((batch, heads, blocks, summaries * RUN // BLOCK))
    launch(
        device.estimate_errors, batch * heads * cdiv(blocks, side) * (summaries // side),
        queries.means, queries.variances, keys.k, keys.entropies, keys.key_variances,
        keys.value_variances, tilt, key_mean, errors,
        blocks, summaries, keys.k.shape[2] - summaries, scale,
        DIM=dim, RUNS=BLOCK // RUN, LOG_RUN=math.log(RUN), SIDE=side, num_warps=8,
    )  # fmt: skip
    return errors

"""Attention in Triton: online softmax (FlashAttention, Dao et al.) over a list of key tiles."""

import triton
import triton.language as tl
from packaging.version import Version
from torch import Tensor

from ...core.blocks import cdiv
from ...core.inputs import PreparedInputs
from ..jit.triton_launch import launch
from ..operands import Storage, bias_arguments, optional, padded_dim, row_arguments
from ..tile_configs import ArchConfigs
from .common import (
    BALANCE,
    LOG2_E,
    LOWEST,
    MAGIC,
    MAGIC_BITS,
    TILE_BITS,
    TILE_NUMBER,
    VALUE_MEAN,
    VALUE_SPREAD,
    kernel,
    largest,
    load_rows,
    log2_bias,
    rounded,
)
from .quantise import quantise
from .tile_lists import key_bias, tile_list

LOG2_255 = tl.constexpr(7.994353436858858)
#: Triton 3.3 cannot compile the loop over pieces with Hopper's matrix instructions.
_HAS_PIECES = Version(triton.__version__).release >= (3, 4)


def attend(
    work: PreparedInputs, configs: ArchConfigs, int8: bool, out: Tensor, wanted: Tensor | None
) -> None:
    """With `wanted`, fp32 [batch, heads], only the heads where it is not zero are written."""
    call, blocks = work.call, work.blocks
    head_dim = padded_dim(call.head_dim)
    tile = (configs.int8 if int8 else configs.half)[head_dim]
    tile = tile.within(blocks.block_size if blocks else None)
    if call.mask is not None and not call.masks_keys_only:
        tile = tile.with_room_for_a_mask()
    bias = key_bias(call, blocks, tile.block_n)
    padded_blocks = blocks is not None and blocks.bias is None and bias is not None
    pieces = configs.pieces if padded_blocks and not int8 and _HAS_PIECES else 1
    k, v = call.k, call.v
    scales: tuple[Tensor | None, ...] = (None, None, None)
    if int8:
        kv = quantise(call, bias, Storage(tile.block_n, unsigned_values=False), tile.block_n)
        k, v, scales = kv.k8, kv.v8, (kv.statistics, kv.scales, kv.offsets)
    launch(
        attend_tiles, call.q.shape[0] * call.heads * cdiv(call.seqlen_q, tile.block_m),
        *row_arguments(call.q), *row_arguments(k), *row_arguments(v), *row_arguments(out),
        *optional(call.mask if bias is None else None, 4),
        *bias_arguments(bias), *optional(work.order, 2),
        *tile_list(call, blocks, bias, tile.block_m, tile.block_n, pieces).arguments(), *scales,
        *optional(wanted, 1), call.heads, call.gqa_ratio, call.seqlen_q, call.seqlen_k,
        blocks.block_size[0] if blocks else tile.block_m, int(call.causal),
        call.scale * LOG2_E.value,
        ACTUAL_DIM=call.head_dim, HEAD_DIM=head_dim, BLOCK_M=tile.block_m, BLOCK_N=tile.block_n,
        PIECES=pieces, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


@triton.jit
def _apply_masks(
    scores: tl.tensor, first: tl.tensor, within: tl.tensor, limits: tl.tuple, bias: tl.tensor,
    mask: tl.tensor, SCATTERED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    last_seen, seqlen_k, mask_rows, mask_key = limits[0], limits[1], limits[2], limits[3]
    columns = first + within
    if bias is not None:
        if SCATTERED:
            scores += tl.load(bias + columns, columns < seqlen_k, 0.0)[None, :]
        elif len(limits) == 4:
            scores += tl.load(bias + columns)[None, :]
        else:
            covered = tl.full(columns.shape, first, tl.int32) < limits[4]
            scores += tl.load(bias + columns, covered, 0.0)[None, :]
    if mask is not None:
        offsets = mask_rows[:, None] + tl.minimum(columns, seqlen_k - 1)[None, :] * mask_key
        scores += log2_bias(tl.load(mask + offsets))
    return tl.where(columns[None, :] <= last_seen[:, None], scores, -float("inf"))


@triton.jit
def tile_16bit(
    state: tl.tuple, q: tl.tensor, qk_scale: tl.tensor, first: tl.tensor, within: tl.tensor,
    operands: tl.tuple, limits: tl.tuple, bias: tl.tensor, mask: tl.tensor,
    ACTUAL_DIM: tl.constexpr, PARTIAL: tl.constexpr, SCATTERED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Attend the keys `first + within`."""
    acc, row_sum, row_max = state
    k, k_row, v, v_row = operands
    live = first + within < limits[1] if PARTIAL else tl.full(within.shape, True, tl.int1)
    k_tile = load_rows(k + first * k_row * 8, within * k_row, live, ACTUAL_DIM, q.shape[1])
    scores = tl.dot(q, k_tile.T)
    if PARTIAL:
        scores = _apply_masks(scores * qk_scale, first, within, limits, bias, mask, SCATTERED)
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        p = tl.exp2(scores - new_max[:, None])
    else:
        new_max = tl.maximum(row_max, tl.max(scores, 1) * qk_scale)
        p = tl.exp2(scores * qk_scale - new_max[:, None])
    decay = tl.exp2(row_max - new_max)
    v_tile = load_rows(v + first * v_row * 8, within * v_row, live, ACTUAL_DIM, q.shape[1])
    acc = tl.dot(p.to(q.dtype), v_tile, acc * decay[:, None])
    return acc, row_sum * decay + tl.sum(p, 1), new_max


@triton.jit
def _pieces_16bit(
    state: tl.tuple, q: tl.tensor, qk_scale: tl.tensor, entries: tl.tensor, count: tl.tensor,
    operands: tl.tuple, limits: tl.tuple, bias: tl.tensor,
    ACTUAL_DIM: tl.constexpr, BLOCK_N: tl.constexpr, PIECES: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Attend `count` partial tiles, PIECES at a time: their first pieces together, and so on for as
    long as any has more. The tiles at a picture's edge are mostly empty, and so share their steps.
    """
    PIECE: tl.constexpr = BLOCK_N // PIECES
    places = tl.arange(0, BLOCK_N)
    done, piece = 0, 0
    while done < count:  # one flat loop, or the compiler would hoist addresses into registers
        listed = done + places // PIECE < count
        tiles = tl.load(entries + done + places // PIECE, listed, 0) & TILE_NUMBER
        within = tl.where(listed, tiles * BLOCK_N + places % PIECE, limits[1])
        state = tile_16bit(state, q, qk_scale, piece * PIECE, within, operands, limits, bias, None,
                           ACTUAL_DIM, True, True)  # fmt: skip
        most = 0
        for which in tl.static_range(PIECES):
            most = tl.maximum(most, tl.load(entries + tl.minimum(done + which, count - 1)))
        is_last = piece == most >> TILE_BITS
        done, piece = tl.where(is_last, done + PIECES, done), tl.where(is_last, 0, piece + 1)
    return state


@triton.jit
def _dither(BLOCK_N: tl.constexpr) -> tl.tensor:
    """Offsets spread evenly over a rounding step, so that faint weights keep their sum.

    The four threads that share a row get the same ones, which makes them constants in the code.
    """
    within, LEVELS = tl.arange(0, BLOCK_N), BLOCK_N // 4
    level = (within // 8 * 2 + within % 2) * 11 % LEVELS
    return (level + 0.5) / LEVELS - 0.5


@triton.jit
def _tile_int8(
    state: tl.tuple, q: tl.tensor, qk_scale: tl.tensor, tile: tl.tensor, operands: tl.tuple,
    limits: tl.tuple, bias: tl.tensor, BLOCK_N: tl.constexpr, PARTIAL: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Weights are 0..255 relative to the tile's own maximum, so faint tiles keep their detail."""
    acc, row_sum, row_max = state
    k8, v8, scales, offsets = operands
    BLOCK_M: tl.constexpr = q.shape[0]
    HEAD_DIM: tl.constexpr = q.shape[1]
    within, channels = tl.arange(0, BLOCK_N), tl.arange(0, HEAD_DIM)
    start = tile * (BLOCK_N * HEAD_DIM)
    qk_scale *= tl.load(scales + tile * 4)
    k_tile = tl.load(k8 + start + within[None, :] * HEAD_DIM + channels[:, None])
    scores = (tl.dot(q, k_tile, out_dtype=tl.int32) + MAGIC_BITS).to(tl.float32, bitcast=True)
    if PARTIAL:
        scores = (scores - MAGIC) * qk_scale[:, None]
        scores = _apply_masks(scores, tile * BLOCK_N, within, limits, bias, None, False)
        tile_max = tl.maximum(tl.max(scores, 1), LOWEST)
        p = tl.exp2(scores - tile_max[:, None] + LOG2_255)
        tile_max += 0.0 * qk_scale  # a NaN in the inputs must reach the output
    else:
        highest = tl.max(scores, 1)
        p = tl.exp2((scores - highest[:, None]) * qk_scale[:, None] + LOG2_255)
        tile_max = (highest - MAGIC) * qk_scale

    # Triton multiplies signed bytes only, so weights go in less 128 and an offset makes up for it.
    p = rounded(p + (_dither(BLOCK_N) - 128)[None, :])
    p_sum = (tl.sum(p, 1) + 128 * BLOCK_N).to(tl.float32)
    p = p.to(tl.int8).reshape(BLOCK_M, BLOCK_N // 16, 2, 4, 2)
    p = p.permute(0, 1, 3, 2, 4).reshape(BLOCK_M, BLOCK_N)
    v_tile = tl.load(v8 + start + within[:, None] + channels[None, :] * BLOCK_N)
    offset = tl.load(offsets + tile * HEAD_DIM + channels)
    product = tl.dot(p, v_tile, out_dtype=tl.int32) + offset[None, :]
    product = product.to(tl.float32, bitcast=True) - MAGIC

    new_max = tl.maximum(row_max, tile_max)
    decay, share = tl.exp2(row_max - new_max), tl.exp2(tile_max - new_max)
    acc = acc * decay[:, None] + product * (share * tl.load(scales + tile * 4 + 1))[:, None]
    return acc, row_sum * decay + p_sum * share, new_max


@kernel
def attend_tiles(
    q: tl.tensor, q_batch: tl.int64, q_head: tl.int64, q_row: tl.int64,
    k: tl.tensor, k_batch: tl.int64, k_head: tl.int64, k_row: tl.int64,
    v: tl.tensor, v_batch: tl.int64, v_head: tl.int64, v_row: tl.int64,
    out: tl.tensor, out_batch: tl.int64, out_head: tl.int64, out_row: tl.int64,
    mask: tl.tensor, mask_batch: tl.int64, mask_head: tl.int64, mask_row: tl.int64,
    mask_key: tl.int64, bias: tl.tensor, bias_batch: tl.int64, bias_head: tl.int64,
    bias_row: tl.int64, biased: tl.int32,
    order: tl.tensor, order_batch: tl.int64, order_head: tl.int64,
    counts: tl.tensor, indices: tl.tensor, list_batch: tl.int64, list_head: tl.int64,
    list_row: tl.int64, statistics: tl.tensor, scales: tl.tensor, offsets: tl.tensor,
    wanted: tl.tensor, wanted_batch: tl.int64,
    heads: tl.int32, gqa_ratio: tl.int32, seqlen_q: tl.int32, seqlen_k: tl.int32,
    block_q: tl.int32, causal: tl.int32, qk_scale: tl.float32,
    ACTUAL_DIM: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:  # fmt: skip
    """One program a tile of queries. With `statistics`, k and v are INT8 tiles and `mask` is None.

    With `order`, `bias` has a row for each block of queries and covers the first `biased` keys.
    With `wanted`, the heads that it does not mark are left as they are in `out`.
    Strides of q, k, v and out count 8 elements, which tells the compiler that rows are aligned.
    `qk_scale` is in log2 units, and not negative.
    """
    query_tiles, key_tiles = tl.cdiv(seqlen_q, BLOCK_M), tl.cdiv(seqlen_k, BLOCK_N)
    pair, row_tile = tl.program_id(0) // query_tiles, tl.program_id(0) % query_tiles
    batch, head = pair // heads, pair % heads
    if wanted is not None:  # noqa: SIM102 (this one is settled when compiling)
        if tl.load(wanted + batch * wanted_batch + head) == 0:
            return
    rows, channels = row_tile * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, HEAD_DIM)
    q = load_rows(
        q, batch * q_batch + head * q_head + rows * q_row, rows < seqlen_q, ACTUAL_DIM, HEAD_DIM
    )

    if statistics is None:
        k += (batch * k_batch + head // gqa_ratio * k_head) * 8
        v += (batch * v_batch + head // gqa_ratio * v_head) * 8
        operands = (k, k_row, v, v_row)
    else:
        statistics += pair // gqa_ratio * 4 * HEAD_DIM + channels
        balanced = q.to(tl.float32) * tl.load(statistics + BALANCE * HEAD_DIM)[None, :]
        q_scale = largest(balanced, 1) / 127
        q = rounded(balanced * (1.0 / tl.maximum(q_scale, 1e-37))[:, None]).to(tl.int8)
        qk_scale *= q_scale
        before = (pair // gqa_ratio).to(tl.int64) * key_tiles
        start = before * (BLOCK_N * HEAD_DIM)
        operands = (k + start, v + start, scales + before * 4, offsets + before * HEAD_DIM)

    if bias is not None:
        bias += batch * bias_batch + head * bias_head
    if order is not None:
        bias += row_tile * BLOCK_M // block_q * bias_row
    mask_rows = batch * mask_batch + head * mask_head + tl.minimum(rows, seqlen_q - 1) * mask_row
    if order is None:  # Triton 3.3 cannot hold None in a tuple
        last_seen = tl.minimum(tl.where(causal != 0, rows, seqlen_k), seqlen_k - 1)
        limits = (last_seen, seqlen_k, mask_rows, mask_key)
    else:  # permuted tokens are never causal
        last_seen = tl.full((BLOCK_M,), seqlen_k - 1, tl.int32)
        limits = (last_seen, seqlen_k, mask_rows, mask_key, biased)  # type: ignore[assignment]

    line = batch * list_batch + head * list_head + row_tile * list_row
    full, partial = tl.load(counts + line * 2), tl.load(counts + line * 2 + 1)
    indices += line * key_tiles

    state = (  # the weighted values, the weights, and the score that both sums are relative to
        tl.zeros((BLOCK_M, HEAD_DIM), tl.float32),
        tl.zeros((BLOCK_M,), tl.float32),
        tl.full((BLOCK_M,), LOWEST, tl.float32),
    )
    # Partial tiles come first, which frees the masks' registers for the main loop.
    within = tl.arange(0, BLOCK_N)
    if PIECES > 1:
        state = _pieces_16bit(state, q, qk_scale, indices + key_tiles - partial, partial, operands,
                              limits, bias, ACTUAL_DIM, BLOCK_N, PIECES)  # fmt: skip
    else:
        for place in tl.range(key_tiles - partial, key_tiles, num_stages=1):
            tile = tl.load(indices + place)
            if statistics is None:
                state = tile_16bit(state, q, qk_scale, tile * BLOCK_N, within, operands, limits,
                                   bias, mask, ACTUAL_DIM, True, False)  # fmt: skip
            else:
                state = _tile_int8(state, q, qk_scale, tile, operands, limits, bias, BLOCK_N, True)
    # The list is read one tile ahead, or the compiler would spend a pipeline stage on it.
    upcoming = tl.load(indices)
    for place in range(full):
        tile = upcoming
        upcoming = tl.load(indices + tl.minimum(place + 1, full - 1))
        if statistics is None:
            state = tile_16bit(state, q, qk_scale, tile * BLOCK_N, within, operands, limits, None,
                               None, ACTUAL_DIM, False, False)  # fmt: skip
        else:
            state = _tile_int8(state, q, qk_scale, tile, operands, limits, None, BLOCK_N, False)

    acc, row_sum, _ = state
    result = acc * (1.0 / tl.where(row_sum == 0, 1.0, row_sum))[:, None]
    if statistics is not None:
        result *= tl.load(statistics + VALUE_SPREAD * HEAD_DIM)[None, :]
        result += tl.load(statistics + VALUE_MEAN * HEAD_DIM)[None, :]
        result = tl.where(row_sum[:, None] == 0, 0.0, result)
    homes = rows
    if order is not None:
        homes = tl.load(order + batch * order_batch + head * order_head + rows, rows < seqlen_q, 0)
    out += (batch * out_batch + head * out_head + homes * out_row)[:, None] * 8 + channels[None, :]
    tl.store(out, result, (rows < seqlen_q)[:, None] & (channels < ACTUAL_DIM)[None, :])

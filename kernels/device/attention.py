"""The portable kernel: online softmax (FlashAttention, Dao et al.) over a list of key tiles."""

import triton
import triton.language as tl

from .common import (
    BALANCE,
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

LOG2_255 = tl.constexpr(7.994353436858858)


@triton.jit
def _apply_masks(
    scores: tl.tensor, first: tl.tensor, within: tl.tensor, limits: tl.tuple, bias: tl.tensor,
    mask: tl.tensor, SCATTERED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    last_seen, keys, mask_rows, mask_key = limits[0], limits[1], limits[2], limits[3]
    columns = first + within
    if bias is not None:
        if SCATTERED:
            scores += tl.load(bias + columns, columns < keys, 0.0)[None, :]
        elif len(limits) == 4:
            scores += tl.load(bias + columns)[None, :]
        else:
            covered = tl.full(columns.shape, first, tl.int32) < limits[4]
            scores += tl.load(bias + columns, covered, 0.0)[None, :]
    if mask is not None:
        offsets = mask_rows[:, None] + tl.minimum(columns, keys - 1)[None, :] * mask_key
        scores += log2_bias(tl.load(mask + offsets))
    return tl.where(columns[None, :] <= last_seen[:, None], scores, -float("inf"))


@triton.jit
def _tile_16bit(
    state: tl.tuple, q: tl.tensor, scale: tl.tensor, first: tl.tensor, within: tl.tensor,
    operands: tl.tuple, limits: tl.tuple, bias: tl.tensor, mask: tl.tensor,
    DIM: tl.constexpr, PARTIAL: tl.constexpr, SCATTERED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Attend the keys `first + within`."""
    acc, total, top = state
    k, k_row, v, v_row = operands
    live = first + within < limits[1] if PARTIAL else tl.full(within.shape, True, tl.int1)
    keys = load_rows(k + first * k_row * 8, within * k_row, live, DIM, q.shape[1])
    scores = tl.dot(q, keys.T)
    if PARTIAL:
        scores = _apply_masks(scores * scale, first, within, limits, bias, mask, SCATTERED)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - new_top[:, None])
    else:
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_top[:, None])
    decay = tl.exp2(top - new_top)
    values = load_rows(v + first * v_row * 8, within * v_row, live, DIM, q.shape[1])
    acc = tl.dot(weights.to(q.dtype), values, acc * decay[:, None])
    return acc, total * decay + tl.sum(weights, 1), new_top


@triton.jit
def _pieces_16bit(
    state: tl.tuple, q: tl.tensor, scale: tl.tensor, entries: tl.tensor, count: tl.tensor,
    operands: tl.tuple, limits: tl.tuple, bias: tl.tensor,
    DIM: tl.constexpr, TILE_K: tl.constexpr, PIECES: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Attend `count` partial tiles, PIECES at a time: their first pieces together, and so on for as
    long as any has more. The tiles at a picture's edge are mostly empty, and so share their steps.
    """
    PIECE: tl.constexpr = TILE_K // PIECES
    places = tl.arange(0, TILE_K)
    done, piece = 0, 0
    while done < count:  # one flat loop, or the compiler would hoist addresses into registers
        listed = done + places // PIECE < count
        tiles = tl.load(entries + done + places // PIECE, listed, 0) & TILE_NUMBER
        within = tl.where(listed, tiles * TILE_K + places % PIECE, limits[1])
        state = _tile_16bit(state, q, scale, piece * PIECE, within, operands, limits, bias, None,
                            DIM, True, True)  # fmt: skip
        most = 0
        for which in tl.static_range(PIECES):
            most = tl.maximum(most, tl.load(entries + tl.minimum(done + which, count - 1)))
        is_last = piece == most >> TILE_BITS
        done, piece = tl.where(is_last, done + PIECES, done), tl.where(is_last, 0, piece + 1)
    return state


@triton.jit
def _tile_8bit(
    state: tl.tuple, q: tl.tensor, scale: tl.tensor, tile: tl.tensor, operands: tl.tuple,
    limits: tl.tuple, bias: tl.tensor, TILE_K: tl.constexpr, PARTIAL: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Weights are 0..255 relative to the tile's own maximum, so faint tiles keep their detail."""
    acc, total, top = state
    k8, v8, steps, offsets = operands
    TILE_Q: tl.constexpr = q.shape[0]
    WIDTH: tl.constexpr = q.shape[1]
    within, channels = tl.arange(0, TILE_K), tl.arange(0, WIDTH)
    start = tile * (TILE_K * WIDTH)
    scale *= tl.load(steps + tile * 2)
    keys = tl.load(k8 + start + within[None, :] * WIDTH + channels[:, None])
    scores = (tl.dot(q, keys, out_dtype=tl.int32) + MAGIC_BITS).to(tl.float32, bitcast=True)
    if PARTIAL:
        scores = (scores - MAGIC) * scale[:, None]
        scores = _apply_masks(scores, tile * TILE_K, within, limits, bias, None, False)
        tile_top = tl.maximum(tl.max(scores, 1), LOWEST)
        weights = tl.exp2(scores - tile_top[:, None] + LOG2_255)
        tile_top += 0.0 * scale  # a NaN in the inputs must reach the output
    else:
        highest = tl.max(scores, 1)
        weights = tl.exp2((scores - highest[:, None]) * scale[:, None] + LOG2_255)
        tile_top = (highest - MAGIC) * scale

    # Triton multiplies signed bytes only, so weights go in less 128 and an offset makes up for it.
    weights = rounded(weights - 128)
    weight_sum = (tl.sum(weights, 1) + 128 * TILE_K).to(tl.float32)
    weights = weights.to(tl.int8).reshape(TILE_Q, TILE_K // 16, 2, 4, 2)
    weights = weights.permute(0, 1, 3, 2, 4).reshape(TILE_Q, TILE_K)
    values = tl.load(v8 + start + within[:, None] + channels[None, :] * TILE_K)
    offset = tl.load(offsets + tile * WIDTH + channels)
    product = tl.dot(weights, values, out_dtype=tl.int32) + offset[None, :]
    product = product.to(tl.float32, bitcast=True) - MAGIC

    new_top = tl.maximum(top, tile_top)
    decay, share = tl.exp2(top - new_top), tl.exp2(tile_top - new_top)
    acc = acc * decay[:, None] + product * (share * tl.load(steps + tile * 2 + 1))[:, None]
    return acc, total * decay + weight_sum * share, new_top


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
    list_row: tl.int64, statistics: tl.tensor, steps: tl.tensor, offsets: tl.tensor,
    wanted: tl.tensor, heads: tl.int32, group: tl.int32, queries: tl.int32, keys: tl.int32,
    block_q: tl.int32, causal: tl.int32, scale: tl.float32,
    DIM: tl.constexpr, WIDTH: tl.constexpr, TILE_Q: tl.constexpr, TILE_K: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:  # fmt: skip
    """One program a tile of queries. With `statistics`, k and v are INT8 tiles and `mask` is None.

    With `order`, `bias` has a row for each block of queries and covers the first `biased` keys.
    With `wanted`, the heads that it does not mark are left as they are in `out`.
    Strides of q, k, v and out count 8 elements, which tells the compiler that rows are aligned.
    `scale` is in log2 units, and not negative.
    """
    query_tiles, key_tiles = tl.cdiv(queries, TILE_Q), tl.cdiv(keys, TILE_K)
    pair, row_tile = tl.program_id(0) // query_tiles, tl.program_id(0) % query_tiles
    batch, head = pair // heads, pair % heads
    if wanted is not None:  # noqa: SIM102 (this one is settled when compiling)
        if tl.load(wanted + head) == 0:
            return
    rows, channels = row_tile * TILE_Q + tl.arange(0, TILE_Q), tl.arange(0, WIDTH)
    q = load_rows(q, batch * q_batch + head * q_head + rows * q_row, rows < queries, DIM, WIDTH)

    if statistics is None:
        k += (batch * k_batch + head // group * k_head) * 8
        v += (batch * v_batch + head // group * v_head) * 8
        operands = (k, k_row, v, v_row)
    else:
        statistics += pair // group * 4 * WIDTH + channels
        balanced = q.to(tl.float32) * tl.load(statistics + BALANCE * WIDTH)[None, :]
        q_step = largest(balanced, 1) / 127
        q = rounded(balanced * (1.0 / tl.maximum(q_step, 1e-37))[:, None]).to(tl.int8)
        scale *= q_step
        before = (pair // group).to(tl.int64) * key_tiles
        start = before * (TILE_K * WIDTH)
        operands = (k + start, v + start, steps + before * 2, offsets + before * WIDTH)

    if bias is not None:
        bias += batch * bias_batch + head * bias_head
    if order is not None:
        bias += row_tile * TILE_Q // block_q * bias_row
    mask_rows = batch * mask_batch + head * mask_head + tl.minimum(rows, queries - 1) * mask_row
    last_seen = tl.minimum(tl.where(causal != 0, rows, keys), keys - 1)
    if order is None:  # Triton 3.3 cannot hold None in a tuple
        limits = (last_seen, keys, mask_rows, mask_key)
    else:
        limits = (last_seen, keys, mask_rows, mask_key, biased)  # type: ignore[assignment]

    line = batch * list_batch + head * list_head + row_tile * list_row
    opened, partial = tl.load(counts + line * 2), tl.load(counts + line * 2 + 1)
    indices += line * key_tiles

    state = (  # the weighted values, the weights, and the score that both sums are relative to
        tl.zeros((TILE_Q, WIDTH), tl.float32),
        tl.zeros((TILE_Q,), tl.float32),
        tl.full((TILE_Q,), LOWEST, tl.float32),
    )
    # Partial tiles come first, which frees the masks' registers for the main loop.
    within = tl.arange(0, TILE_K)
    if PIECES > 1:
        state = _pieces_16bit(state, q, scale, indices + key_tiles - partial, partial, operands,
                              limits, bias, DIM, TILE_K, PIECES)  # fmt: skip
    else:
        for place in tl.range(key_tiles - partial, key_tiles, num_stages=1):
            tile = tl.load(indices + place)
            if statistics is None:
                state = _tile_16bit(state, q, scale, tile * TILE_K, within, operands, limits, bias,
                                    mask, DIM, True, False)  # fmt: skip
            else:
                state = _tile_8bit(state, q, scale, tile, operands, limits, bias, TILE_K, True)
    # The list is read one tile ahead, or the compiler would spend a pipeline stage on it.
    upcoming = tl.load(indices)
    for place in range(opened):
        tile = upcoming
        upcoming = tl.load(indices + tl.minimum(place + 1, opened - 1))
        if statistics is None:
            state = _tile_16bit(state, q, scale, tile * TILE_K, within, operands, limits, None,
                                None, DIM, False, False)  # fmt: skip
        else:
            state = _tile_8bit(state, q, scale, tile, operands, limits, None, TILE_K, False)

    acc, total, _ = state
    result = acc * (1.0 / tl.where(total == 0, 1.0, total))[:, None]
    if statistics is not None:
        result *= tl.load(statistics + VALUE_SPREAD * WIDTH)[None, :]
        result += tl.load(statistics + VALUE_MEAN * WIDTH)[None, :]
        result = tl.where(total[:, None] == 0, 0.0, result)
    homes = rows
    if order is not None:
        homes = tl.load(order + batch * order_batch + head * order_head + rows, rows < queries, 0)
    out += (batch * out_batch + head * out_head + homes * out_row)[:, None] * 8 + channels[None, :]
    tl.store(out, result, (rows < queries)[:, None] & (channels < DIM)[None, :])

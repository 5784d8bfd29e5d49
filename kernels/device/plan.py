"""Turn block masks, token masks and causality into lists of tiles to visit."""

import triton.language as tl

from .common import HIDDEN, OPEN, TILE_BITS, kernel, log2_bias


@kernel
def classify_tiles(
    mask: tl.tensor, mask_batch: tl.int64, mask_head: tl.int64, mask_row: tl.int64,
    mask_key: tl.int64, states: tl.tensor, heads: tl.int32, queries: tl.int32, keys: tl.int32,
    TILE_Q: tl.constexpr, TILE_K: tl.constexpr, PIECES: tl.constexpr,
) -> None:  # fmt: skip
    """Say whether the token mask hides a tile, leaves it untouched, or must be applied to it."""
    program = tl.program_id(0)
    key_tiles, query_tiles = tl.cdiv(keys, TILE_K), tl.cdiv(queries, TILE_Q)
    pair = program // key_tiles // query_tiles
    # Positions past the edge repeat the last one, which changes neither answer.
    rows = program // key_tiles % query_tiles * TILE_Q + tl.arange(0, TILE_Q)
    columns = program % key_tiles * TILE_K + tl.arange(0, TILE_K)
    offsets = tl.minimum(rows, queries - 1)[:, None] * mask_row
    offsets += tl.minimum(columns, keys - 1)[None, :] * mask_key
    bias = log2_bias(
        tl.load(mask + pair // heads * mask_batch + pair % heads * mask_head + offsets)
    )
    reach = tl.arange(0, TILE_K)[None, :] // (TILE_K // PIECES) + 1
    pieces = tl.max(tl.where(bias == -float("inf"), HIDDEN, reach))
    touched = tl.max((bias != 0).to(tl.int32))
    tl.store(states + program, tl.where(touched != 0, pieces, OPEN).to(tl.int8))


@kernel
def list_tiles(
    kept: tl.tensor, kept_batch: tl.int64, kept_head: tl.int64, kept_row: tl.int64,
    kept_key: tl.int64, block_q: tl.int32, block_k: tl.int32,
    states: tl.tensor, states_batch: tl.int64, states_head: tl.int64, states_row: tl.int64,
    counts: tl.tensor, indices: tl.tensor,
    heads: tl.int32, query_tiles: tl.int32, keys: tl.int32, tile_q: tl.int32, tile_k: tl.int32,
    biased: tl.int32, causal: tl.int32, pieces: tl.int32, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """One program a row of tiles. The layout is described at `kernels.plan.TileList`."""
    program = tl.program_id(0)
    key_tiles = tl.cdiv(keys, tile_k)
    pair, row = program // query_tiles, program % query_tiles
    batch, head = pair // heads, pair % heads
    indices += program.to(tl.int64) * key_tiles
    opened, partial = 0, 0
    for start in range(0, key_tiles, CHUNK):
        tiles = start + tl.arange(0, CHUNK)
        first, inside = tiles * tile_k, tiles < key_tiles
        plain = (first >= biased) & (first + tile_k <= keys)
        state = tl.where(inside, tl.where(plain, OPEN, pieces), HIDDEN)
        if causal:
            state = tl.where(first + tile_k - 1 > row * tile_q, tl.minimum(state, pieces), state)
            state = tl.where(first >= (row + 1) * tile_q, HIDDEN, state)
        if kept is not None:
            line = batch * kept_batch + head * kept_head + row * tile_q // block_q * kept_row
            keep = tl.load(kept + line + first // block_k * kept_key, inside, 0)
            state = tl.where(keep != 0, state, HIDDEN)
        if states is not None:
            masked = states + batch * states_batch + head * states_head + row * states_row
            state = tl.minimum(state, tl.load(masked + tiles, inside, 0))
        is_open = (state == OPEN).to(tl.int32)
        is_partial = (state != HIDDEN).to(tl.int32) - is_open
        from_front = opened + tl.cumsum(is_open) - 1
        from_back = key_tiles - partial - tl.cumsum(is_partial)
        entries = tiles + ((state - 1) * is_partial << TILE_BITS)
        tl.store(indices + tl.where(state == OPEN, from_front, from_back), entries, state != HIDDEN)
        opened += tl.sum(is_open)
        partial += tl.sum(is_partial)
    tl.store(counts + program * 2, opened)
    tl.store(counts + program * 2 + 1, partial)

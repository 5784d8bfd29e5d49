"""Turn block masks, token masks and causality into lists of tiles to visit."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from ...core.blocks import BlockMask, cdiv
from ...core.inputs import AttentionInputs
from ..jit.triton_launch import launch
from ..operands import optional, strides
from ..reference import OUT_OF_REACH, additive
from .common import FULL, HIDDEN, LOG2_E, LOWEST_BIAS, TILE_BITS, kernel, log2_bias


@dataclass(frozen=True)
class TileList:
    """For each tile of queries, its key tiles: full ones from the front, partial from the back.

    Where tiles are cut in pieces, an entry also says how many it reaches: see `TILE_BITS`.
    """

    counts: Tensor  # int32 [batch|1, heads|1, query tiles|1, 2]: full, partial
    indices: Tensor  # int32 [batch|1, heads|1, query tiles|1, key tiles]

    def arguments(self) -> tuple[Tensor | int, ...]:
        """Both tensors, and how many lists lie between batches, heads and tiles of queries."""
        return self.counts, self.indices, *(stride // 2 for stride in strides(self.counts)[:3])


def key_bias(call: AttentionInputs, blocks: BlockMask | None, block_n: int) -> Tensor | None:
    """What is added to the scores of the leading keys, in whole tiles, as fp32 in log2 units.

    It is [batch|1, heads|1, query blocks|1, keys]: a pattern's bias, or a mask of keys alone.
    """
    if blocks is not None and blocks.bias is not None:
        return blocks.bias * LOG2_E.value
    if call.mask is None or not call.masks_keys_only:
        return None
    bias = additive(call.mask)
    if call.mask.dtype != torch.bool:
        if blocks is None and not call.causal:  # so every query sees the key with the top bias
            bias = bias.masked_fill(bias < bias.amax(3, keepdim=True) - OUT_OF_REACH, -torch.inf)
        bias = torch.where(bias.isinf(), bias, bias.clamp_min(LOWEST_BIAS.value) * LOG2_E.value)
    return F.pad(bias, (0, -call.seqlen_k % block_n), value=-torch.inf).contiguous()


def tile_list(
    call: AttentionInputs,
    blocks: BlockMask | None,
    bias: Tensor | None,
    block_m: int,
    block_n: int,
    pieces: int = 1,
) -> TileList:
    kept = None if blocks is None else blocks.kept
    mask = call.mask if bias is None or call.mask is None else bias[..., : call.seqlen_k]
    biased = 0 if blocks is None or blocks.bias is None else blocks.bias.shape[3]
    states = None if mask is None else _classify(mask, block_m, block_n, pieces)
    sources = [x for x in (kept, states) if x is not None]
    batch, heads, rows = (max((x.shape[axis] for x in sources), default=1) for axis in range(3))
    if call.causal or rows > 1:
        rows = cdiv(call.seqlen_q, block_m)
    shape = (batch, heads, rows)
    tiles = TileList(
        call.q.new_empty((*shape, 2), dtype=torch.int32),
        call.q.new_empty((*shape, cdiv(call.seqlen_k, block_n)), dtype=torch.int32),
    )
    launch(
        list_tiles, batch * heads * rows,
        *optional(kept, 4), *(blocks.block_size if blocks else (block_m, block_n)),
        *optional(states, 3), tiles.counts, tiles.indices,
        heads, rows, call.seqlen_k, block_m, block_n, biased, int(call.causal), pieces,
        CHUNK=256, num_warps=1,
    )  # fmt: skip
    return tiles


def _classify(mask: Tensor, block_m: int, block_n: int, pieces: int) -> Tensor:
    batch, heads, seqlen_q, seqlen_k = mask.shape
    shape = (batch, heads, cdiv(seqlen_q, block_m), cdiv(seqlen_k, block_n))
    states = mask.new_empty(shape, dtype=torch.int8)
    launch(
        classify_tiles, states.numel(),
        *optional(mask, 4), states, heads, seqlen_q, seqlen_k,
        BLOCK_M=1 if seqlen_q == 1 else block_m, BLOCK_N=block_n, PIECES=pieces,
        num_warps=1 if seqlen_q == 1 else 8,
    )  # fmt: skip
    return states


@kernel
def classify_tiles(
    mask: tl.tensor, mask_batch: tl.int64, mask_head: tl.int64, mask_row: tl.int64,
    mask_key: tl.int64, states: tl.tensor, heads: tl.int32, seqlen_q: tl.int32, seqlen_k: tl.int32,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PIECES: tl.constexpr,
) -> None:  # fmt: skip
    """Say whether the token mask hides a tile, leaves it untouched, or must be applied to it."""
    program = tl.program_id(0)
    key_tiles, query_tiles = tl.cdiv(seqlen_k, BLOCK_N), tl.cdiv(seqlen_q, BLOCK_M)
    pair = program // key_tiles // query_tiles
    # Positions past the edge repeat the last one, which changes neither answer.
    rows = program // key_tiles % query_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = program % key_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    offsets = tl.minimum(rows, seqlen_q - 1)[:, None] * mask_row
    offsets += tl.minimum(columns, seqlen_k - 1)[None, :] * mask_key
    bias = log2_bias(
        tl.load(mask + pair // heads * mask_batch + pair % heads * mask_head + offsets)
    )
    reach = tl.arange(0, BLOCK_N)[None, :] // (BLOCK_N // PIECES) + 1
    pieces = tl.max(tl.where(bias == -float("inf"), HIDDEN, reach))
    touched = tl.max((bias != 0).to(tl.int32))
    tl.store(states + program, tl.where(touched != 0, pieces, FULL).to(tl.int8))


@kernel
def list_tiles(
    kept: tl.tensor, kept_batch: tl.int64, kept_head: tl.int64, kept_row: tl.int64,
    kept_key: tl.int64, block_q: tl.int32, block_k: tl.int32,
    states: tl.tensor, states_batch: tl.int64, states_head: tl.int64, states_row: tl.int64,
    counts: tl.tensor, indices: tl.tensor,
    heads: tl.int32, query_tiles: tl.int32, seqlen_k: tl.int32, block_m: tl.int32,
    block_n: tl.int32, biased: tl.int32, causal: tl.int32, pieces: tl.int32, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """One program a row of tiles. The layout is described at `TileList`."""
    program = tl.program_id(0)
    key_tiles = tl.cdiv(seqlen_k, block_n)
    pair, row = program // query_tiles, program % query_tiles
    batch, head = pair // heads, pair % heads
    indices += program.to(tl.int64) * key_tiles
    full, partial = 0, 0
    for start in range(0, key_tiles, CHUNK):
        tiles = start + tl.arange(0, CHUNK)
        first, inside = tiles * block_n, tiles < key_tiles
        plain = (first >= biased) & (first + block_n <= seqlen_k)
        state = tl.where(inside, tl.where(plain, FULL, pieces), HIDDEN)
        if causal:
            state = tl.where(first + block_n - 1 > row * block_m, tl.minimum(state, pieces), state)
            state = tl.where(first >= (row + 1) * block_m, HIDDEN, state)
        if kept is not None:
            line = batch * kept_batch + head * kept_head + row * block_m // block_q * kept_row
            keep = tl.load(kept + line + first // block_k * kept_key, inside, 0)
            state = tl.where(keep != 0, state, HIDDEN)
        if states is not None:
            masked = states + batch * states_batch + head * states_head + row * states_row
            state = tl.minimum(state, tl.load(masked + tiles, inside, 0))
        is_full = (state == FULL).to(tl.int32)
        is_partial = (state != HIDDEN).to(tl.int32) - is_full
        from_front = full + tl.cumsum(is_full) - 1
        from_back = key_tiles - partial - tl.cumsum(is_partial)
        entries = tiles + ((state - 1) * is_partial << TILE_BITS)
        tl.store(indices + tl.where(state == FULL, from_front, from_back), entries, state != HIDDEN)
        full += tl.sum(is_full)
        partial += tl.sum(is_partial)
    tl.store(counts + program * 2, full)
    tl.store(counts + program * 2 + 1, partial)

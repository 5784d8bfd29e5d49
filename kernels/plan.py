"""Work out which tiles a call visits, and which of them need masking."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.blocks import BlockMask, cdiv
from ..core.call import Call
from .device.common import LOG2_E, LOWEST_BIAS
from .device.plan import classify_tiles, list_tiles
from .launcher import launch
from .operands import optional, strides
from .reference import OUT_OF_REACH, additive


@dataclass(frozen=True)
class TileList:
    """For each tile of queries, its key tiles: open ones from the front, partial from the back.

    Where tiles are cut in pieces, an entry also says how many it reaches: see `TILE_BITS`.
    """

    counts: Tensor  # int32 [batch|1, heads|1, query tiles|1, 2]: open, partial
    indices: Tensor  # int32 [batch|1, heads|1, query tiles|1, key tiles]

    def arguments(self) -> tuple[Tensor | int, ...]:
        """Both tensors, and how many lists lie between batches, heads and tiles of queries."""
        return self.counts, self.indices, *(stride // 2 for stride in strides(self.counts)[:3])


def key_bias(call: Call, blocks: BlockMask | None, tile_k: int) -> Tensor | None:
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
    return F.pad(bias, (0, -call.keys % tile_k), value=-torch.inf).contiguous()


def plan(
    call: Call,
    blocks: BlockMask | None,
    bias: Tensor | None,
    tile_q: int,
    tile_k: int,
    pieces: int = 1,
) -> TileList:
    kept = None if blocks is None else blocks.kept
    mask = call.mask if bias is None or call.mask is None else bias[..., : call.keys]
    biased = 0 if blocks is None or blocks.bias is None else blocks.bias.shape[3]
    states = None if mask is None else _classify(mask, tile_q, tile_k, pieces)
    sources = [x for x in (kept, states) if x is not None]
    batch, heads, rows = (max((x.shape[axis] for x in sources), default=1) for axis in range(3))
    if call.causal or rows > 1:
        rows = cdiv(call.queries, tile_q)
    shape = (batch, heads, rows)
    tiles = TileList(
        call.q.new_empty((*shape, 2), dtype=torch.int32),
        call.q.new_empty((*shape, cdiv(call.keys, tile_k)), dtype=torch.int32),
    )
    launch(
        list_tiles, batch * heads * rows,
        *optional(kept, 4), *(blocks.block_size if blocks else (tile_q, tile_k)),
        *optional(states, 3), tiles.counts, tiles.indices,
        heads, rows, call.keys, tile_q, tile_k, biased, int(call.causal), pieces,
        CHUNK=256, num_warps=1,
    )  # fmt: skip
    return tiles


def _classify(mask: Tensor, tile_q: int, tile_k: int, pieces: int) -> Tensor:
    batch, heads, queries, keys = mask.shape
    shape = (batch, heads, cdiv(queries, tile_q), cdiv(keys, tile_k))
    states = mask.new_empty(shape, dtype=torch.int8)
    launch(
        classify_tiles, states.numel(),
        *optional(mask, 4), states, heads, queries, keys,
        TILE_Q=1 if queries == 1 else tile_q, TILE_K=tile_k, PIECES=pieces,
        num_warps=1 if queries == 1 else 8,
    )  # fmt: skip
    return states

"""What the methods share whose blocks are tiles of the visual tokens."""

import math
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from functools import partial
from types import ModuleType

import torch.nn.functional as F
from torch import Tensor

from ..core.blocks import cdiv
from ..core.inputs import AttentionInputs
from ..core.scratch import head_groups
from .composed import Attend, Chosen, Composed
from .scores import live_keys, scores_of_means, unsupported_mask
from .tiling import Tiling, Triple, copy_rows, tiling

#: Heads are worked through in groups whose tiled copies of q, k, v and the output fit in this.
_SCRATCH = 1 << 30


@dataclass(frozen=True)
class Tiles:
    """The tilings of one call. Its methods take that call in tile order."""

    queries: Tiling
    keys: Tiling
    #: Whether the caller's mask may hide keys, which unlike empty slots are not zero.
    masked: bool
    #: Where masks that do not depend on the data are kept from one group of heads to the next.
    static: list[Tensor] = field(default_factory=list)

    def scores(self, call: AttentionInputs, helpers: ModuleType) -> Tensor:
        """As `block_scores`, with means over the live tokens only."""
        block = self.queries.block
        q = helpers.block_means(call.q, block) * (block / self.queries.sizes[:, None])
        k = self.key_means(call, call.k, helpers)
        scored = call if self.masked else replace(call, mask=None)
        return scores_of_means(scored, q, k, (block, block))

    def key_means(self, call: AttentionInputs, x: Tensor, helpers: ModuleType) -> Tensor:
        """The mean of the call's k or v over the live keys of each block."""
        block, sizes = self.keys.block, self.keys.sizes[:, None]
        if self.masked and call.mask is not None:
            live = live_keys(call.mask)
            x, sizes = x.masked_fill(~live, 0), live.unflatten(2, (-1, block)).sum(3).clamp_min(1)
        means: Tensor = helpers.block_means(x, block)
        return means * (block / sizes)


class Tiled(Composed):
    """Tokens arrive and leave in raster order. Those outside the layout stay exact."""

    grid: Triple
    tile: Triple

    @abstractmethod
    def choose(
        self, tiles: Tiles, call: AttentionInputs, heads: slice, helpers: ModuleType
    ) -> Tensor:
        """`BlockMask.kept` among the visual blocks, for a call in tile order."""

    def density_reached(self) -> float | None:
        """The share of the visual blocks that `choose` keeps, if the data has no say in that."""
        return None

    def add_branch(self, tiles: Tiles, call: AttentionInputs, heads: slice, out: Tensor) -> None:
        """Add to `out`, which is in raster order, what the method computes besides attention."""

    def why_unsupported(self, call: AttentionInputs) -> str | None:
        return super().why_unsupported(call) or unsupported_mask(call)

    def tilings(self, call: AttentionInputs) -> tuple[Tiling, Tiling]:
        """Of the queries and of the keys. A ValueError says why the call does not fit."""
        if call.seqlen_q != call.seqlen_k:
            raise ValueError(
                f"{type(self).__name__} needs as many keys as queries, "
                f"not {call.seqlen_k} and {call.seqlen_q}."
            )
        both = tiling(self.grid, self.tile, self.block_size[0], *self.margins(call))
        return both, both

    def margins(self, call: AttentionInputs) -> tuple[int, int]:
        """How many queries come before the visual tokens, and how many after them."""
        tokens, layout = math.prod(self.grid), call.layout
        if layout is None and tokens != call.seqlen_q:
            raise ValueError(
                f"The grid {self.grid} has {tokens} tokens, but there are {call.seqlen_q} queries. "
                "If the others are text, say where the video lies: layout=Layout(start, stop)."
            )
        if layout is None:
            return 0, 0
        if layout.tokens != tokens or tuple(layout.grid or self.grid) != self.grid:
            raise ValueError(f"The grid {self.grid}, of {tokens} tokens, does not fit {layout}.")
        return layout.start, call.seqlen_q - layout.stop

    def compute(self, call: AttentionInputs, attend: Attend) -> Tensor:
        of_queries, of_keys = self.tilings(call)
        queries = of_queries.to(call.q.device)
        keys = queries if of_keys is of_queries else of_keys.to(call.q.device)
        tiles = Tiles(queries, keys, call.mask is not None)
        plain = replace(call, mask=keys.key_mask(call.mask), layout=None)
        density = self.density_reached()

        def attend_heads(heads: slice, out: Tensor | None) -> Tensor:
            part = plain.for_heads(heads)
            q, k, v = queries.tiled(part.q), keys.tiled(part.k), keys.tiled(part.v)
            part = replace(part, q=q, k=k, v=v)
            choose = partial(self._kept, tiles, part, heads)
            part = replace(part, pattern=Chosen.at_once(choose, self.block_size, density))
            if out is None:
                out = attend(part)
            else:
                copy_rows(attend(part), queries.slots, out)
            self.add_branch(tiles, part, heads, out)
            return out

        if queries.in_order and keys.in_order:
            return attend_heads(slice(0, call.heads), None)
        out = call.empty_output()
        for heads in head_groups(call, cdiv(2 * (call.q.nbytes + call.k.nbytes), _SCRATCH)):
            attend_heads(heads, out[:, heads])
        return out

    def _kept(
        self, tiles: Tiles, call: AttentionInputs, heads: slice, helpers: ModuleType
    ) -> Tensor:
        call = replace(call, q=call.q.detach(), k=call.k.detach())
        kept = self.choose(tiles, call, heads, helpers)
        dense = len(tiles.queries.sizes) - tiles.queries.visual
        return F.pad(kept, (0, dense, 0, dense), value=True) if dense else kept


def block_for(tile: Triple) -> int:
    """The smallest block that holds a tile and suits the kernels, unless most of it were empty."""
    tokens = math.prod(tile)
    return tokens if tokens < 32 else cdiv(tokens, 64) * 64

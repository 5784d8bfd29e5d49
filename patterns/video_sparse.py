"""Video sparse attention (VSA), from "Faster Video Diffusion with Trainable Sparse Attention" by
Zhang et al."""

import math
from dataclasses import dataclass, field, replace
from types import ModuleType

import torch
from torch import Tensor

from ..core.inputs import AttentionInputs
from ..kernels import reference
from .checks import blocks_to_keep, checked_density, checked_triple
from .composed import Attend
from .scores import products
from .tiled import Tiled, Tiles, block_for
from .tiling import Triple, copy_rows, tile_counts

#: A tile is one block, which every backend holds whole.
_LARGEST_TILE = 1 << 16


@dataclass(frozen=True, eq=False)
class VideoSparse(Tiled):
    """Each tile attends its best ceil(density * tiles) tiles, by mean query and mean key.

    `gate`, shaped like q, is the output of the model's trained `to_gate_compress` layer. It weights
    a second branch, attention among the tiles' means. Without it that branch is left out.
    """

    grid: Triple
    density: float = 0.1
    tile: Triple = (4, 4, 4)
    gate: Tensor | None = field(default=None, repr=False)
    block_size: tuple[int, int] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "density", checked_density(self.density))
        for name in ("grid", "tile"):
            object.__setattr__(self, name, checked_triple(name, getattr(self, name)))
        if math.prod(self.tile) > _LARGEST_TILE:
            raise ValueError(f"tile is limited to {_LARGEST_TILE:,} tokens, not {self.tile}.")
        object.__setattr__(self, "block_size", (block_for(self.tile),) * 2)
        if self.gate is not None and not (isinstance(self.gate, Tensor) and self.gate.dim() == 4):
            raise ValueError("gate must be a tensor [batch, heads, tokens, dim] or None.")

    @property
    def heads(self) -> int | None:
        """How many heads the gate is for."""
        return None if self.gate is None else self.gate.shape[1]

    def for_heads(self, heads: slice) -> "VideoSparse":
        return self if self.gate is None else replace(self, gate=self.gate[:, heads])

    def compute(self, call: AttentionInputs, attend: Attend) -> Tensor:
        gate, q = self.gate, call.q
        if gate is not None and (gate.shape, gate.device) != (q.shape, q.device):
            raise ValueError(
                f"gate must be {list(q.shape)} on {q.device}, like q, "
                f"not {list(gate.shape)} on {gate.device}."
            )
        return super().compute(call, attend)

    def density_reached(self) -> float:
        tiles = math.prod(tile_counts(self.grid, self.tile))
        return round(blocks_to_keep(self.density, tiles) / tiles, 4)

    def choose(
        self, tiles: Tiles, call: AttentionInputs, heads: slice, helpers: ModuleType
    ) -> Tensor:
        count = tiles.keys.visual
        scores = tiles.scores(call, helpers)[:, :, :count, :count]
        kept: Tensor = helpers.keep_highest(scores, blocks_to_keep(self.density, count))
        return kept

    def add_branch(self, tiles: Tiles, call: AttentionInputs, heads: slice, out: Tensor) -> None:
        if self.gate is None:
            return
        weights = tiles.scores(call, reference).softmax(3)
        if tiles.masked:
            weights = weights.nan_to_num()  # a sample whose every key is hidden
        coarse = products(weights, tiles.key_means(call, call.v, reference)).to(out.dtype)
        spread = torch.empty_like(out)
        copy_rows(coarse, tiles.queries.slots // tiles.queries.block, spread)
        out.addcmul_(self.gate[:, heads], spread)

"""Sliding tile attention (STA), from "Fast Video Generation with Sliding Tile Attention" by Zhang
et al."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from types import ModuleType

import torch
from torch import Tensor

from ..core.blocks import heads_of
from ..core.device import upload
from ..core.inputs import AttentionInputs
from .checks import check_heads, checked_triple
from .composed import Attend
from .tiled import Tiled, Tiles, block_for
from .tiling import Triple, tile_counts


@dataclass(frozen=True)
class SlidingTile(Tiled):
    """Each tile attends the tiles at most `window // 2` away along every axis.

    At a border the window shifts inward, and one as long as its axis covers all of it. `window`
    counts tiles, and may be a sequence with one for each query head. Edge tiles may be partial.
    """

    grid: Triple
    tile: Triple = (6, 8, 8)
    window: Triple | Sequence[Triple] = (3, 3, 3)
    block_size: tuple[int, int] = field(init=False, repr=False)
    density: float = field(init=False, repr=False)
    _windows: tuple[Triple, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        grid, tile = checked_triple("grid", self.grid), checked_triple("tile", self.tile)
        each = self.window if self._by_head else [self.window]
        windows = tuple(checked_triple("window", window) for window in each)
        counts = tile_counts(grid, tile)
        block = block_for(tile)
        if block >= 64:  # a tile takes several blocks, so that a partial one can take fewer
            block = 128 if -math.prod(map(min, tile, grid)) % 128 < 64 else 64
        settled = {
            "grid": grid,
            "tile": tile,
            "window": windows if self._by_head else windows[0],
            "block_size": (block, block),
            "density": round(fmean(_share(window, counts) for window in windows), 6),
            "_windows": windows,
        }
        for name, value in settled.items():
            object.__setattr__(self, name, value)

    @property
    def _by_head(self) -> bool:
        window = self.window
        return isinstance(window, Sequence) and any(isinstance(x, tuple | list) for x in window)

    @property
    def heads(self) -> int | None:
        """How many heads the windows are for. None if there is one for all."""
        return len(self._windows) if self._by_head else None

    def for_heads(self, heads: slice) -> "SlidingTile":
        return replace(self, window=self._windows[heads]) if self._by_head else self

    def compute(self, call: AttentionInputs, attend: Attend) -> Tensor:
        check_heads(self, call.heads)
        if self.density < 1:
            return super().compute(call, attend)
        self.tilings(call)  # a call that does not fit is refused all the same
        return attend(replace(call, pattern=None))

    def choose(
        self, tiles: Tiles, call: AttentionInputs, heads: slice, helpers: ModuleType
    ) -> Tensor:
        if not tiles.static:
            tiles.static.append(self._mask(tiles.queries.places))
        return heads_of(tiles.static[0], heads)

    def _mask(self, places: Tensor) -> Tensor:
        counts = tile_counts(self.grid, self.tile)
        radii = [[min(side, 2 * max(counts)) // 2 for side in window] for window in self._windows]
        by_axis = upload(torch.tensor(radii), places.device).T[..., None]
        near = []
        for count, place, radius in zip(counts, places, by_axis, strict=True):
            centre = place.maximum(radius).minimum(count - 1 - radius)  # [heads|1, blocks]
            distance = (centre[..., None] - torch.arange(count, device=place.device)).abs()
            near.append((distance <= radius[..., None]).index_select(2, place))
        return (near[0] & near[1] & near[2])[None]


def _share(window: Triple, counts: Triple) -> float:
    return math.prod(min(1, (side | 1) / count) for side, count in zip(window, counts, strict=True))

"""Sliding tile attention (STA), from "Fast Video Generation with Sliding Tile Attention" by Zhang
et al."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..core.device import upload
from ..core.inputs import AttentionInputs
from .checks import check_heads, checked_triple
from .composed import Attend
from .tiled import Tiled, Tiles, block_for
from .tiling import Triple, tile_counts, tiling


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
    #: For each window, how many tiles it reaches to either side, up to what covers the axis.
    _radii: tuple[Triple, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        grid, tile = checked_triple("grid", self.grid), checked_triple("tile", self.tile)
        each = self.window if self._by_head else [self.window]
        windows = tuple(checked_triple("window", window, limited=False) for window in each)
        counts = tile_counts(grid, tile)
        radii = tuple(_radii_of(window, counts) for window in windows)
        block = block_for(tile)
        if block >= 64:  # a tile takes several blocks, so that a partial one can take fewer
            block = 128 if -math.prod(map(min, tile, grid)) % 128 < 64 else 64
        settled = {
            "grid": grid,
            "tile": tile,
            "window": windows if self._by_head else windows[0],
            "block_size": (block, block),
            "density": round(fmean(_share(each, counts) for each in radii), 6),
            "_radii": radii,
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
        return len(self._radii) if self._by_head else None

    def for_heads(self, heads: slice) -> "SlidingTile":
        windows: Any = self.window
        return replace(self, window=windows[heads]) if self._by_head else self

    def compute(self, call: AttentionInputs, attend: Attend) -> Tensor:
        check_heads(self, call.heads)
        if self.density < 1:
            return super().compute(call, attend)
        self.tilings(call)  # a call that does not fit is refused all the same
        return attend(replace(call, pattern=None))

    def density_reached(self) -> float:
        block = self.block_size[0]
        return round(fmean(_block_share(self.grid, self.tile, block, w) for w in self._radii), 4)

    def choose(
        self, tiles: Tiles, call: AttentionInputs, heads: slice, helpers: ModuleType
    ) -> Tensor:
        """Heads with the same window share one mask."""
        distinct = list(dict.fromkeys(self._radii))
        if not tiles.static:
            tiles.static.extend(self._masks(distinct, tiles.queries.places))
        radii = self._radii[heads] if self._by_head else self._radii
        if len(set(radii)) == 1:
            return tiles.static[distinct.index(radii[0])][None, None]
        return torch.stack([tiles.static[distinct.index(each)] for each in radii])[None]

    def _masks(self, radii: list[Triple], places: Tensor) -> Tensor:
        """[windows, blocks, blocks]. Columns are gathered while there are few rows, and rows are
        then copied whole, which is many times as fast as the other way round."""
        by_axis = upload(torch.tensor(radii), places.device).T
        frames, rows, columns = (
            _near(count, radius).index_select(2, place).index_select(1, place)
            for count, place, radius in zip(
                tile_counts(self.grid, self.tile), places, by_axis, strict=True
            )
        )
        return frames.bitwise_and_(rows).bitwise_and_(columns)


def _radii_of(window: Triple, counts: Triple) -> Triple:
    t, h, w = (min(side, count) // 2 for side, count in zip(window, counts, strict=True))
    return t, h, w


def _near(count: int, radii: Tensor) -> Tensor:
    """bool [radii, count, count]: which tiles each tile of an axis attends."""
    places, radii = torch.arange(count, device=radii.device), radii[:, None]
    centres = places.maximum(radii).minimum(count - 1 - radii)
    return (centres[..., None] - places).abs() <= radii[..., None]


def _share(radii: Triple, counts: Triple) -> float:
    return math.prod(min(1, (2 * r + 1) / count) for r, count in zip(radii, counts, strict=True))


@functools.lru_cache(maxsize=256)
def _block_share(grid: Triple, tile: Triple, block: int, radii: Triple) -> float:
    """It differs from the share of tiles, since a partial tile takes fewer blocks."""
    counts = tile_counts(grid, tile)
    with torch.device("cpu"):
        t, h, w = tiling(grid, tile, block).places
        blocks = ((t * counts[1] + h) * counts[2] + w).bincount().view(counts).double()
        seen = blocks
        for count, radius in zip(counts, radii, strict=True):  # each turn rolls the axes by one
            seen = torch.tensordot(
                seen, _near(count, torch.tensor([radius]))[0].double(), ([0], [1])
            )
    return float((blocks * seen).sum() / blocks.sum() ** 2)

"""The locality-constrained draft mask of FlashVSR, by Zhuang et al."""

import math
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from ..core.inputs import AttentionInputs
from .checks import check_count, checked_triple, is_number
from .tiled import Tiled, Tiles
from .tiling import Tiling, Triple, tile_counts, tiling

_WINDOW = 128
#: The tokens in a frame of 768 x 1280 pixels, where the authors' ratio is 2.
_PUBLISHED_FRAME = 48 * 80


@dataclass(frozen=True)
class FlashVSR(Tiled):
    """Windows of 2 x 8 x 8 tokens attend windows inside a box of `local_range` of them a side.

    `grid` is that of the queries, and the keys may begin with cached pairs of frames. With n
    windows in a pair of frames, each head keeps the floor(ratio * n * n) - 1 likeliest blocks of
    each pair, over all of its rows together. A row may keep none, and then gives zeros.
    """

    grid: Triple
    #: None: 2 at 768 x 1280 output pixels, and inversely proportional to their number.
    ratio: float | None = None
    local_range: int = 11
    #: True if q, k and v come window by window, as FlashVSR caches them, and so does the result.
    windowed: bool = False
    tile = (2, 8, 8)
    block_size = (_WINDOW, _WINDOW)
    density = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "grid", checked_triple("grid", self.grid))
        check_count("local_range", self.local_range, least=1)
        if self.ratio is not None and not (is_number(self.ratio, 0, 1e9) and self.ratio):
            raise ValueError(f"ratio must be above 0 and at most 1e9, or None, not {self.ratio!r}.")
        whole = math.prod(tile_counts(self.grid, self.tile)) * _WINDOW == math.prod(self.grid)
        if self.windowed and not whole:
            raise ValueError(f"windowed needs a grid of whole 2 x 8 x 8 windows, not {self.grid}.")

    def tilings(self, call: AttentionInputs) -> tuple[Tiling, Tiling]:
        frames, rows, columns = self.grid
        margins = self.margins(call)
        pairs, rest = divmod(call.seqlen_k - call.seqlen_q, 2 * rows * columns)
        if pairs < 0 or rest:
            raise ValueError(
                f"The keys must be whole pairs of cached frames, of {2 * rows * columns} tokens "
                f"each, and then those of the {call.seqlen_q} queries, not {call.seqlen_k} in all."
            )

        def of(frames: int) -> Tiling:
            if not self.windowed:
                return tiling((frames, rows, columns), self.tile, _WINDOW, *margins)
            return tiling((1, 1, frames * rows * columns), (1, 1, _WINDOW), _WINDOW, *margins)

        return of(frames), of(frames + 2 * pairs)

    def choose(
        self, tiles: Tiles, call: AttentionInputs, heads: slice, helpers: ModuleType
    ) -> Tensor:
        pairs, rows, columns = tile_counts(self.grid, self.tile)
        windows = rows * columns
        scores = tiles.scores(call, helpers)[:, :, : tiles.queries.visual, : tiles.keys.visual]
        far = self._far(rows, columns, scores.device).repeat(pairs, scores.shape[3] // windows)
        shares = scores.masked_fill(far, -torch.inf).softmax(3).nan_to_num_()
        shares = shares.view(*scores.shape[:2], pairs, -1)
        ratio = self.ratio or 2 * _PUBLISHED_FRAME / (self.grid[1] * self.grid[2])
        budget = max(1, math.floor(round(ratio * windows**2, 6)) - 1)
        if budget >= shares.shape[3]:
            return ~far[None, None]
        # One row is too long for `keep_highest`, which gives each to a single warp.
        first_out = shares.topk(budget + 1, sorted=False).values.amin(3, keepdim=True)
        return (shares > first_out).view(scores.shape)

    def _far(self, rows: int, columns: int, device: torch.device) -> Tensor:
        """[windows, windows] of one pair of frames: those outside each other's box."""
        numbers = torch.arange(rows * columns, device=device)
        places = torch.stack([numbers // columns, numbers % columns])
        within = places[:, None] - places[:, :, None] + self.local_range // 2
        return ((within < 0) | (within >= self.local_range)).any(0)

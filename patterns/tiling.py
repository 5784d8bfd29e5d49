"""Bring visual tokens from raster order into the order of their tiles, and back."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..core.blocks import cdiv
from ..core.device import upload

Triple = tuple[int, int, int]


@dataclass(frozen=True)
class Tiling:
    """Each tile takes as few whole blocks as hold its tokens, which come first in them.

    The tiles are in raster order. The tokens before the grid follow them, then those after it.
    """

    block: int
    #: How many blocks the visual tokens take.
    visual: int
    #: Whether every token is in its slot already, and no slot is empty.
    in_order: bool
    sources: Tensor  # [slots]: the token in each slot; 0 in an empty one
    slots: Tensor  # [tokens]: the slot of each token
    empty: Tensor  # the empty slots
    sizes: Tensor  # [blocks]: the tokens in each block
    places: Tensor  # [3, visual]: the frame, row and column of each block's tile, in tiles

    def to(self, device: torch.device) -> "Tiling":
        names = ("sources", "slots", "empty", "sizes", "places")
        moved: dict[str, Any] = {name: upload(getattr(self, name), device) for name in names}
        return replace(self, **moved)

    def tiled(self, x: Tensor) -> Tensor:
        """[batch, heads, tokens, dim] to [batch, heads, slots, dim], with zeros in empty slots."""
        if self.in_order:
            return x
        out = x.new_empty((*x.shape[:2], len(self.sources), x.shape[3]))
        copy_rows(x, self.sources, out)
        if len(self.empty):
            wide = out.view(torch.complex128) if _is_wide(out) and not out.requires_grad else out
            wide.index_fill_(2, self.empty, 0)
        return out

    def key_mask(self, mask: Tensor | None) -> Tensor | None:
        """A mask of keys alone, in the order of the slots, that also hides the empty ones."""
        if mask is not None:
            hidden = False if mask.dtype == torch.bool else -torch.inf
            return mask.index_select(3, self.sources).index_fill_(3, self.empty, hidden)
        if not len(self.empty):
            return None
        everything = self.sources.new_ones((1, 1, 1, len(self.sources)), dtype=torch.bool)
        return everything.index_fill_(3, self.empty, False)


def tile_counts(grid: Triple, tile: Triple) -> Triple:
    return cdiv(grid[0], tile[0]), cdiv(grid[1], tile[1]), cdiv(grid[2], tile[2])


@functools.lru_cache(maxsize=16)
def tiling(grid: Triple, tile: Triple, block: int, before: int = 0, after: int = 0) -> Tiling:
    """It is kept on the CPU: under ComfyUI, no GPU memory may outlive a transformer block."""
    with torch.inference_mode(False), torch.device("cpu"):
        counts = tile_counts(grid, tile)
        tiles = math.prod(counts)
        t, h, w = (torch.arange(length) // side for length, side in zip(grid, tile, strict=True))
        owners = ((t[:, None, None] * counts[1] + h[:, None]) * counts[2] + w).flatten()
        owners = torch.cat([torch.full((before,), tiles), owners, torch.full((after,), tiles + 1)])
        members = owners.bincount(minlength=tiles + 2)
        blocks = (members + block - 1) // block
        spare = blocks * block - members
        by_owner = owners.argsort(stable=True)
        tokens = torch.arange(len(owners))
        slots = torch.empty_like(tokens)
        slots[by_owner] = tokens + (spare.cumsum(0) - spare)[owners[by_owner]]
        sources = torch.full((int(blocks.sum()) * block,), -1).scatter_(0, slots, tokens)
        places = torch.cartesian_prod(*map(torch.arange, counts))
        places = places.repeat_interleave(blocks[:tiles], 0)
        return Tiling(
            block,
            visual=len(places),
            in_order=torch.equal(sources, tokens),
            sources=sources.clamp_min(0),
            slots=slots,
            empty=(sources < 0).nonzero().flatten(),
            sizes=(sources >= 0).view(-1, block).sum(1),
            places=places.T.contiguous(),
        )


def copy_rows(x: Tensor, rows: Tensor, out: Tensor) -> None:
    """`out[:] = x[:, :, rows]`, in one pass."""
    if torch.is_grad_enabled() and (x.requires_grad or out.requires_grad):
        out.copy_(x.index_select(2, rows))
        return
    # A thread moves one element, so only elements of 16 bytes use a GPU's whole bandwidth.
    if _is_wide(x) and _is_wide(out):
        x, out = x.view(torch.complex128), out.view(torch.complex128)
    torch.index_select(x, 2, rows, out=out)


def _is_wide(x: Tensor) -> bool:
    lengths = (x.shape[3], x.storage_offset(), *x.stride()[:3])
    return (
        x.device.type in ("cpu", "cuda")
        and x.stride(3) == 1
        and x.data_ptr() % 16 == 0
        and all(length * x.element_size() % 16 == 0 for length in lengths)
    )

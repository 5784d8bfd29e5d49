"""Tile configs of the Triton kernel, by architecture and head dim."""

import math
from dataclasses import dataclass, replace

from .operands import padded_dim

#: A pattern's blocks must be made of whole tiles, and no tile shrinks below these sides.
MIN_BLOCK_M, MIN_BLOCK_N = 64, 32


@dataclass(frozen=True)
class Tile:
    block_m: int
    block_n: int
    warps: int
    stages: int

    def within(self, block_size: tuple[int, int] | None) -> "Tile":
        """This tile, shrunk until its sides divide the block's."""
        tile = self
        if block_size and block_size[0] % tile.block_m:
            tile = replace(tile, block_m=MIN_BLOCK_M, warps=4)
        if block_size:
            tile = replace(tile, block_n=math.gcd(block_size[1], tile.block_n))
        return tile

    def with_room_for_a_mask(self) -> "Tile":
        """A narrower tile, which leaves registers for a mask with an entry for every score."""
        return replace(self, block_n=max(32, self.block_n // 2))


@dataclass(frozen=True)
class ArchConfigs:
    shared_memory: int  # bytes that one thread block may use
    half: dict[int, Tile]  # by padded head dim
    int8: dict[int, Tile]  # only where 8 bits pay
    #: Whether 8 bits still pay when a pattern's blocks have fewer keys than the tile.
    narrow_int8: bool = True
    #: In 16 bits, tiles of padded blocks are cut in this many pieces, and empty ones are skipped.
    #: GeForce cards lack the registers for it.
    pieces: int = 1

    def with_a_stage_less(self, dim: int, int8: bool) -> "ArchConfigs | None":
        """These settings, with one entry using less shared memory. None if it has one stage."""
        tiles, head_dim = self.int8 if int8 else self.half, padded_dim(dim)
        if tiles[head_dim].stages == 1:
            return None
        tiles = {**tiles, head_dim: replace(tiles[head_dim], stages=tiles[head_dim].stages - 1)}
        return replace(self, int8=tiles) if int8 else replace(self, half=tiles)


# GeForce cards multiply INT8 four times as fast as they do fp16 with fp32 sums, and twice as fast
# as FP8 with fp32 sums (which sm86 lacks), so both products run in INT8 on all of them.
# Before sm90, Triton keeps the weights in registers only if a tile is at least as high as it and
# the head dim are wide.
_GEFORCE = ArchConfigs(
    101_376,
    {64: Tile(128, 64, 4, 3), 128: Tile(128, 64, 8, 3), 256: Tile(64, 32, 8, 2)},
    {64: Tile(128, 128, 8, 3), 128: Tile(128, 64, 8, 3)},
)
_RDNA3 = ArchConfigs(
    65_536, {64: Tile(64, 32, 4, 1), 128: Tile(64, 32, 4, 1), 256: Tile(64, 16, 4, 1)}, {}
)

CONFIGS = {
    "sm80": replace(_GEFORCE, shared_memory=166_912),
    "sm86": _GEFORCE,
    "sm89": _GEFORCE,
    "sm90": ArchConfigs(
        232_448,
        {64: Tile(128, 64, 4, 3), 128: Tile(128, 128, 8, 3), 256: Tile(128, 64, 8, 2)},
        {64: Tile(64, 128, 4, 3), 128: Tile(64, 128, 4, 3)},
        narrow_int8=False,
        pieces=4,
    ),
    # Triton does not use sm100's newest tensor-core instructions for INT8, so 16 bits are faster.
    "sm100": ArchConfigs(
        232_448, {64: Tile(128, 64, 4, 3), 128: Tile(128, 64, 8, 3), 256: Tile(128, 32, 8, 2)}, {}
    ),
    # With three stages, sm120's compiler spills registers at head dim 128.
    "sm120": replace(_GEFORCE, int8={**_GEFORCE.int8, 128: Tile(128, 64, 8, 4)}),
    # RDNA3 multiplies INT8 no faster than fp16.
    "gfx1100": _RDNA3,
    # RDNA4 multiplies it twice as fast.
    "gfx1201": replace(_RDNA3, int8={64: Tile(64, 32, 4, 1), 128: Tile(64, 32, 4, 1)}),
    "gfx942": ArchConfigs(
        65_536,
        {64: Tile(128, 64, 4, 1), 128: Tile(128, 64, 4, 1), 256: Tile(64, 32, 4, 1)},
        {64: Tile(128, 64, 4, 1), 128: Tile(128, 64, 4, 1)},
    ),
}


def configs_for(arch: str) -> ArchConfigs | None:
    """The settings for `arch` or for its nearest relative; None if it lacks the matrix units."""
    if arch in CONFIGS:
        return CONFIGS[arch]
    if arch.startswith("sm") and int(arch[2:]) >= 80:
        sm = int(arch[2:])
        return CONFIGS["sm120" if sm >= 120 else "sm100" if sm >= 100 else "sm86"]
    if arch.startswith(("gfx11", "gfx12")):
        return CONFIGS["gfx1100" if arch.startswith("gfx11") else "gfx1201"]
    if arch.startswith(("gfx90a", "gfx94", "gfx95")):
        return CONFIGS["gfx942"]
    return None

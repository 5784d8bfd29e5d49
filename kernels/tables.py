"""Launch settings of the portable kernel, by architecture and head dim."""

from dataclasses import dataclass, replace

MAX_DIM = 256
#: A pattern's blocks must be made of whole tiles, and no tile shrinks below this side.
BLOCK_STEP = 64
#: The Hopper kernel has one tile, this wide and high, and takes head dims up to the same number.
HOPPER_TILE = 128


@dataclass(frozen=True)
class Tile:
    queries: int
    keys: int
    warps: int
    stages: int

    def within(self, block_size: tuple[int, int] | None) -> "Tile":
        """This tile, shrunk until its sides divide the block's."""
        tile = self
        if block_size and block_size[0] % tile.queries:
            tile = replace(tile, queries=BLOCK_STEP, warps=4)
        if block_size and block_size[1] % tile.keys:
            tile = replace(tile, keys=BLOCK_STEP)
        return tile

    def with_room_for_a_mask(self) -> "Tile":
        """A narrower tile, which leaves registers for a mask with an entry for every score."""
        return replace(self, keys=max(32, self.keys // 2))


@dataclass(frozen=True)
class Architecture:
    shared_memory: int  # bytes that one thread block may use
    sixteen_bit: dict[int, Tile]  # by padded head dim
    eight_bit: dict[int, Tile]  # only where 8 bits pay
    #: Whether 8 bits still pay when a pattern's blocks have fewer keys than the tile.
    narrow_eight_bit: bool = True

    def with_a_stage_less(self, dim: int, eight_bit: bool) -> "Architecture | None":
        """These settings, with one entry using less shared memory. None if it has one stage."""
        tiles, width = self.eight_bit if eight_bit else self.sixteen_bit, padded_dim(dim)
        if tiles[width].stages == 1:
            return None
        tiles = {**tiles, width: replace(tiles[width], stages=tiles[width].stages - 1)}
        return replace(self, eight_bit=tiles) if eight_bit else replace(self, sixteen_bit=tiles)


# GeForce cards multiply INT8 four times as fast as they do fp16 with fp32 sums, and twice as fast
# as FP8 with fp32 sums (which sm86 lacks), so both products run in INT8 on all of them.
# Before sm90, Triton keeps the weights in registers only if a tile is at least as high as it and
# the head dim are wide.
_GEFORCE = Architecture(
    101_376,
    {64: Tile(128, 64, 4, 3), 128: Tile(128, 64, 8, 3), 256: Tile(64, 32, 8, 2)},
    {64: Tile(128, 128, 8, 3), 128: Tile(128, 64, 8, 3)},
)

ARCHITECTURES = {
    "sm80": replace(_GEFORCE, shared_memory=166_912),
    "sm86": _GEFORCE,
    "sm89": _GEFORCE,
    "sm90": Architecture(
        232_448,
        {64: Tile(128, 64, 4, 3), 128: Tile(128, 128, 8, 3), 256: Tile(128, 64, 8, 2)},
        {64: Tile(64, 128, 4, 3), 128: Tile(64, 128, 4, 3)},
        narrow_eight_bit=False,
    ),
    # Triton does not use sm100's newest tensor-core instructions for INT8, so 16 bits are faster.
    "sm100": Architecture(
        232_448, {64: Tile(128, 64, 4, 3), 128: Tile(128, 64, 8, 3), 256: Tile(128, 32, 8, 2)}, {}
    ),
    # With three stages, sm120's compiler spills registers at head dim 128.
    "sm120": replace(_GEFORCE, eight_bit={**_GEFORCE.eight_bit, 128: Tile(128, 64, 8, 4)}),
    # RDNA3 multiplies INT8 no faster than fp16.
    "gfx1100": Architecture(
        65_536, {64: Tile(64, 32, 4, 1), 128: Tile(64, 32, 4, 1), 256: Tile(64, 16, 4, 1)}, {}
    ),
    "gfx942": Architecture(
        65_536,
        {64: Tile(128, 64, 4, 1), 128: Tile(128, 64, 4, 1), 256: Tile(64, 32, 4, 1)},
        {64: Tile(128, 64, 4, 1), 128: Tile(128, 64, 4, 1)},
    ),
}


def architecture(arch: str) -> Architecture | None:
    """The settings for `arch` or for its nearest relative; None if it lacks the matrix units."""
    if arch in ARCHITECTURES:
        return ARCHITECTURES[arch]
    if arch.startswith("sm") and int(arch[2:]) >= 80:
        return ARCHITECTURES["sm100" if 100 <= int(arch[2:]) < 120 else "sm86"]
    if arch.startswith(("gfx11", "gfx12")):
        return ARCHITECTURES["gfx1100"]
    if arch.startswith(("gfx90a", "gfx94", "gfx95")):
        return ARCHITECTURES["gfx942"]
    return None


def padded_dim(dim: int) -> int:
    return max(64, 1 << (dim - 1).bit_length())

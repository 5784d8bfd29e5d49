"""Arguments that several patterns take."""

import math
from numbers import Integral, Real


def check_density(density: float) -> None:
    if isinstance(density, bool) or not isinstance(density, Real) or not 0 < density <= 1:
        raise ValueError(f"density must be above 0 and at most 1, not {density!r}.")


def blocks_to_keep(density: float, blocks: int) -> int:
    # Rounding first keeps 0.07 * 100 from counting as more than 7.
    return max(1, math.ceil(round(density * blocks, 6)))


def checked_block_size(size: object) -> tuple[int, int]:
    if (
        not isinstance(size, tuple | list)
        or len(size) != 2
        or not all(isinstance(side, Integral) and int(side) > 0 for side in size)
    ):
        raise ValueError(f"block_size must be two positive integers (queries, keys), not {size!r}.")
    return int(size[0]), int(size[1])

"""Arguments that several patterns take."""

import math
from numbers import Integral, Real


def check_density(density: float, name: str = "density") -> None:
    if not is_number(density, 0, 1) or density == 0:
        raise ValueError(f"{name} must be above 0 and at most 1, not {density!r}.")


def blocks_to_keep(density: float, blocks: int) -> int:
    # Rounding first keeps 0.07 * 100 from counting as more than 7.
    return max(1, math.ceil(round(density * blocks, 6)))


def blocks_within(density: float, blocks: int) -> int:
    """`blocks_to_keep` for the methods that round down."""
    return max(1, math.floor(round(density * blocks, 6)))


def checked_block_size(size: object) -> tuple[int, int]:
    if (
        not isinstance(size, tuple | list)
        or len(size) != 2
        or not all(isinstance(side, Integral) and int(side) > 0 for side in size)
    ):
        raise ValueError(f"block_size must be two positive integers (queries, keys), not {size!r}.")
    return int(size[0]), int(size[1])


def checked_triple(name: str, value: object) -> tuple[int, int, int]:
    if (
        not isinstance(value, tuple | list)
        or len(value) != 3
        or not all(is_count(side, least=1) for side in value)
    ):
        raise ValueError(
            f"{name} must be three positive integers (frames, rows, columns), not {value!r}."
        )
    return int(value[0]), int(value[1]), int(value[2])


def check_heads(pattern: object, heads: int) -> None:
    """A pattern with settings for each query head says how many in its `heads`."""
    if (own := getattr(pattern, "heads", None)) not in (None, heads):
        raise ValueError(f"This {type(pattern).__name__} is set for {own} heads, not {heads}.")


def check_count(name: str, value: object, least: int) -> None:
    if not is_count(value, least):
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")


def is_count(value: object, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def is_number(value: object, lowest: float, highest: float) -> bool:
    return (
        isinstance(value, Real)
        and not isinstance(value, bool)
        and lowest <= float(value) <= highest
    )

"""Arguments that several patterns take."""

import math
import reprlib
from numbers import Integral, Real
from typing import Any

import numpy as np

#: No side of a grid, tile or block, and no count of frames, may be larger.
LARGEST = 1 << 24


def checked_density(density: float, name: str = "density") -> float:
    if not is_number(density, 0, 1) or density == 0:
        raise ValueError(f"{name} must be above 0 and at most 1, not {density!r}.")
    return as_float(density)


def as_float(number: float) -> float:
    """NumPy's float32(0.2) is 0.2 as it prints, where `float` would make it a little more."""
    return float(str(number) if isinstance(number, np.floating) else number)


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
        or not all(is_count(side, least=1) for side in size)
    ):
        raise ValueError(f"block_size must be two positive integers (queries, keys), not {size!r}.")
    _check_limit("block_size", *size)
    return int(size[0]), int(size[1])


def checked_triple(name: str, value: object, limited: bool = True) -> tuple[int, int, int]:
    if (
        not isinstance(value, tuple | list)
        or len(value) != 3
        or not all(is_count(side, least=1) for side in value)
    ):
        raise ValueError(
            f"{name} must be three positive integers (frames, rows, columns), not {value!r}."
        )
    if limited:
        _check_limit(name, *value)
    return int(value[0]), int(value[1]), int(value[2])


def check_heads(pattern: object, heads: int) -> None:
    """A pattern with settings for each query head says how many in its `heads`."""
    if (own := getattr(pattern, "heads", None)) not in (None, heads):
        raise ValueError(f"This {type(pattern).__name__} is set for {own} heads, not {heads}.")


def check_count(name: str, value: int, least: int) -> None:
    if not is_count(value, least):
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
    _check_limit(name, value)


def _check_limit(name: str, *values: int) -> None:
    if (largest := max(values)) > LARGEST:
        raise ValueError(f"{name} is limited to {LARGEST:,}, not {reprlib.repr(largest)}.")


def is_count(value: object, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def is_number(value: object, lowest: float, highest: float) -> bool:
    """A huge integer is compared as it is, since it has no float."""
    number: Any = value
    return isinstance(value, Real) and not isinstance(value, bool) and lowest <= number <= highest

"""Share an error budget among heads."""

from bisect import bisect_left
from collections.abc import Sequence

#: The densities that a head can have.
LADDER = (*(step / 100 for step in (*range(4, 40), *range(40, 92, 2))), 1.0)
#: A head with this much error is like noise, whose error falls far more slowly than `falloff`.
_NOISE_LIKE = 0.6


def falloff(density: float) -> float:
    """How a head's error falls as it gets more blocks: its error is this times its sensitivity.

    It only steers: a poor fit costs another try, and never the ceiling.
    """
    return float((1 - density) ** 1.5 * density**-0.3)


_RISING = [-falloff(density) for density in LADDER]


def sensitivity_of(error: float, density: float) -> float:
    return error / falloff(density) * (5 if error > _NOISE_LIKE else 1)


def density_for(sensitivity: float, error: float) -> float:
    """The lowest density at which a head is expected to stay within `error`."""
    return LADDER[bisect_left(_RISING, -error / max(sensitivity, 1e-9))]


def allocate(sensitivity: Sequence[float], total: float, most: float) -> list[float]:
    """Densities whose expected errors sum to `total` or less, with none above `most`.

    Sensitive heads gain less from each block, so they get a larger share of the error. Heads that
    cannot use all of their share come first, and leave the rest to the others.
    """
    densities = [1.0] * len(sensitivity)
    weights = [each**0.5 + 1e-9 for each in sensitivity]
    weight_left = sum(weights)
    limits = [min(most, each * -_RISING[0]) for each in sensitivity]
    for head in sorted(range(len(sensitivity)), key=lambda head: limits[head] / weights[head]):
        share = max(0.0, total) * weights[head] / weight_left
        densities[head] = density_for(sensitivity[head], min(share, most))
        total -= sensitivity[head] * falloff(densities[head])
        weight_left -= weights[head]
    return densities

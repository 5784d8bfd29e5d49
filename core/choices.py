"""The values of the `backend` and `quality` dropdowns."""

from enum import Enum, IntEnum
from typing import TypeVar


class Choice(Enum):
    """What the user picks as `backend`. Saved workflows hold these strings."""

    AUTO = "Auto"
    SPARGE = "Sparge"
    TRITON = "Triton-sparse"
    SAGE = "Sage"
    FLASH = "Flash"
    KITCHEN = "Kitchen"
    PYTORCH = "PyTorch"


class Precision(IntEnum):
    """A kernel's arithmetic, from the coarsest up."""

    FP4 = 0
    FP8 = 1
    INT8 = 2
    #: float32 inputs, rounded to bfloat16.
    BF16 = 3
    #: That of the inputs' own dtype.
    FULL = 4


_LEVELS = {
    "exact": (0.0, Precision.FULL),
    "high": (0.02, Precision.INT8),
    "balanced": (0.05, Precision.FP8),
    "fast": (0.10, Precision.FP4),
    "fastest": (0.20, Precision.FP4),
}


class Quality(Enum):
    """How much error a call may trade for speed."""

    EXACT = "exact"
    HIGH = "high"
    BALANCED = "balanced"
    FAST = "fast"
    FASTEST = "fastest"

    @property
    def ceiling(self) -> float:
        """Relative L2 error allowed beyond the rounding of the input dtype."""
        return _LEVELS[self.value][0]

    @property
    def early_ceiling(self) -> float:
        """For a sparse call in the first steps, where the same error costs a render far more."""
        return round(0.4 * self.ceiling, 3)

    @property
    def precision(self) -> Precision:
        """The coarsest arithmetic that can stay under the ceiling."""
        return _LEVELS[self.value][1]


_Option = TypeVar("_Option", Choice, Quality)


def parse(kind: type[_Option], name: object) -> _Option:
    """Look up a name in any letter case, with `-`, `_` and a space alike."""
    if isinstance(name, kind):
        return name
    if isinstance(name, str):
        wanted = name.strip().lower().replace("_", "-").replace(" ", "-")
        for option in kind:
            if option.value.lower() == wanted:
                return option
    what = "backend" if kind is Choice else "quality"
    listed = ", ".join(option.value for option in kind)
    raise ValueError(f"Unknown {what} {name!r}. Choose from: {listed}.")

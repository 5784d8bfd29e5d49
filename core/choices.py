"""The values of the `backend` and `quality` dropdowns."""

from enum import Enum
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


_CEILINGS = {"exact": 0.0, "high": 0.02, "balanced": 0.05, "fast": 0.10, "fastest": 0.20}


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
        return _CEILINGS[self.value]

    @property
    def head_ceiling(self) -> float:
        """The ceiling is on the mean over heads. No single one is accepted above this."""
        return 1.8 * self.ceiling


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

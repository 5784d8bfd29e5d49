"""Where the visual tokens lie in a call."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral


@dataclass(frozen=True)
class Layout:
    """In a self-attention call, tokens `start` to `stop` are the image or video being made.

    The others are text, audio or references. They are always dense: as queries they attend
    every key, and as keys every query attends them.
    """

    start: int
    stop: int
    #: Frames, rows and columns, if the visual tokens are in that raster order.
    grid: tuple[int, int, int] | None = None

    def __post_init__(self) -> None:
        numbers = (self.start, self.stop, *(self.grid if isinstance(self.grid, Sequence) else ()))
        if not all(isinstance(x, Integral) and not isinstance(x, bool) for x in numbers):
            raise ValueError(f"A layout takes whole numbers of tokens, not {self!r}.")
        if self.grid is not None and len(numbers) != 5:
            raise ValueError(f"A layout's grid is frames, rows and columns, not {self.grid!r}.")
        if not 0 <= self.start <= self.stop:
            raise ValueError(f"A layout needs 0 <= start <= stop, not {self.start}, {self.stop}.")
        for name in ("start", "stop"):  # NumPy's integers would spread into the report
            object.__setattr__(self, name, int(getattr(self, name)))

    @property
    def tokens(self) -> int:
        return self.stop - self.start


#: For a call with no visual tokens on one side, such as one of audio or of text alone.
NO_VISUAL_TOKENS = Layout(0, 0)

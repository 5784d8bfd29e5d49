"""Where the visual tokens lie in a call."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from numbers import Integral

#: The first of some tokens, and the one after their last.
Span = tuple[int, int]


@dataclass(frozen=True)
class Layout:
    """Tokens `start` to `stop` are the image or video being made.

    Those that are neither these nor `references` are text or audio. They are always dense: as
    queries they attend every key, and as keys every query attends them.
    """

    start: int
    stop: int
    #: Frames, rows and columns, if the visual tokens are in that raster order.
    grid: tuple[int, int, int] | None = None
    #: Other visual tokens: reference images and videos, guides and poses. The error budget may make
    #: them sparse. Under a density or a pattern they are dense.
    references: tuple[Span, ...] = ()
    #: The layout of the keys, if they are not the queries' own tokens, as with a KV cache. Only the
    #: error budget may make such a call sparse.
    keys: "Layout | None" = None

    def __post_init__(self) -> None:
        numbers = (self.start, self.stop, *(self.grid if isinstance(self.grid, Sequence) else ()))
        if not all(map(_is_whole, numbers)):
            raise ValueError(f"A layout takes whole numbers of tokens, not {self!r}.")
        if self.grid is not None and len(numbers) != 5:
            raise ValueError(f"A layout's grid is frames, rows and columns, not {self.grid!r}.")
        if not 0 <= self.start <= self.stop:
            raise ValueError(f"A layout needs 0 <= start <= stop, not {self.start}, {self.stop}.")
        if not (isinstance(self.references, Sequence) and all(map(_is_span, self.references))):
            raise ValueError(
                f"A layout's references are pairs of 0 <= start <= stop, not {self.references!r}."
            )
        if self.keys is not None and not (isinstance(self.keys, Layout) and not self.keys.keys):
            raise ValueError(f"A layout's keys must be a Layout(start, stop), not {self.keys!r}.")
        for name in ("start", "stop"):  # NumPy's integers would spread into the report
            object.__setattr__(self, name, int(getattr(self, name)))
        references = sorted((int(start), int(stop)) for start, stop in self.references)
        object.__setattr__(self, "references", tuple(x for x in references if x[0] < x[1]))
        runs = sorted([(self.start, self.stop), *self.references])
        if self.tokens and any(one[1] > other[0] for one, other in pairwise(runs)):
            raise ValueError(f"A layout's references overlap each other or its tokens: {self!r}.")

    @property
    def tokens(self) -> int:
        return self.stop - self.start

    @property
    def spans(self) -> tuple[Span, ...]:
        """All that may be sparse, in order. Neighbours are joined."""
        spans: list[Span] = []
        for start, stop in sorted([(self.start, self.stop), *self.references]):
            spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, stop))
        return tuple(spans)

    @property
    def sparse_tokens(self) -> int:
        return sum(stop - start for start, stop in self.spans)

    @property
    def of_keys(self) -> "Layout":
        return self.keys or self

    def with_dense_references(self) -> "Layout":
        return replace(self, references=(), keys=self.keys and self.keys.with_dense_references())

    def for_patterns(self) -> "Layout":
        """What a density or a pattern may make sparse."""
        return NO_VISUAL_TOKENS if self.keys else self.with_dense_references()


def _is_whole(number: object) -> bool:
    return isinstance(number, Integral) and not isinstance(number, bool)


def _is_span(span: object) -> bool:
    is_pair = isinstance(span, Sequence) and len(span) == 2 and all(map(_is_whole, span))
    return is_pair and 0 <= span[0] <= span[1]  # type: ignore[index]


#: For a call with no visual tokens on one side, such as one of audio or of text alone.
NO_VISUAL_TOKENS = Layout(0, 0)

"""How a caller wants a call served."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from torch import Tensor

from ..core.choices import Choice
from ..core.inputs import AttentionInputs
from .deferred import Deferred
from .report import Report

HOST = "ComfyUI's own function"
PERMUTATION_LIFETIME = 4

#: Told how many of how many backends have been timed.
Progress = Callable[[int, int], None]


class Watch(Enum):
    """Whose results are compared with exact attention. A comparison waits for the GPU."""

    NONE = auto()
    OPTIONAL_PACKAGES = auto()
    ALL = auto()


@dataclass(frozen=True)
class Host:
    """The caller's own attention function, which serves what no backend does."""

    name: str
    #: Computes a dense call. It is used only for timing.
    run: Callable[[AttentionInputs], Tensor]
    #: Whether Auto may prefer it, which takes a function known to be exact.
    competes: bool


def _unseen() -> contextlib.AbstractContextManager[Progress]:
    return contextlib.nullcontext(lambda done, total: None)


@dataclass(frozen=True)
class DispatchContext:
    choice: Choice
    report: Report
    watch: Watch = Watch.NONE
    #: Whether the error budget may make a call with no pattern sparse.
    may_sparsify: bool = False
    host: Host | None = None
    #: Entered while backends are timed.
    measuring: Callable[[], contextlib.AbstractContextManager[Progress]] = _unseen
    #: How many calls of a layer one grouping of its tokens serves.
    permutation_lifetime: int = PERMUTATION_LIFETIME
    #: Where checks may be left unread, if the caller reads them and redoes what does not pass.
    later: list[Deferred] | None = None

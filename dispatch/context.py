"""What a caller's calls share, and the caller's own attention function."""

import contextlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from ..core.choices import Choice
from ..core.inputs import AttentionInputs
from ..report.records import HOST
from ..report.report import Report
from .health import BackendHealth

if TYPE_CHECKING:
    from .autotune import Route

#: Told how many of how many backends have been timed.
Progress = Callable[[int, int], None]


def without_progress() -> contextlib.AbstractContextManager[Progress]:
    return contextlib.nullcontext(lambda done, total: None)


@dataclass(frozen=True)
class Host:
    """The caller's own attention function, which computes what no backend does."""

    #: Tells it from the caller's other functions.
    name: str
    #: Computes a dense call, so that it can be timed.
    run: Callable[[AttentionInputs], Tensor]
    #: Whether it is known to be. Only then does it count for a call that must be exact.
    is_exact: bool
    #: How reports name it.
    title: str = HOST
    #: Entered while backends are timed.
    measuring: Callable[[], contextlib.AbstractContextManager[Progress]] = without_progress


@dataclass(frozen=True)
class DispatchContext:
    choice: Choice
    report: Report
    health: BackendHealth
    #: So that a class of calls keeps its order of backends for as long as the context lasts.
    routes: "dict[Hashable, Route]"

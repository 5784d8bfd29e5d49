"""How a caller wants a call dispatched, and what comes back."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from torch import Tensor

from ..core.choices import Choice
from ..core.inputs import AttentionInputs
from .estimator import ErrorEstimate
from .health import BackendHealth
from .report import Fallback, Report

HOST = "ComfyUI's own function"

#: Told how many of how many backends have been timed.
Progress = Callable[[int, int], None]
Measuring = Callable[[], contextlib.AbstractContextManager[Progress]]


class Verify(Enum):
    """Whose results are compared with exact attention."""

    NONE = auto()
    OPTIONAL_PACKAGES = auto()
    ALL = auto()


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
    measuring: Measuring = without_progress


@dataclass(frozen=True)
class DispatchContext:
    choice: Choice
    report: Report
    health: BackendHealth
    verify: Verify = Verify.NONE
    host: Host | None = None
    #: Whether the GPU may verify and repair the result by itself, so that the call need not wait.
    on_device: bool = False
    #: Picks the rows that are compared.
    seed: int = 0


@dataclass(frozen=True)
class Verdict:
    """What the GPU found in a result that it verified by itself."""

    #: Of the result that was returned.
    estimate: ErrorEstimate
    #: As in `DispatchResult`.
    density: float | None
    recomputed: float
    #: Whether the next such call should wait for its check, so that the cause can be found.
    is_suspect: bool


@dataclass(frozen=True)
class DispatchResult:
    #: None if the host must compute the call.
    out: Tensor | None
    label: str
    fallbacks: list[Fallback]
    estimate: ErrorEstimate | None = None
    #: The mean share of blocks computed. None if that depends on a mask or on the data.
    density: float | None = 1.0
    #: Why nothing was sparse, though the settings allow it.
    why_dense: str | None = None
    #: In place of `estimate`, one for each part that was verified on the device. Each waits for it.
    verdicts: tuple[Callable[[], Verdict], ...] = ()
    #: The share of the heads that was computed again, which comes on top of `density`.
    recomputed: float = 0.0

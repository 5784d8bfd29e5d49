"""Sort a run's calls by shape, and learn which sorts need not be dispatched again."""

import math
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..core.device import on_device
from ..core.inputs import AttentionInputs
from ..dispatch import autotune
from ..dispatch.context import HOST, DispatchContext
from ..dispatch.loop import DispatchResult
from ..dispatch.report import Report
from .hook import HookCall
from .passes import Spot
from .shortcut import Shortcut

Attention = Callable[..., Tensor]
#: ComfyUI's function, the shapes of q and of k, and what else sets calls apart.
Shape = tuple[Hashable, ...]

#: Serving any call costs an evaluation its checks and a wait: some milliseconds on a slow CPU.
#: A model that gains less than this is also bound by the CPU, where faster kernels gain nothing.
_WORTH_SERVING_SECONDS = 0.005


@dataclass(frozen=True)
class Arrival:
    """A call of the hook, as it came and as it was read."""

    func: Attention
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    options: dict[str, Any]
    shape: Shape
    hooked: HookCall
    timed: bool
    #: Whether its result is to be checked.
    due: bool
    #: None until it has been counted.
    spot: Spot | None


@dataclass(eq=False)
class Sort:
    """Calls of one shape. The seconds are for one call, by Auto's timings, where there are any."""

    work: int
    host_seconds: float | None
    own_seconds: float | None
    #: Whether they reach `min_tokens`, and whether each is checked and timed.
    is_long: bool
    is_timed: bool
    #: Whether Auto may leave them to ComfyUI's function, and whether they now go straight there.
    suits_host: bool = False
    is_handed_on: bool = False
    #: The way to the backend that serves them, and whether a layer has ruled that out.
    shortcut: Shortcut | None = None
    needs_dispatch: bool = False
    #: Whether each that was dispatched has been well within its limits.
    is_at_ease: bool = True
    #: How many are in the ledger, how the last was served, and how many have since gone that way.
    calls: int = 0
    last: DispatchResult = field(default=DispatchResult(None, HOST, []))
    repeats: int = 0
    why_dense: str | None = None

    @classmethod
    def of(
        cls, call: AttentionInputs, request: DispatchContext, is_long: bool, is_timed: bool
    ) -> "Sort":
        if not call.work:
            return cls(0, 0.0, 0.0, is_long, is_timed)
        with on_device(call.q.device):
            rates = autotune.route(call, request).rates
        seconds = {name: rate * call.work for name, rate in rates.items() if rate < math.inf}
        host = seconds.pop(HOST, None)
        return cls(call.work, host, min(seconds.values(), default=None), is_long, is_timed)

    def clear_the_way(
        self, arrival: Arrival, served: DispatchResult, to_host: bool, report: Report
    ) -> None:
        """Let the next calls go where this one went. `to_host` says that Auto may pick the host."""
        hooked, args, kwargs = arrival.hooked, arrival.args, arrival.kwargs
        is_plain = not self.needs_dispatch and served.density == 1
        self.suits_host = is_plain and to_host and hooked.may_approximate and not served.fallbacks
        self.is_handed_on = self.suits_host and served.out is None
        self.shortcut = None
        if is_plain and served.backend and Shortcut.suits(hooked, args, kwargs):
            self.shortcut = Shortcut(served.backend, hooked, args, kwargs, report)


def shape_of(func: Attention, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Shape:
    """Tells sorts of calls apart in a microsecond, before they are read."""
    q, k = args[:2] if len(args) > 1 else (args[0] if args else kwargs["q"], kwargs["k"])
    mask = args[4] if len(args) > 4 else kwargs.get("mask")
    return func, q.shape, k.shape, q.dtype, q.device, mask is None


def hand_on_if_little_is_gained(sorts: Collection[Sort], tries: int) -> None:
    """For the end of the first evaluation, whose `tries` show how many calls each sort has."""
    served = [sort for sort in sorts if not sort.is_handed_on]
    gain = 0.0
    for sort in served:
        if not sort.suits_host or sort.host_seconds is None or sort.own_seconds is None:
            return
        gain += sort.calls / tries * (sort.host_seconds - sort.own_seconds)
    if gain < _WORTH_SERVING_SECONDS:
        for sort in served:
            sort.is_handed_on, sort.last = True, DispatchResult(None, HOST, [])

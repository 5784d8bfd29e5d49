"""One sampling run of a patched model."""

import contextlib
import functools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ..core.call import Call
from ..core.choices import Choice
from ..core.device import on_device
from ..core.problem import one_line
from ..dispatch import auto, dispatcher, guard
from ..dispatch.memory import Memory
from ..dispatch.offer import Served
from ..dispatch.report import Fallback
from ..dispatch.request import HOST, ORDER_LIFETIME, Request, Watch
from .hook import HookCall, read_call
from .host import as_host, measuring
from .layouts import Layouts
from .ledger import Ledger, Sort
from .method import Method, Place
from .passes import Pass, Passes
from .policy import Policy
from .rota import Rota
from .schedule import Schedule
from .settings import Settings
from .shortcut import Shortcut
from .summary import summary

Attention = Callable[..., Tensor]

#: From this many tokens a check costs little beside the call, so each is checked and timed.
_ALWAYS_CHECKED_FROM = 8192
_log = logging.getLogger("attention_pilot")


@dataclass(frozen=True)
class Arrival:
    """A call of the hook, as it came and as it was read."""

    func: Attention
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    shape: Hashable
    hooked: HookCall
    timed: bool
    #: Whether its result is to be checked.
    due: bool


class Run:
    def __init__(
        self,
        settings: Settings,
        method: Method | None,
        schedule: Schedule,
        layouts: Layouts,
        previous: Any,
    ) -> None:
        """`previous` is the override that the model had before, if any."""
        self._policy = policy = Policy(settings, method)
        self._method, self._schedule, self._previous = method, schedule, previous
        self._layouts = layouts
        # The fewer the steps, the further the tokens move in each.
        self._lifetime = min(ORDER_LIFETIME, schedule.steps // 3)
        ceiling = None if policy.sets_sparsity else policy.quality.ceiling
        self._ledger = Ledger(policy.choice, policy.quality.value, ceiling, schedule.steps)
        self.report = self._ledger.report
        self._passes, self._rota = Passes(schedule), Rota(self.report)
        self._memories: defaultdict[Hashable, Memory] = defaultdict(Memory)
        #: Shapes on which the pack itself raised.
        self._given_up: dict[Hashable, Fallback] = {}

    def attend(self, func: Attention, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """Serve a call of ComfyUI's hook."""
        shape = _shape_of(func, args, kwargs)
        sort = self._ledger.sorts.get(shape)
        if sort is not None and sort.is_handed_on:
            sort.repeats += 1
            return func(*args, **kwargs)
        due = sort is None or sort.is_timed or self._rota.is_due(sort.last.label)
        if not due and sort and sort.shortcut:
            out = sort.shortcut.serve(args, kwargs)
            if out is not None:
                self._count(sort, kwargs.get("transformer_options") or {})
                sort.repeats += 1
                return out

        host = func if self._previous is None else functools.partial(self._previous, func)
        try:
            hooked = read_call(self._policy.quality, *args, **kwargs)
        except (ValueError, TypeError) as error:
            reason = f"cannot read the call ({str(error).rstrip('.')})"
            self.report.count(HOST, [Fallback(self._policy.choice.value, reason)])
            return host(*args, **kwargs)

        call = hooked.call
        is_large = min(call.queries, call.keys) >= _ALWAYS_CHECKED_FROM
        timed = (is_large or self._policy.may_ever_be_sparse(call)) and not call.is_captured
        measured = self.report.measuring_seconds
        clock = self._ledger.attention_clock
        with clock.timing(call.q.device) if timed else contextlib.nullcontext():
            out = self._guarded(Arrival(func, args, kwargs, shape, hooked, timed, due or timed))
            out = host(*args, **kwargs) if out is None else hooked.result(out)
        if timed:
            self._ledger.measuring_while_timed += self.report.measuring_seconds - measured
        return out

    def evaluate(self, compute: Callable[[], list[Tensor]], x: Tensor, repeatable: bool) -> Any:
        """Evaluate the model on `x`, for all its conditionings."""
        with self._ledger.model_clock.timing(x.device):
            return self._rota.evaluate(compute, repeatable)

    def close(self, finished: bool = True) -> dict[str, Any]:
        """The run's report."""
        warnings = list(self._method.notes) if self._method else []
        if self._previous is not None and self.report.calls.keys() - {HOST}:
            warnings.append(
                "An earlier node's attention override gets only the calls that fall back."
            )
        data = self._ledger.close(finished, warnings)
        return {**data, "summary": summary(data, self.report.summary())}

    def _guarded(self, arrival: Arrival) -> Tensor | None:
        """The last net: whatever goes wrong in the pack, ComfyUI's function finishes the render."""
        if (why := self._given_up.get(arrival.shape)) is None:
            try:
                return self._serve(arrival)
            except Exception as error:
                if guard.must_pass(error, "Attention Pilot", arrival.hooked.call.q.device):
                    raise
                _log.debug("Attention Pilot failed", exc_info=True)
                if guard.is_out_of_memory(error):
                    why = Fallback(self._policy.choice.value, "ran out of memory")
                else:
                    why = Fallback(self._policy.choice.value, f"raised {one_line(error)}")
                    self._given_up[arrival.shape] = why
        self.report.count(HOST, [why])
        return None

    def _serve(self, arrival: Arrival) -> Tensor | None:
        hooked, policy = arrival.hooked, self._policy
        call, options = hooked.call, arrival.kwargs.get("transformer_options") or {}
        if policy.may_ever_be_sparse(call):
            call = replace(call, layout=self._layouts.find(call, options))
        host = as_host(arrival.func, arrival.kwargs, is_next=self._previous is None)
        request = Request(
            policy.choice,
            self.report,
            host=host,
            measuring=measuring,
            order_lifetime=self._lifetime,
        )
        if (sort := self._ledger.sorts.get(arrival.shape)) is None:
            sort = self._ledger.sorts[arrival.shape] = _sort_of(call, request)
            sort.is_long, sort.is_timed = policy.is_long(call), arrival.timed
        this_pass, number, layer = self._count(sort, options)
        place = Place(this_pass.step, self._schedule.steps, layer, options)
        ruling = policy.rule(call, place, this_pass.may_be_sparse, hooked.may_approximate)

        watch = Watch.ALL if arrival.due else Watch.NONE
        later = self._rota.room_for_later()
        request = replace(request, watch=watch, may_thin=ruling.may_thin, later=later)
        memory = self._memories[sort, number, str(options.get("cond_or_uncond"))]
        served = dispatcher.attend(ruling.call, request, memory)
        if served.refined:
            self._rota.check_all_next()
        cell = (place.step, layer)
        self._ledger.add(served, sort, cell, ruling.why_dense or served.why_dense, arrival.timed)
        if later:
            record = functools.partial(self._ledger.add_reading, sort, cell, served.density)
            self._rota.expect(later, record if served.reading is None else None)
        sort.needs_dispatch |= arrival.timed or bool(memory.finer)
        self._clear_the_way(sort, served, arrival, host.competes)
        return served.out

    def _clear_the_way(self, sort: Sort, served: Served, arrival: Arrival, to_host: bool) -> None:
        """Let the next calls of a sort go where this one went, without being dispatched."""
        hooked, args, kwargs = arrival.hooked, arrival.args, arrival.kwargs
        sort.shortcut = None
        if sort.needs_dispatch or served.density != 1:
            return
        if served.backend and Shortcut.suits(hooked, args, kwargs):
            sort.shortcut = Shortcut(served.backend, hooked, args, kwargs, self.report)
        elif served.out is None and to_host and hooked.may_approximate:
            sort.is_handed_on = self._policy.choice is Choice.AUTO and not served.fallbacks

    def _count(self, sort: Sort, options: dict[str, Any]) -> tuple[Pass, int, int]:
        """A call's pass through the model, its number among those of its sort, and its layer."""
        this_pass = self._passes.current(options)
        number, layer = this_pass.number(sort), this_pass.block(options)
        if layer is None:
            layer = this_pass.number("long") if sort.is_long else number
        return this_pass, number, layer


def _shape_of(func: Attention, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """Tells sorts of calls apart in a microsecond, before they are read."""
    q, k = args[:2] if len(args) > 1 else (args[0] if args else kwargs["q"], kwargs["k"])
    mask = args[4] if len(args) > 4 else kwargs.get("mask")
    return func, q.shape, k.shape, q.dtype, q.device, mask is None


def _sort_of(call: Call, request: Request) -> Sort:
    if not call.work:
        return Sort(0, 0.0, 0.0)
    with on_device(call.q.device):
        rates = auto.route(call, request).rates
    seconds = {name: rate * call.work for name, rate in rates.items() if rate < math.inf}
    return Sort(call.work, seconds.pop(HOST, None), min(seconds.values(), default=None))

"""One sampling run of a patched model."""

import contextlib
import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..core.choices import Choice
from ..dispatch import dispatcher, guard
from ..dispatch.context import HOST, PERMUTATION_LIFETIME, DispatchContext, Watch
from ..dispatch.deferred import Glance
from ..dispatch.memory import Memory
from ..dispatch.report import Fallback
from .hook import read_call
from .host import as_host, measuring
from .layouts import Layouts
from .ledger import Ledger
from .method import Method, Place
from .passes import Passes
from .policy import OUTSIDE_THE_WINDOW, Policy
from .rota import Rota
from .schedule import Schedule
from .script import Script
from .settings import Settings
from .sorts import Arrival, Attention, Sort, hand_on_if_little_is_gained, shape_of
from .summary import summary

#: From this many tokens a check costs little beside the call, so each is checked and timed.
_ALWAYS_CHECKED_FROM = 8192
_log = logging.getLogger("attention_pilot")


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
        ceiling = None if policy.sets_sparsity else policy.quality.ceiling
        self._ledger = Ledger(policy.choice, policy.quality.value, ceiling, schedule.steps)
        self.report = self._ledger.report
        # The fewer the steps, the further the tokens move in each.
        lifetime = min(PERMUTATION_LIFETIME, schedule.steps // 3)
        self._request = DispatchContext(
            policy.choice, self.report, measuring=measuring, permutation_lifetime=lifetime
        )
        self._passes = Passes(schedule)
        self._script = Script(self._passes)
        self._rota = Rota(self.report, self._script)
        self._memories: defaultdict[Hashable, Memory] = defaultdict(Memory)
        self._awaits_sparsity, self._has_evaluated = policy.sets_sparsity, False
        #: If Auto serves nothing, the sorts by the shapes of q and k, which are quicker to tell.
        self._aside: dict[Hashable, Sort] = {}
        #: Shapes on which the pack itself raised.
        self._given_up: dict[Hashable, Fallback] = {}

    def attend(self, func: Attention, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """Serve a call of ComfyUI's hook."""
        aside, script = self._aside, self._script
        if aside and len(args) > 1 and (sort := aside.get((args[0].shape, args[1].shape))):
            sort.repeats += 1
            return func(*args, **kwargs)
        if (way := script.ways.get(script.at)) and (out := way.serve(args, kwargs)) is not None:
            script.at += 1
            return out

        shape = shape_of(func, args, kwargs)
        sort = self._ledger.sorts.get(shape)
        if sort is not None and sort.is_handed_on:
            sort.repeats += 1
            return func(*args, **kwargs)
        due = sort is None or sort.is_timed or script.is_due()
        options, spot = kwargs.get("transformer_options") or {}, None
        if sort and (shortcut := sort.shortcut):
            this_pass, number, layer = spot = script.count(sort, options)
            out = None
            if not due:
                out = shortcut.serve(args, kwargs)
            elif (later := self._rota.room_for_later()) is not None:
                glance = Glance(self._memory(sort, number, options), later, sort.is_at_ease)
                out = shortcut.serve(args, kwargs, glance)
                cell = (this_pass.step, layer)
                record = functools.partial(self._ledger.add_reading, sort, cell, 1.0)
                self._rota.expect(later, record)
            if out is not None:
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
        is_large = min(call.seqlen_q, call.seqlen_k) >= _ALWAYS_CHECKED_FROM
        timed = (is_large or self._policy.may_ever_be_sparse(call)) and not call.is_captured
        measured = self.report.measuring_seconds
        clock = self._ledger.attention_clock
        arrival = Arrival(func, args, kwargs, options, shape, hooked, timed, due or timed, spot)
        with clock.timing(call.q.device) if timed else contextlib.nullcontext():
            out = self._guarded(arrival)
            out = host(*args, **kwargs) if out is None else hooked.result(out)
        if timed:
            self._ledger.measuring_while_timed += self.report.measuring_seconds - measured
        return out

    def evaluate(
        self,
        compute: Callable[[], list[Tensor]],
        x: Tensor,
        repeatable: bool,
        sigmas: Tensor | None = None,
    ) -> Any:
        """Evaluate the model on `x`, for all its conditionings."""
        sorts = self._ledger.sorts
        if not all(sort.is_handed_on for sort in sorts.values()):
            self._passes.read_sigma(sigmas)
        with self._ledger.model_clock.timing(x.device):
            result = self._rota.evaluate(compute, repeatable)
        if not self._has_evaluated:
            self._has_evaluated = True
            self._ledger.count_repeats()
            hand_on_if_little_is_gained(sorts.values(), self._rota.evaluations)
            if all(sort.is_handed_on for sort in sorts.values()):
                self._aside = {(shape[1], shape[2]): sort for shape, sort in sorts.items()}
        if self._awaits_sparsity:
            self._warn_if_all_dense()
        return result

    def _warn_if_all_dense(self) -> None:
        """Once, as soon as it shows, since the summary comes only after a long render."""
        reasons = self._ledger.why_all_dense()
        self._awaits_sparsity = OUTSIDE_THE_WINDOW in reasons
        # Without a reason, a call went past the backends, and that has been told.
        if reasons and not self._awaits_sparsity and None not in reasons:
            told = "; ".join(sorted(map(str, reasons)))
            _log.warning("Attention Pilot: so far no call can be sparse (%s).", told)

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
                why = guard.fallback_for(self._policy.choice.value, error)
                if not guard.is_out_of_memory(error):
                    self._given_up[arrival.shape] = why
        self.report.count(HOST, [why])
        return None

    def _serve(self, arrival: Arrival) -> Tensor | None:
        hooked, policy = arrival.hooked, self._policy
        call, options = hooked.call, arrival.options
        if policy.may_ever_be_sparse(call):
            call = replace(call, layout=self._layouts.find(call, options))
        host = as_host(arrival.func, arrival.kwargs, is_next=self._previous is None)
        request = replace(self._request, host=host)
        if (sort := self._ledger.sorts.get(arrival.shape)) is None:
            sort = Sort.of(call, request, policy.is_long(call), arrival.timed)
            self._ledger.sorts[arrival.shape] = sort
        this_pass, number, layer = arrival.spot or self._script.count(sort, options)
        place = Place(this_pass.step, self._schedule.steps, layer, options)
        ruling = policy.rule(call, place, this_pass.may_be_sparse, hooked.may_approximate)

        watch = Watch.ALL if arrival.due else Watch.NONE
        later = self._rota.room_for_later()
        request = replace(request, watch=watch, may_sparsify=ruling.may_sparsify, later=later)
        memory = self._memory(sort, number, options)
        served = dispatcher.attend(ruling.call, request, memory)
        if served.refined:
            self._rota.check_all_next()
        cell = (place.step, layer)
        self._ledger.add(served, sort, cell, ruling.why_dense or served.why_dense, arrival.timed)
        if later:
            record = functools.partial(self._ledger.add_reading, sort, cell, served.density)
            self._rota.expect(later, record if served.estimate is None else None)
        sort.is_at_ease &= memory.is_at_ease
        sort.needs_dispatch |= arrival.timed or bool(memory.precision)
        sort.clear_the_way(
            arrival, served, host.competes and policy.choice is Choice.AUTO, self.report
        )
        return served.out

    def _memory(self, sort: Sort, number: int, options: dict[str, Any]) -> Memory:
        return self._memories[sort, number, str(options.get("cond_or_uncond"))]

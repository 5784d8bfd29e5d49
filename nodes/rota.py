"""Check an evaluation of the model at little cost, and redo it if any of it may be wrong.

Reading a check waits for the GPU, so most are read together when the evaluation ends. Even making
one costs too much for each of the hundred short calls of an image model, so the script picks few.
"""

import math
from collections.abc import Callable

from torch import Tensor

from ..dispatch.deferred import Check, Deferred
from ..dispatch.estimator import ErrorEstimate, checksum
from ..dispatch.guard import BAD_INPUTS, NOT_FINITE
from ..dispatch.report import Fallback, Report
from .script import Script

Record = Callable[[ErrorEstimate], None]


class Rota:
    def __init__(self, report: Report, script: Script) -> None:
        self._report, self._script = report, script
        #: How often the model has been computed. A redo counts.
        self.evaluations = 0
        #: Whether this evaluation can be redone. If not, every call is checked at once.
        self._may_skip = False
        self._unread: list[tuple[Deferred, Record | None]] = []
        self._check_next = False
        self._check_always = False

    def room_for_later(self) -> list[Deferred] | None:
        """A list for one call's unread checks, if this evaluation can be redone."""
        return [] if self._may_skip else None

    def expect(self, checks: list[Deferred], record: Record | None) -> None:
        """`record` gets the reading of the first, if the evaluation stands."""
        self._unread += [(each, None if i else record) for i, each in enumerate(checks)]

    def check_all_next(self) -> None:
        self._check_next = True

    def evaluate(self, compute: Callable[[], list[Tensor]], repeatable: bool) -> list[Tensor]:
        """`compute` evaluates the model. Unless that is repeatable, no check is put off."""
        set_aside, events = len(self._report.set_aside), self._report.events
        inputs_were_bad = BAD_INPUTS in events
        try:
            outs = self._once(compute, repeatable and not (self._check_next or self._check_always))
        finally:
            unread, self._unread = self._unread, []
        has_skipped = self._script.has_skipped
        sums = [checksum(x) for x in outs if has_skipped]
        # The checks are read first, while the GPU is still at work on the last layers.
        readings = [(each.check, each.read(), record) for each, record in unread]
        failed = [(check, reading) for check, reading, _ in readings if not check.passes(reading)]
        doubted = has_skipped and (
            len(self._report.set_aside) > set_aside or not all(map(math.isfinite, sums))
        )
        if not (doubted or failed):
            for _, reading, record in readings:
                if record is not None:
                    record(reading)
            return outs

        if BAD_INPUTS in events and not inputs_were_bad:  # an unchecked call may have spoiled them
            events.remove(BAD_INPUTS)
        self._report.note("One evaluation of the model was redone with every call checked.")
        is_first = self.evaluations == 1
        outs = self._once(compute, False)
        # New layers are taken on trust. One that is hard to quantise shows so again in the redo.
        is_explained = is_first and all(
            reading.usable and not check.memory.is_at_ease for check, reading in failed
        )
        self._check_always = len(self._report.set_aside) == set_aside and not is_explained
        if self._check_always and failed:
            self._blame(*failed[0])
        return outs

    def _blame(self, check: Check, reading: ErrorEstimate) -> None:
        """For a fault that did not recur. The redo has shown whether the inputs were sound."""
        if reading.exact_is_finite and not reading.finite and BAD_INPUTS not in self._report.events:
            self._report.put_aside(check.key, Fallback(check.title, NOT_FINITE))

    def _once(self, compute: Callable[[], list[Tensor]], may_skip: bool) -> list[Tensor]:
        self._may_skip, self._check_next = may_skip, False
        self.evaluations += 1
        try:
            with self._script.following(self.evaluations, may_skip):
                return compute()
        finally:
            self._may_skip = False

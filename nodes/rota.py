"""Check an evaluation of the model at little cost, and redo it if any of it may be wrong.

Reading a check waits for the GPU, so most are read together when the evaluation ends. Even making
one costs too much for each of the hundred short calls of an image model, so those take turns.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator

from torch import Tensor

from ..dispatch.deferred import Check, Deferred
from ..dispatch.guard import BAD_INPUTS, NOT_FINITE
from ..dispatch.report import Fallback, Report
from ..dispatch.sample import Reading, checksum

Record = Callable[[Reading], None]

#: Steps of this size spread the turns evenly, however few the evaluations.
_GOLDEN = 0.6180339887


class Rota:
    def __init__(self, report: Report) -> None:
        self._report = report
        #: How often the model has been computed. A redo counts.
        self.evaluations = 0
        #: Whether this evaluation can be redone. If not, every call is checked at once.
        self._may_skip = False
        #: Calls of each backend in the evaluation before, and its calls in this one, numbered.
        self._before: dict[str, int] = {}
        self._seen: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
        #: This passes zero at the call whose turn it is. Threads may share a count without a lock.
        self._since_turn = itertools.count()
        self._unread: list[tuple[Deferred, Record | None]] = []
        self._skipped = False
        self._check_next = False
        self._check_always = False

    def is_due(self, backend: str) -> bool:
        """Due are a backend's last call (a lasting fault shows there), and one other in turn."""
        is_last = next(self._seen[backend]) + 1 >= self._before.get(backend, 0)
        if next(self._since_turn) == 0 or is_last:
            return True
        self._skipped = True
        return False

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
        sums = [checksum(x) for x in outs if self._skipped]
        # The checks are read first, while the GPU is still at work on the last layers.
        readings = [(each.check, each.read(), record) for each, record in unread]
        failed = [(check, reading) for check, reading, _ in readings if not check.passes(reading)]
        doubted = self._skipped and (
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

    def _blame(self, check: Check, reading: Reading) -> None:
        """For a fault that did not recur. The redo has shown whether the inputs were sound."""
        if reading.exact_is_finite and not reading.finite and BAD_INPUTS not in self._report.events:
            self._report.put_aside(check.key, Fallback(check.title, NOT_FINITE))

    def _once(self, compute: Callable[[], list[Tensor]], may_skip: bool) -> list[Tensor]:
        self._before = {name: next(calls) for name, calls in self._seen.items() if may_skip}
        self._seen.clear()
        self._may_skip, self._skipped, self._check_next = may_skip, False, False
        self.evaluations += 1
        turn = int(self.evaluations * _GOLDEN % 1 * sum(self._before.values()))
        self._since_turn = itertools.count(-turn)
        try:
            return compute()
        finally:
            self._may_skip, self._before = False, {}

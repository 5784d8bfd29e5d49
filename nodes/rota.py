"""Check an evaluation of the model at little cost, and redo it if any of it may be wrong.

Reading a check waits for the GPU, so most are read together when the evaluation ends. Even making
one costs too much for each of the hundred short calls of an image model, so those take turns.
"""

import threading
from collections import Counter
from collections.abc import Callable

from torch import Tensor

from ..dispatch.deferred import Check, Deferred
from ..dispatch.guard import BAD_INPUTS, NOT_FINITE
from ..dispatch.report import Fallback, Report
from ..dispatch.sample import Reading

Record = Callable[[Reading], None]

#: Steps of this size spread the turns evenly, however few the evaluations.
_GOLDEN = 0.6180339887


class Rota:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._lock = threading.Lock()
        #: Calls of each backend in the evaluation before, and in this one. None: check every call.
        self._before: Counter[str] | None = None
        self._seen: Counter[str] = Counter()
        self._evaluations = 0
        #: Calls to go until the one whose turn it is.
        self._until_turn = 0
        self._unread: list[tuple[Deferred, Record | None]] = []
        self._skipped = False
        self._check_next = False
        self._check_always = False

    def is_due(self, backend: str) -> bool:
        """Due are a backend's last call (a lasting fault shows there), and one other in turn."""
        with self._lock:
            seen = self._seen[backend] = self._seen[backend] + 1
            if self._before is None:
                return True
            self._until_turn -= 1
            due = self._until_turn == -1 or seen >= self._before[backend]
            self._skipped |= not due
            return due

    def room_for_later(self) -> list[Deferred] | None:
        """A list for one call's unread checks, if this evaluation can be redone."""
        return None if self._before is None else []

    def expect(self, checks: list[Deferred], record: Record | None) -> None:
        """`record` gets the reading of the first, if the evaluation stands."""
        self._unread += [(each, None if i else record) for i, each in enumerate(checks)]

    def check_all_next(self) -> None:
        self._check_next = True

    def evaluate(self, compute: Callable[[], list[Tensor]], repeatable: bool) -> list[Tensor]:
        """`compute` evaluates the model. Unless that is repeatable, no check is put off."""
        set_aside, events = len(self._report.set_aside), self._report.events
        inputs_were_bad = BAD_INPUTS in events
        outs = self._once(compute, repeatable and not (self._check_next or self._check_always))
        finite = [x.isfinite().all() for x in outs if self._skipped]
        # The checks are read first, while the GPU is still at work on the last layers.
        readings = [(each.check, each.read(), record) for each, record in self._unread]
        failed = [(check, reading) for check, reading, _ in readings if not check.passes(reading)]
        doubted = self._skipped and (len(self._report.set_aside) > set_aside or not all(finite))
        if not (doubted or failed):
            for _, reading, record in readings:
                if record is not None:
                    record(reading)
            return outs

        if BAD_INPUTS in events and not inputs_were_bad:  # an unchecked call may have spoiled them
            events.remove(BAD_INPUTS)
        self._report.note("One evaluation of the model was redone with every call checked.")
        outs = self._once(compute, False)
        self._check_always = len(self._report.set_aside) == set_aside  # no culprit was found
        if self._check_always and failed:
            self._blame(*failed[0])
        return outs

    def _blame(self, check: Check, reading: Reading) -> None:
        """For a fault that did not recur. The redo has shown whether the inputs were sound."""
        if reading.exact_is_finite and not reading.finite and BAD_INPUTS not in self._report.events:
            self._report.put_aside(check.key, Fallback(check.title, NOT_FINITE))

    def _once(self, compute: Callable[[], list[Tensor]], may_skip: bool) -> list[Tensor]:
        self._before, self._seen = self._seen if may_skip else None, Counter()
        self._skipped = self._check_next = False
        self._unread = []
        self._evaluations += 1
        calls = self._before.total() if self._before else 0
        self._until_turn = int(self._evaluations * _GOLDEN % 1 * calls)
        try:
            return compute()
        finally:
            self._before = None

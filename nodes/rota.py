"""Check a few of the short calls, and redo an evaluation in which an unchecked one may be wrong.

A check waits for the GPU. That is nothing beside a video's attention, and too much for each of the
hundred short calls of an image model.
"""

import threading
from collections import Counter
from collections.abc import Callable, Hashable

from torch import Tensor

from ..dispatch.guard import BAD_INPUTS
from ..dispatch.report import Report


class Rota:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._lock = threading.Lock()
        #: Calls of each kind in the evaluation before, and in this one. None: check every call.
        self._before: Counter[Hashable] | None = None
        self._seen: Counter[Hashable] = Counter()
        self._evaluations = 0
        self._skipped = False
        self._check_next = False
        self._check_always = False

    def is_due(self, kind: Hashable) -> bool:
        """Due are new calls, each kind's last (a lasting fault shows there), and one in turn."""
        with self._lock:
            if self._before is None:
                self._seen[kind] += 1
                return True
            in_turn = self._seen.total() == self._evaluations % max(1, self._before.total())
            self._seen[kind] += 1
            due = in_turn or self._seen[kind] >= self._before[kind]
            self._skipped |= not due
            return due

    def check_all_next(self) -> None:
        self._check_next = True

    def evaluate(self, compute: Callable[[], list[Tensor]], repeatable: bool) -> list[Tensor]:
        """`compute` evaluates the model. If that cannot be repeated, every call is checked."""
        set_aside, events = len(self._report.set_aside), self._report.events
        inputs_were_bad = BAD_INPUTS in events
        outs = self._once(compute, repeatable and not (self._check_next or self._check_always))
        if not self._skipped:
            return outs
        if len(self._report.set_aside) == set_aside and all(x.isfinite().all() for x in outs):
            return outs
        if BAD_INPUTS in events and not inputs_were_bad:  # an unchecked call may have spoiled them
            events.remove(BAD_INPUTS)
        self._report.note("One evaluation of the model was redone with every call checked.")
        outs = self._once(compute, False)
        self._check_always = len(self._report.set_aside) == set_aside  # no culprit was found
        return outs

    def _once(self, compute: Callable[[], list[Tensor]], may_skip: bool) -> list[Tensor]:
        self._before, self._seen = self._seen if may_skip else None, Counter()
        self._skipped = self._check_next = False
        self._evaluations += 1
        try:
            return compute()
        finally:
            self._before = None

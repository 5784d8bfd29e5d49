"""Know from one evaluation of the model which call comes next in the following one.

That tells which short calls are due for a check. If all are short, it also lets the others go
straight to their kernels: looking up and counting each would add 2% to an image model's step.
"""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from .passes import Passes, Spot
from .shortcut import Shortcut
from .sorts import Sort

#: One evaluation in this many checks a call in turn, besides each backend's last.
_TURN_EVERY = 4
#: Steps of this size spread the turns evenly, however few they are.
_GOLDEN = 0.6180339887


class _Cue(NamedTuple):
    sort: Sort
    number: int
    layer: int


class Script:
    def __init__(self, passes: Passes) -> None:
        #: The place of the next call, and the shortcuts that calls may take uncounted, by place.
        #: Whoever takes one adds 1 to `at`. A shortcut refuses any call but the expected one.
        self.at = 0
        self.ways: dict[int, Shortcut] = {}
        #: Whether a call of this evaluation went unchecked.
        self.has_skipped = False
        self._passes, self._lock = passes, threading.Lock()
        self._before: list[_Cue] = []
        self._calls: list[_Cue] = []
        self._due: set[int] = set()
        #: The thread of the evaluation that is under way, if one is.
        self._thread: int | None = None
        #: Whether its calls have all come from that thread, and have the right numbers.
        self._is_sound = False

    @contextlib.contextmanager
    def following(self, evaluation: int, may_skip: bool) -> Iterator[None]:
        """Around the evaluation with this number. Unless it may skip, every call is due."""
        before = [cue for cue in self._calls if not cue.sort.is_handed_on] if may_skip else []
        self._before, self._calls, self._due = before, [], _due(before, evaluation)
        ways = {at: way for at, cue in enumerate(before) if (way := cue.sort.shortcut)}
        if self._is_sound and len(ways) == len(before):
            self.ways = ways
            for at in self._due:
                del ways[at]
        self.at, self.has_skipped = 0, False
        self._thread, self._is_sound = threading.get_ident(), True
        try:
            yield
        finally:
            self._catch_up()
            self._thread, self._before, self.ways = None, [], {}

    def is_due(self) -> bool:
        """Whether the next call is to be checked, if it is short."""
        due = self.at in self._due or self.at >= len(self._before)
        self.has_skipped |= not due
        return due

    def count(self, sort: Sort, options: dict[str, Any]) -> Spot:
        """For each call that took none of the `ways`."""
        this_pass, number, layer = self._passes.count(sort, sort.is_long, options)
        if self._thread is None:
            return this_pass, number, layer
        with self._lock:
            self._catch_up()
            is_expected = self.at < len(self._before) and self._before[self.at].sort is sort
            if self.ways and is_expected:  # the passes have missed the calls that took a way
                _, number, layer = self._before[self.at]
            elif self.ways or self._thread != threading.get_ident():
                self.ways, self._is_sound = {}, False
            self._calls.append(_Cue(sort, number, layer))
            self.at += 1
        return this_pass, number, layer

    def _catch_up(self) -> None:
        """Count the calls that took a way."""
        taken = self._before[len(self._calls) : self.at]
        self._calls += taken
        self.has_skipped |= bool(taken)
        for sort, calls in Counter([cue.sort for cue in taken]).items():
            sort.repeats += calls


def _due(calls: list[_Cue], evaluation: int) -> set[int]:
    """Each backend's last short call, where a lasting fault shows, and perhaps one in turn."""
    short = [at for at, cue in enumerate(calls) if not cue.sort.is_timed]
    due = set({calls[at].sort.last.label: at for at in short}.values())
    turn, wait = divmod(evaluation, _TURN_EVERY)
    if short and not wait:
        due.add(short[int(turn * _GOLDEN % 1 * len(short))])
    return due

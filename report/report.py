"""What ran, why anything else did not, and how far it was from exact."""

import logging
import threading
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import asdict, dataclass

from .records import ErrorEstimate, Event, Fallback, Outcome
from .wording import Data, what_ran

_log = logging.getLogger("attention_pilot")
#: What the console has been told in this process.
_logged: set[Fallback] = set()
_MOST_UNREAD = 64


@dataclass
class Errors:
    """Of the calls that were compared with exact attention, as they were returned."""

    checked_calls: int = 0
    mean: float = 0.0
    worst_call: float = 0.0
    worst_head: float = 0.0

    def add(self, estimate: ErrorEstimate) -> None:
        self.checked_calls += 1
        self.mean += (estimate.mean - self.mean) / self.checked_calls
        self.worst_call = max(self.worst_call, estimate.mean)
        self.worst_head = max(self.worst_head, estimate.worst)


class Report:
    """Counts the calls of one run. Several threads may share it."""

    def __init__(self) -> None:
        #: Calls by what computed them.
        self.calls: Counter[str] = Counter()
        #: Calls that went past a backend, by the reason.
        self.fallbacks: Counter[Fallback] = Counter()
        self._errors = Errors()
        self._unread: deque[Callable[[], Outcome]] = deque()
        self._events: list[str] = []
        #: Those of them that the verdict tells.
        self._notable: list[str] = []
        self._lock = threading.RLock()

    @property
    def errors(self) -> Errors:
        self._read_checks()
        return self._errors

    @property
    def events(self) -> list[str]:
        """What the guard saw and did, as sentences."""
        self._read_checks()
        return self._events

    def read_later(self, check: Callable[[], Outcome]) -> None:
        """For a call that has been counted, and whose check is still on the GPU."""
        self._unread.append(check)
        self._read_checks(leave=_MOST_UNREAD)

    def _read_checks(self, leave: int = 0) -> None:
        with self._lock:
            while len(self._unread) > leave:
                if (error := self._unread.popleft()().error) is not None:
                    self._errors.add(error)

    def count(self, outcome: Outcome, calls: int = 1) -> None:
        with self._lock:
            self.calls[outcome.label] += calls
            self.fallbacks.update(dict.fromkeys(outcome.fallbacks, calls))
            if outcome.error is not None:
                self._errors.add(outcome.error)
        log_fallbacks(outcome)

    def note(self, event: Event | str, *details: object) -> None:
        """A host gives a sentence of its own."""
        text = event if isinstance(event, str) else event.value.format(*details)
        with self._lock:
            if text not in self._events:
                self._events.append(text)
                self._notable += [text] * (event not in (Event.TOO_SHORT, Event.HIGHER_PRECISION))

    def summary(self) -> str:
        """One line."""
        with self._lock:
            return what_ran(self._counts())

    def _counts(self) -> Data:
        return {
            "calls": [{"backend": x, "count": count} for x, count in self.calls.most_common()],
            "fallbacks": [
                {"backend": why.backend, "reason": why.reason, "remedy": why.remedy, "count": count}
                for why, count in self.fallbacks.most_common()
            ],
            "events": list(self.events),
            "error": asdict(self.errors) if self.errors.checked_calls else None,
        }


def log_fallbacks(outcome: Outcome) -> None:
    """Each once in a process."""
    for fallback in outcome.fallbacks:
        if fallback not in _logged:
            _logged.add(fallback)
            fix = f" Fix: {fallback.remedy}" if fallback.remedy else ""
            _log.warning("Attention Pilot: %s. %s runs instead.%s", fallback, outcome.label, fix)

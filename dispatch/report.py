"""What ran, why anything else did not, and how far it was from exact."""

import logging
import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import ClassVar

from ..core.choices import Choice
from .estimator import ErrorEstimate

_log = logging.getLogger("attention_pilot")


@dataclass(frozen=True)
class Fallback:
    """Why a call went past a backend."""

    OUT_OF_MEMORY: ClassVar = "ran out of memory"

    backend: str
    reason: str
    remedy: str = field(default="", compare=False)
    #: The dropdown's value that the backend belongs to. None if it is a pattern that gave way.
    choice: Choice | None = None

    def __str__(self) -> str:
        return f"{self.backend}: {self.reason}"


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


#: What the console has been told in this process.
_logged: set[Fallback] = set()


class Report:
    """Counts the calls of one run. Several threads may share it."""

    def __init__(self) -> None:
        #: Calls by what computed them.
        self.calls: Counter[str] = Counter()
        #: Calls that went past a backend, by the reason.
        self.fallbacks: Counter[Fallback] = Counter()
        self.errors = Errors()
        #: What the guard saw and did, as sentences.
        self.events: list[str] = []
        self.measuring_seconds = 0.0
        #: The backends that failed, by the kind of call. This is a record, and steers nothing.
        self.set_aside: dict[object, Fallback] = {}
        self._lock = threading.RLock()

    def count(
        self,
        ran: str,
        fallbacks: list[Fallback],
        estimate: ErrorEstimate | None = None,
        calls: int = 1,
    ) -> None:
        with self._lock:
            self.calls[ran] += calls
            if estimate is not None and estimate.usable:
                self.errors.add(estimate)
            for fallback in fallbacks:
                self.fallbacks[fallback] += calls
                if fallback not in _logged:
                    _logged.add(fallback)
                    fix = f" Fix: {fallback.remedy}" if fallback.remedy else ""
                    _log.warning("Attention Pilot: %s. %s runs instead.%s", fallback, ran, fix)

    def note(self, event: str) -> None:
        with self._lock:
            if event not in self.events:
                self.events.append(event)

    def summary(self) -> str:
        """One line."""
        with self._lock:
            calls, fallbacks = self.calls.most_common(), self.fallbacks.most_common()
        if not calls:
            return " ".join(["No attention call was seen.", *self.events])
        told = "; ".join(f"{why} x{count}" for why, count in fallbacks)
        sentences = [", ".join(f"{ran} x{count}" for ran, count in calls) + "."]
        sentences += [f"Fallbacks: {told}." if told else "No fallbacks.", *self.events]
        if (errors := self.errors).checked_calls:
            sentences.append(f"Error {errors.mean:.3f}, worst call {errors.worst_call:.3f}.")
        return " ".join(sentences)

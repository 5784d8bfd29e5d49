"""What ran, and why anything else did not."""

import logging
import threading
from collections import Counter
from dataclasses import dataclass, field

_log = logging.getLogger("attention_pilot")


@dataclass(frozen=True)
class Fallback:
    """Why a call went past a backend."""

    backend: str
    reason: str
    remedy: str = field(default="", compare=False)

    def __str__(self) -> str:
        return f"{self.backend}: {self.reason}"


#: What the console has been told in this process.
_logged: set[Fallback] = set()


class Report:
    """Counts the calls of one run. Several threads may share it."""

    def __init__(self) -> None:
        #: Calls by what computed them.
        self.calls: Counter[str] = Counter()
        #: Calls that went past a backend, by the reason.
        self.fallbacks: Counter[Fallback] = Counter()
        #: Backends that raised, with the kind of call, so that it is not tried again in this run.
        self.set_aside: dict[object, Fallback] = {}
        self._lock = threading.Lock()

    def count(self, ran: str, fallbacks: list[Fallback]) -> None:
        with self._lock:
            self.calls[ran] += 1
            for fallback in fallbacks:
                self.fallbacks[fallback] += 1
                if fallback not in _logged:
                    _logged.add(fallback)
                    fix = f" Fix: {fallback.remedy}" if fallback.remedy else ""
                    _log.warning("Attention Pilot: %s. %s runs instead.%s", fallback, ran, fix)

    def summary(self) -> str:
        """One line."""
        with self._lock:
            calls, fallbacks = self.calls.most_common(), self.fallbacks.most_common()
        if not calls:
            return "No attention call was seen."
        text = ", ".join(f"{ran} x{count}" for ran, count in calls) + "."
        if not fallbacks:
            return f"{text} No fallbacks."
        return f"{text} Fallbacks: {'; '.join(f'{why} x{count}' for why, count in fallbacks)}."

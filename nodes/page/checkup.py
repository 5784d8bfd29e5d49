"""What is known of each backend, and the thread that probes them while no job runs."""

import logging
import threading
import time
from collections.abc import Callable

from ...backend_loader import child, loader
from ...backend_loader.base import Backend
from ...core.device import Device
from ...core.problem import Kind, Problem, one_line
from ...dispatch import timings
from ...installer.doctor import Findings, listed

Task = tuple[type[Backend], Device]
_POLL_SECONDS = 0.25
_log = logging.getLogger("attention_pilot")


class Checkup:
    """Probes one backend at a time. A job ends the probe, which starts over afterwards."""

    def __init__(self, busy: Callable[[], bool], on_change: Callable[[], None]) -> None:
        self._busy, self._on_change = busy, on_change
        self._lock = threading.Lock()
        self._tasks: list[Task] = []  # a thread runs for as long as there is one
        self._results: dict[Task, Problem | None] = {}
        self._waiting = False

    def findings(self, device: Device) -> Findings:
        """What can be said without a probe. What sampling runs use counts first."""
        findings: Findings = {}
        for backend in listed(device):
            if (known := loader.loaded(backend, device)) is not None:
                findings[backend] = known if isinstance(known, Problem) else known.partial_problem
            elif (backend, device) in self._results:
                findings[backend] = self._results[backend, device]
            elif not loader.needs_probe(backend, device):
                findings[backend] = loader.diagnose(backend, device)
        return findings

    def progress(self) -> dict[str, object] | None:
        """None if no check is under way."""
        with self._lock:
            if not self._tasks:
                return None
            title = self._tasks[0][0].title
            return {"backend": title, "left": len(self._tasks), "waiting": self._waiting}

    def start(self, tasks: list[Task]) -> None:
        """Returns at once. Tasks that are already in line are not added again."""
        with self._lock:
            idle = not self._tasks
            self._tasks = list(dict.fromkeys(self._tasks + tasks))
            if idle and self._tasks:
                self._waiting = self._busy()
                threading.Thread(target=self._work, name="attention-pilot", daemon=True).start()

    def _work(self) -> None:
        more = True
        while more:
            task = self._tasks[0]
            self._wait_for_jobs()
            try:
                with child.preempted_when(self._busy):
                    self._results[task] = loader.recheck(*task)
                timings.forget()  # so that Auto also times what has just become usable
            except child.Preempted:
                continue
            except Exception as error:
                _log.exception("Attention Pilot: could not test %s.", task[0].title)
                detail = f"its test could not run: {one_line(error)}"
                self._results[task] = Problem(Kind.BROKEN, detail, "See ComfyUI's console.")
            with self._lock:
                self._tasks.remove(task)
                more = bool(self._tasks)
            self._on_change()

    def _wait_for_jobs(self) -> None:
        while True:
            if (busy := self._busy()) != self._waiting:
                self._waiting = busy
                self._on_change()
            if not busy:
                return
            time.sleep(_POLL_SECONDS)

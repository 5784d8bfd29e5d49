"""Time stretches of a run without waiting for the GPU."""

import contextlib
import threading
import time
from collections.abc import Iterator

import torch

from .device import wait_for

_this_thread = threading.local()


class Clock:
    """Adds up the stretches that it is asked to time. Several threads may share it."""

    def __init__(self) -> None:
        self._spans: list[float] = []
        self._queued: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    @contextlib.contextmanager
    def timing(self, device: torch.device) -> Iterator[None]:
        if device.type != "cuda":
            wait_for(device)
            started = time.perf_counter()
            yield
            wait_for(device)
            self._spans.append(time.perf_counter() - started)
            return
        stream = torch.cuda.current_stream(device)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(stream)
        yield
        end.record(stream)
        self._queued.append((start, end))

    def seconds(self) -> float:
        """This waits for the GPU."""
        while self._queued:
            start, end = self._queued.pop()
            end.synchronize()
            self._spans.append(start.elapsed_time(end) / 1000)
        return sum(self._spans)


@contextlib.contextmanager
def setting_up() -> Iterator[None]:
    """Compiling, probing and timing are done once, so a report keeps them apart from attention."""
    before, started = setup_seconds(), time.perf_counter()
    yield
    _this_thread.seconds = before + time.perf_counter() - started


def setup_seconds() -> float:
    """How long this thread has been `setting_up` so far."""
    return getattr(_this_thread, "seconds", 0.0)

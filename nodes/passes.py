"""Follow the calls of each pass through the model, to know their step and layer."""

import threading
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from .schedule import Schedule


@dataclass
class Pass:
    marks: tuple[object, object]
    sigma: float | None
    step: int
    may_be_sparse: bool
    _calls: Counter[Hashable] = field(default_factory=Counter)
    #: The number of blocks of each type, in the order in which the types were met.
    _blocks: dict[object, int] = field(default_factory=dict)

    def number(self, kind: Hashable) -> int:
        """Count a call, and return how many of its kind came before it."""
        self._calls[kind] += 1
        return self._calls[kind] - 1

    def block(self, options: dict[str, Any]) -> int | None:
        """The block's place in the whole model, if the model numbers its blocks."""
        if "block_index" not in options or "total_blocks" not in options:
            return None
        self._blocks.setdefault(options.get("block_type"), options["total_blocks"])
        layer: int = options["block_index"]  # it restarts for each type of block
        for kind, count in self._blocks.items():
            if kind == options.get("block_type"):
                break
            layer += count
        return layer


class Passes:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._local = threading.local()  # each GPU of a run has a thread

    def current(self, options: dict[str, Any]) -> Pass:
        """ComfyUI makes new `sigmas` for each evaluation, and new `uuids` for each of its passes.

        Reading sigma waits for the GPU, so that is done once an evaluation.
        """
        sigmas, uuids = marks = (options.get("sigmas"), options.get("uuids"))
        last: Pass | None = getattr(self._local, "last", None)
        if last is None or last.marks[0] is not sigmas:
            sigma = None if sigmas is None else float(sigmas.max())
            previous = None if last is None else last.sigma
            last = Pass(marks, sigma, *self._schedule.locate(sigma, previous))
        elif last.marks[1] is not uuids or uuids is sigmas is None:
            last = Pass(marks, last.sigma, last.step, last.may_be_sparse)
        self._local.last = last
        return last

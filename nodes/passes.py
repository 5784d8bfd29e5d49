"""Follow the calls of each pass through the model, to know their step and layer."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .schedule import Schedule


@dataclass
class Pass:
    marks: tuple[object, object]
    sigma: float | None
    step: int
    may_be_sparse: bool
    #: How many calls of each kind there have been.
    calls: dict[Hashable, int] = field(default_factory=dict)
    #: The number of blocks of each type, in the order in which the types were met.
    _blocks: dict[object, int] = field(default_factory=dict)

    def block(self, options: dict[str, Any]) -> int:
        """The block's place in the whole model, for one that numbers its blocks."""
        self._blocks.setdefault(options.get("block_type"), options["total_blocks"])
        layer: int = options["block_index"]  # it restarts for each type of block
        for kind, count in self._blocks.items():
            if kind == options.get("block_type"):
                break
            layer += count
        return layer


#: A call's pass through the model, its number among those of its sort, and its layer.
Spot = tuple[Pass, int, int]


class _Local(threading.local):
    """Each GPU of a run has a thread."""

    last: Pass | None = None


class Passes:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._local = schedule, _Local()
        self._read: tuple[Tensor | None, float | None] = (None, None)

    def read_sigma(self, sigmas: Tensor | None) -> float | None:
        """This waits for the GPU, which costs least before the model starts. The value is kept."""
        read = self._read
        if read[0] is not sigmas:
            read = self._read = (sigmas, None if sigmas is None else float(sigmas.max()))
        return read[1]

    def count(self, sort: Hashable, is_long: bool, options: dict[str, Any]) -> Spot:
        """ComfyUI makes new `sigmas` for each evaluation, and new `uuids` for each pass of it."""
        now, sigmas, uuids = self._local.last, options.get("sigmas"), options.get("uuids")
        if now is None or now.marks[0] is not sigmas:
            sigma = self.read_sigma(sigmas)
            previous = None if now is None else now.sigma
            now = Pass((sigmas, uuids), sigma, *self._schedule.locate(sigma, previous))
            self._local.last = now
        elif now.marks[1] is not uuids or uuids is sigmas is None:
            now = self._local.last = Pass((sigmas, uuids), now.sigma, now.step, now.may_be_sparse)

        calls = now.calls
        layer = number = calls.get(sort, 0)
        calls[sort] = number + 1
        if "total_blocks" in options and "block_index" in options:
            layer = now.block(options)
        elif is_long:
            layer = calls.get("long", 0)
            calls["long"] = layer + 1
        return now, number, layer

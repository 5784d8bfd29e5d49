"""Hold a sparse call to the ceiling without waiting for the GPU.

The device itself reads the sample, marks the heads that must be redone, and redoes those exactly.
When none is marked, that last pass has no blocks to visit.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..core.blocks import cdiv
from ..core.call import Call
from ..core.choices import Quality
from ..core.device import download
from ..patterns.composed import Chosen
from . import guard
from .allocation import HEAD_LIMIT
from .budget import FAR_OFF, MARGIN, MARGIN_AS_PLANNED
from .deferred import Check, Deferred
from .memory import Memory
from .offer import Served
from .sample import Look, Reading, Sample, figures

#: The extra pass costs time and memory by q's size. A larger call loses less by waiting.
MOST_BYTES = 1 << 28
_BLOCK = 128


def mended(
    call: Call, densities: list[float], serve: Callable[[Call], Served], memory: Memory
) -> tuple[Served, Deferred] | None:
    """`call` has its pattern, and `serve` checks nothing. None if no backend serves a pass."""
    sample, served = Sample(call, memory.calls, Look.CLOSE), serve(call)
    if served.out is None or served.backend is None:
        return None
    norms = sample.norms(served.out)
    errors, _, doubt = figures(norms, sample.unseen)
    marks = _heads_to_redo(errors, doubt, call.quality.ceiling)[None, :, None, None]
    read, read_marks = sample.compare(served.out, norms), download(marks)

    shape = (1, -1, cdiv(call.queries, _BLOCK), cdiv(call.keys, _BLOCK))
    whole_heads = Chosen.at_once(lambda _: marks.expand(shape), (_BLOCK, _BLOCK), None)
    exact = serve(replace(call, pattern=whole_heads, quality=Quality.EXACT)).out
    if exact is None:
        return None
    torch.where(marks, exact, served.out, out=served.out)

    ceiling, kind = call.quality.ceiling, type(served.backend)

    def settle() -> Reading:
        return _learn(read(), read_marks().flatten().tolist(), densities, ceiling, memory)

    check = Check(kind.title, guard.key_of(kind, call), memory, guard.BEYOND_REASON, math.inf)
    return served, Deferred(check, settle)


def _heads_to_redo(errors: Tensor, doubt: Tensor, ceiling: float) -> Tensor:
    """The fewest that bring the call under the ceiling, by the margins of `Budget`."""
    room = ceiling - errors.mean()
    excess = (MARGIN * doubt - room) * (MARGIN_AS_PLANNED * doubt > room) * len(errors)
    of_worse_heads = ((errors > errors[:, None]) * errors).sum(1)
    return (of_worse_heads < excess) | (errors > HEAD_LIMIT * ceiling)


def _learn(
    reading: Reading, redone: list[bool], densities: list[float], ceiling: float, memory: Memory
) -> Reading:
    """Tell the memory what the sparse pass showed, and return the reading of what was returned."""
    if not reading.usable or reading.mean > guard.BEYOND_REASON:  # the guard must see this one
        return reading
    if not (reading.mean > FAR_OFF * ceiling and memory.orders.give_up()):
        for head, density in enumerate(densities):
            memory.learn(head, density, reading)
    errors = [0.0 if gone else error for error, gone in zip(reading.errors, redone, strict=True)]
    return replace(reading, errors=errors)

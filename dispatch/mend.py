"""Hold a sparse call to the ceiling without waiting for the GPU.

The device itself reads the sample, marks the heads that must be redone, and redoes those exactly
and in place. When none is marked, that last kernel ends at once.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from ..backend_loader.backends.bundled import Bundled, Triton
from ..core.call import Call
from ..core.choices import Quality
from ..core.device import download
from ..kernels.engines import TritonEngine
from . import guard
from .allocation import HEAD_LIMIT
from .budget import FAR_OFF, MARGIN, MARGIN_AS_PLANNED
from .deferred import Check, Deferred
from .memory import Memory
from .offer import Served, willing
from .report import Report
from .sample import Look, Reading, Sample


def mended(
    call: Call,
    densities: list[float],
    serve: Callable[[Call], Served],
    memory: Memory,
    report: Report,
) -> tuple[Served, Deferred] | None:
    """`call` has its pattern, and `serve` checks nothing. None if the call must wait after all."""
    exact, ceiling = replace(call, pattern=None, quality=Quality.EXACT), call.quality.ceiling
    mender = next(iter(willing(call, (Triton,))), None)
    engine = mender.engine if isinstance(mender, Bundled) else None
    if not isinstance(engine, TritonEngine) or guard.key_of(Triton, exact) in report.set_aside:
        return None
    from ..kernels.ops.judging import heads_to_redo

    sample, served = Sample(call, memory.calls, Look.CLOSE), serve(call)
    if served.out is None or served.backend is None:
        return None
    norms, margins = sample.norms(served.out), (MARGIN_AS_PLANNED, MARGIN)
    try:
        marks = heads_to_redo(norms, sample.unseen, ceiling, HEAD_LIMIT * ceiling, margins)
        out = engine.recompute(exact, marks, served.out)
    except Exception as error:
        if guard.must_pass(error, Triton.title, call.q.device):
            raise
        why = guard.blame(Triton, exact, report, error)
        report.note(f"A call was computed again, since its heads could not be mended ({why}).")
        return None
    read, read_marks = sample.compare(out, norms), download(marks)

    def settle() -> Reading:
        return _learn(read(), read_marks().tolist(), densities, ceiling, memory)

    kind = type(served.backend)
    check = Check(kind.title, guard.key_of(kind, call), memory, guard.BEYOND_REASON, math.inf)
    return replace(served, out=out), Deferred(check, settle)


def _learn(
    reading: Reading, redone: list[int], densities: list[float], ceiling: float, memory: Memory
) -> Reading:
    """Tell the memory what the sparse pass showed, and return the reading of what was returned."""
    if not reading.usable or reading.mean > guard.BEYOND_REASON:  # the guard must see this one
        return reading
    if not (reading.mean > FAR_OFF * ceiling and memory.orders.give_up()):
        for head, density in enumerate(densities):
            memory.learn(head, density, reading)
    errors = [0.0 if gone else error for error, gone in zip(reading.errors, redone, strict=True)]
    return replace(reading, errors=errors)

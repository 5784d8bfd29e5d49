"""Time each class of calls once, and remember the result in this process and on disk."""

import json
import logging
import math
import threading
import time
from collections.abc import Callable, Hashable

import torch

from ..backend_loader.probe_cache import fingerprint
from ..backend_loader.registry import BACKENDS
from ..core import cache
from ..core.clock import take_compile_seconds
from ..core.device import describe
from ..core.inputs import AttentionInputs
from .benchmark import Runners, benchmark
from .context import HOST, DispatchContext, without_progress

#: Raise this when stored timings no longer mean what they did.
_FORMAT = 6
_known: dict[Hashable, dict[str, float]] = {}
_lock = threading.Lock()
_log = logging.getLogger("attention_pilot")


def rates(
    purpose: str,
    call: AttentionInputs,
    context: DispatchContext,
    runners: Callable[[], Runners],
    limit: float,
    floor: float = 0.0,
    sustained: bool = False,
) -> dict[str, float]:
    """Seconds for each unit of work, by runner. It is empty if the call cannot be timed now."""
    device = describe(call.q.device)
    key = (purpose, device.name, device.arch, context.choice.value, _shape_class(call))
    if (known := _known.get(key)) is not None:
        return known
    if call.is_captured or call.needs_grad or call.q.is_meta:
        return {}
    with _lock:
        if key not in _known:
            _known[key] = _recall_or_time(
                repr(key), call, context, runners(), limit, floor, sustained
            )
        return _known[key]


def forget() -> None:
    """Go back to the disk, whose timings count only while the same backends are usable."""
    with _lock:
        _known.clear()


def _recall_or_time(
    key: str,
    call: AttentionInputs,
    context: DispatchContext,
    runners: Runners,
    limit: float,
    floor: float,
    sustained: bool,
) -> dict[str, float]:
    if not runners:
        return {}
    device = describe(call.q.device)
    installed = [fingerprint(kind, device) for kind in BACKENDS if kind.installed()]
    threads = None if device.is_gpu else torch.get_num_threads()
    key = repr([_FORMAT, key, list(runners), installed, threads])
    if (stored := cache.read("timings", key)) is not None:
        return dict(json.loads(stored))

    shape = " x ".join(map(str, (*call.q.shape[:3], call.seqlen_k, call.head_dim)))
    titles = (context.host.title if context.host and name == HOST else name for name in runners)
    _log.info("Attention Pilot: timing %s on %s, once.", ", ".join(dict.fromkeys(titles)), shape)
    start = time.perf_counter()
    with (context.host.measuring if context.host else without_progress)() as progress:
        results = benchmark(call, runners, limit, floor, sustained, progress)
    context.report.measuring_seconds += time.perf_counter() - start
    take_compile_seconds()  # they are among those
    for name, failure in results.failures.items():
        context.report.note(f"{name} could not be timed: it raised {failure}.")
    # The cause of either, such as a full or busy GPU, may be gone after a restart.
    if not (results.failures or results.ran_out_of_time):
        cache.write("timings", key, json.dumps(results.rates).encode())
    return results.rates


def _shape_class(call: AttentionInputs) -> Hashable:
    """Calls that one timing speaks for. Sizes count in steps of half an octave."""
    sizes = (call.q.shape[0] * call.heads, call.seqlen_q, call.seqlen_k)
    mask = None if call.mask is None else (call.masks_keys_only, str(call.mask.dtype))
    pattern = call.pattern and (
        type(call.pattern).__name__,
        call.pattern.block_size,
        call.pattern.density and _step(call.pattern.density),
        call.binding,
    )
    kind = (str(call.q.dtype), call.head_dim, call.gqa_ratio > 1, call.causal, call.quality.value)
    return tuple(map(_step, sizes)), kind, mask, pattern


def _step(size: float) -> int:
    return round(2 * math.log2(size))

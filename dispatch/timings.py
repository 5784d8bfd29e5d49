"""Time each class of dense or patterned calls, and keep the readings that stay true."""

import json
import logging
import math
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch

from ..backend_loader.probe_cache import fingerprint
from ..backend_loader.registry import BACKENDS
from ..core import cache
from ..core.clock import setting_up
from ..core.device import describe
from ..core.inputs import AttentionInputs
from ..report.records import Event
from .benchmark import THROTTLED, Rates, Runners, benchmark
from .context import DispatchContext, Host, without_progress

#: Raise this when stored timings no longer mean what they did.
_FORMAT = 7
#: Seconds for timing all the runners of a class of calls, and for a spot check of the first.
LIMIT, _SPOT_LIMIT = 1.7, 0.06
#: For how many seconds a reading is used as it is: when it is new, and after a spot check.
_NEW, _CONFIRMED = 60.0, 600.0
_lock = threading.Lock()
_log = logging.getLogger("attention_pilot")


@dataclass(frozen=True)
class _Reading:
    rates: Rates
    until: float
    is_new: bool = False


_known: dict[Hashable, _Reading] = {}


def rates(
    context: DispatchContext,
    call: AttentionInputs,
    host: Host | None,
    runners: Callable[[], Runners],
    floor: float,
    sustained: bool,
) -> Rates:
    """Empty if the call cannot be timed now. `floor` and `sustained` are those of `benchmark`."""
    device = describe(call.q.device)
    against = host.name if host and call.pattern is None else None
    key = (against, floor, device.name, device.arch, context.choice.value, _shape_class(call))
    if call.is_captured or call.needs_grad or call.q.is_meta:
        return _known[key].rates if key in _known else {}
    with _lock:
        if (known := _known.get(key)) is None or known.until < time.monotonic():
            found = _recall_or_time(key, context, call, host, runners(), floor, sustained)
            known = _known[key] = found
        return known.rates


def forget(only_new: bool = False) -> None:
    """Go back to the disk, whose timings count only while the same backends are usable, and only
    after a spot check. A run does so for the readings of the run before."""
    with _lock:
        for key in [key for key, known in _known.items() if known.is_new or not only_new]:
            del _known[key]


def _recall_or_time(
    shape_key: Hashable,
    context: DispatchContext,
    call: AttentionInputs,
    host: Host | None,
    runners: Runners,
    floor: float,
    sustained: bool,
) -> _Reading:
    if not runners:
        return _Reading({}, time.monotonic() + _CONFIRMED)
    device, first = describe(call.q.device), next(iter(runners))
    installed = [fingerprint(kind, device) for kind in BACKENDS if kind.installed()]
    threads = None if device.is_gpu else torch.get_num_threads()
    key = repr([_FORMAT, shape_key, [each.title for each in runners], installed, threads])
    stored = dict(zip(runners, json.loads(cache.read("timings", key) or "[]"), strict=False))
    if stored and stored[first] * call.work < floor:  # on an idle GPU it would be shorter still
        return _Reading(stored, math.inf)

    titles = {each: host.title if host and each is Host else each.title for each in runners}
    with setting_up(), (host.measuring if host else without_progress)() as progress:
        if stored:  # if it is now much faster, the GPU had other work when it was timed
            spot = benchmark(call, {first: runners[first]}, _SPOT_LIMIT, floor, False, progress)
            if THROTTLED * spot.rates[first] >= stored[first]:
                return _Reading(stored, time.monotonic() + _CONFIRMED)
            cache.forget("timings", key)
        shape = " x ".join(map(str, (*call.q.shape[:3], call.seqlen_k, call.head_dim)))
        _log.info("Attention Pilot: timing %s on %s.", ", ".join(titles.values()), shape)
        results = benchmark(call, runners, LIMIT, floor, sustained, progress)
    for runner, failure in results.failures.items():
        context.report.note(Event.NOT_TIMED, titles[runner], failure)
    if not (results.failures or results.ran_out_of_time):  # the GPU may have been full, or busy
        cache.write("timings", key, json.dumps(list(results.rates.values())).encode())
    if results.rates[first] * call.work < floor:
        return _Reading(results.rates, math.inf)
    return _Reading(results.rates, time.monotonic() + _NEW, is_new=True)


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
    kind = (str(call.q.dtype), call.head_dim, call.gqa_ratio > 1, call.causal, call.precision.name)
    return tuple(map(_step, sizes)), kind, mask, pattern


def _step(size: float) -> int:
    return round(2 * math.log2(size))

"""Compile the bundled kernels ahead of the first render, on several cores."""

import itertools
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch

from ..backend_loader import probe
from ..backend_loader.backends.bundled import BUNDLED, Bundled, Triton
from ..backend_loader.child import run_in_child
from ..budget.calibration import calibrate, even_rows
from ..budget.planner import Planner
from ..budget.sample import Sample
from ..core.choices import Precision, Quality
from ..core.device import Device, on_device
from ..core.inputs import AttentionInputs, validated_inputs
from ..core.layout import Layout
from ..core.problem import one_line
from ..kernels.engines import TritonEngine
from ..kernels.jit.dry_run import dry_run
from ..kernels.reference.judging import Limits
from ..patterns import Grouped

TIME_LIMIT = 300.0
#: Each holds a copy of torch.
_MOST_WORKERS = 8
#: Those of nearly all video and recent image models, the commonest first.
_DIMS_AND_DTYPES = list(itertools.product((128, 64), (torch.bfloat16, torch.float16)))
#: Long sequences are grouped by kernels of their own.
_LONG, _SHORT = 16_384, 300


def build(devices: list[Device]) -> bool:
    """Fill the cache, and say whether all went well. What is left compiles at its first use."""
    usable = {device.arch: device for device in devices if Triton.supports(device)}
    if not usable or not Triton.installed():
        reason = "Triton is not installed" if usable else "there is no GPU that they run on"
        print(f"No kernels to build: {reason}.")
        return False
    return all([_build_for(device) for device in usable.values()])


def _build_for(device: Device) -> bool:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers, start = min(_MOST_WORKERS, cores or 1), time.monotonic()
    print(f"Building the kernels for {device.arch} on {workers} cores. This takes a few minutes...")
    with tempfile.TemporaryDirectory() as claims, ThreadPoolExecutor(workers) as pool:
        work = partial(run_in_child, _work, TIME_LIMIT, device=asdict(device), claims=claims)
        outcomes = list(pool.map(lambda _: work(), range(workers)))
    results = [result for outcome in outcomes for result in outcome.result or []]
    print(f"  {results.count(None)} built in {time.monotonic() - start:.0f} s.")
    failures = [f"one raised {result}" for result in results if result]
    failures += [f"a worker {outcome.failure}" for outcome in outcomes if outcome.failure]
    if failures:
        print(f"  The rest are left for their first use: {failures[0]}.")
    return not failures


def _work(device: dict[str, str], claims: str) -> list[str | None]:
    """Do each job that no other worker has claimed, and return its error or None."""
    torch.set_num_threads(1)
    results: list[str | None] = []
    for number, job in enumerate(_jobs(Device(**device))):
        try:
            Path(claims, str(number)).touch(exist_ok=False)
        except FileExistsError:
            continue
        try:
            job()
            results.append(None)
        except Exception as error:
            results.append(one_line(error))
    return results


def _jobs(device: Device) -> list[Callable[[], object]]:
    """On NVIDIA a job is one kernel, and needs no GPU. On AMD it is a call."""
    if device.is_amd:
        return [partial(_on_gpu, device, call) for call in _likely_calls(device)]
    with dry_run() as kernels:
        for call in _likely_calls(replace(device, where="cpu")):
            call()
    return [partial(kernel.build, device.native_sm) for kernel in kernels]


def _on_gpu(device: Device, call: Callable[[], object]) -> None:
    with on_device(torch.device(device.where)):
        call()


def _likely_calls(device: Device) -> Iterator[Callable[[], object]]:
    """The probe's, which come before any render; then the node's."""
    backends = [kind.load(device) for kind in BUNDLED.values() if kind.supports(device)]
    for backend in backends:
        yield from (partial(backend.run, call) for call in probe.calls_for(backend))

    def backend_for(call: AttentionInputs) -> Bundled:
        return next(each for each in backends if not any(each.not_supported_reasons(call)))

    def run(call: AttentionInputs) -> None:
        backend_for(call).run(call)

    def run_planned(call: AttentionInputs) -> None:
        planner = Planner(call, backend_for(call), 0.1, 0)
        for *_, work in planner.plan(call.heads):
            run(work)
        whole, engine = replace(call, pattern=None), backends[-1].engine
        assert isinstance(engine, TritonEngine)
        for rows in (planner.rows, even_rows(call, 0)):
            squares = calibrate(whole, call.empty_output(), rows, engine)
        _check(backends[-1], whole, planner.sample(squares))

    def run_checked(call: AttentionInputs) -> None:
        run(work := call.arranged(fused=True).as_call())
        _check(backends[-1], work, Sample.even(work, 0))

    def zeros(tokens: int, dim: int, dtype: torch.dtype) -> AttentionInputs:
        x = torch.zeros(1, 1, tokens, dim, dtype=dtype, device=device.where)
        return validated_inputs(x, x, x, quality=Quality.HIGH)

    for dim, dtype in _DIMS_AND_DTYPES:
        short = zeros(_SHORT, dim, dtype)
        padded = replace(short, mask=short.q.new_zeros(1, 1, 1, _SHORT))  # as LTX masks its text
        yield partial(run, replace(short, precision=Precision.FULL))
        long = replace(zeros(_LONG, dim, dtype), pattern=Grouped())
        yield partial(run_planned, long)
        yield partial(run_planned, replace(long, layout=Layout(_SHORT, _LONG)))  # with text
        yield from (partial(run_checked, call) for call in (short, padded, long))


def _check(backend: Bundled, call: AttentionInputs, sample: Sample) -> None:
    from ..kernels.ops.judging import judge, judge_spans

    assert isinstance(backend.engine, TritonEngine)
    sample.compare(call, call.q, backend.engine)
    for heads in (32, 64):  # each takes that many or fewer
        squares = call.q.new_ones((2, 1, heads, 1), dtype=torch.float64)
        figures = judge(squares, range(1), 0, Limits(1, 1))
        judge_spans(squares, squares[0].int(), range(1), 1.0, figures)
    backend.engine.recompute(call, figures[:, 2], call.empty_output())

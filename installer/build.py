"""Compile the bundled kernels ahead of the first render."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import torch

from ..backend_loader.backends.bundled import Triton
from ..backend_loader.child import run_in_child
from ..core.call import checked_call
from ..core.choices import Quality
from ..core.device import Device, on_device
from ..kernels.engines import ENGINES, TritonEngine
from ..patterns import Grouped, TopK
from .doctor import WORKERS

TIME_LIMIT = 120.0
#: The head dims of nearly all video and recent image models, the commonest first.
#: Grouping has many kernels, so it comes after all the rest.
_VARIANTS = list(itertools.product((False, True), (128, 64), ("bfloat16", "float16")))


def build(devices: list[Device]) -> None:
    """Fill the compilers' caches. Whatever is left over compiles at its first use."""
    usable = {device.arch: device for device in devices if Triton.supports(device)}
    if not usable or not Triton.installed():
        reason = "Triton is not installed" if usable else "there is no GPU that they run on"
        print(f"No kernels to build: {reason}.")
        return
    jobs = list(itertools.product(usable.values(), _VARIANTS))
    deadline, finished = time.monotonic() + TIME_LIMIT, itertools.count(1)

    def one(job: tuple[Device, tuple[bool, int, str]]) -> None:
        device, (grouped, dim, dtype) = job
        state = "left for its first use"
        if (seconds := deadline - time.monotonic()) > 0:
            variant = {"dim": dim, "dtype": dtype, "grouped": grouped}
            outcome = run_in_child(_compile, seconds, device=asdict(device), **variant)
            if not outcome.failure:
                state = "built"
            elif time.monotonic() < deadline:
                state = "failed, see the report below"
        what = f"{device.arch}, {dtype}, head dim {dim}{', grouping' if grouped else ''}"
        print(f"  [{next(finished)}/{len(jobs)}] {what}: {state}")

    print(f"Building kernels ({TIME_LIMIT:.0f} s at most)...")
    with ThreadPoolExecutor(WORKERS) as pool:
        list(pool.map(one, jobs))


def _compile(device: dict[str, str], dim: int, dtype: str, grouped: bool) -> None:
    target = Device(**device)
    with on_device(torch.device(target.where)):
        engines = [engine(target) for engine in ENGINES if engine.supports(target)]
        tokens = 16_384 if grouped else 300  # long parts are halved by kernels of their own
        x = torch.zeros(1, 2, tokens, dim, dtype=getattr(torch, dtype), device=target.where)
        plain = itertools.product((Quality.HIGH, Quality.EXACT), (None, TopK(0.5)))
        budgeted = [(Quality.HIGH, Grouped().by_head([0.1, 0.2]))]
        for quality, pattern in budgeted if grouped else plain:
            for engine in engines:  # Auto times them all at its first call
                if quality is Quality.HIGH or not engine.always_quantises:
                    engine.attend(replace(checked_call(x, x, x, quality=quality), pattern=pattern))
        if grouped:
            _compile_mending(target, x)


def _compile_mending(target: Device, x: torch.Tensor) -> None:
    from ..kernels.ops.judging import heads_to_redo

    marks = heads_to_redo(x.new_ones((2, x.shape[1], 1), dtype=torch.float64), 0, 1, 1, (0, 0))
    TritonEngine(target).recompute(checked_call(x, x, x), marks, x.clone())

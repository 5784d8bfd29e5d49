"""On an H100 or H200: the RTX kernel's share of the peak, with tensor cores as slow as GeForce's.

    python scripts/tensor_rate.py

A GeForce tensor core takes 16 clocks for an INT8 MMA, and Hopper's takes 6. Dummy MMAs are added,
as few as make a loop of nothing but MMAs take 16. The share is that loop's time for a call's MMAs,
over the whole call's time with the same dummies.
"""

import ctypes
import re
import runpy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from environment import ROOT
from step_times import ours
from tables import print_head, print_row

GEFORCE_CLOCKS = 16
PEAK_THREADS = 1024  # so many warps that no latency shows
WARPS_A_TENSOR_CORE = PEAK_THREADS // 32 // 4
MMA_PRODUCTS = 16 * 8 * 32


def with_dummies(files: dict[str, str], count: int) -> dict[str, str]:
    """The RTX kernel's sources with `count` dummies among every 32 MMAs, and the kernel `peak`."""
    header = f"#define EXTRA_MMAS {count}\n{Path(__file__).with_suffix('.cuh').read_text('utf-8')}"
    files = dict(files)
    for name, pattern, replacement in (
        ("mainloop.cuh", r"struct Mainloop .*", header + r"\g<0> ExtraMmas extra;"),
        (
            "mainloop.cuh",
            r"(mma_[su]8\((?:d|dots) \+ 4 \* n.*);",
            r"\1, extra.after_mma(4 * s + n);",
        ),
        ("attention.cu", r"mainloop\.normalise", r"mainloop.extra.keep(mainloop.acc[0]); \g<0>"),
    ):
        files[f"sm80/{name}"], found = re.subn(pattern, replacement, files[f"sm80/{name}"])
        assert found, f"sm80/{name} no longer holds {pattern}"
    return files


def mmas_alone(rounds: int) -> Any:
    """A function that runs 32 * `rounds` MMAs in every warp, and returns the clocks for each."""
    variant = ours("kernels.engines.sm80").variant(torch.bfloat16, 128, 128)
    clocks = torch.zeros(torch.cuda.get_device_properties(0).multi_processor_count, device="cuda")
    # Its shared memory keeps a second block off the SM.
    driver = ours("kernels.jit.driver")
    kernel = driver.Kernel(variant.build(90), "peak", PEAK_THREADS, 128 << 10, clocks.device)

    def run() -> torch.Tensor:
        kernel.launch(len(clocks), clocks, ctypes.c_int32(rounds))
        return clocks / (32 * rounds * WARPS_A_TENSOR_CORE)

    return run


def main() -> None:
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        raise SystemExit("This benchmark needs an H100 or H200.")
    runpy.run_path(str(ROOT / "standalone.py"))["load_package"]()
    suites, device = ours("benchmarks.suites"), ours("core.device").local_devices()[0]
    engine = ours("kernels.engines.sm80").Sm80Engine(device)
    nvrtc, dummies = ours("kernels.jit.nvrtc"), 17
    shipped = nvrtc.sources("sm80")
    nvrtc.sources = lambda _: with_dummies(shipped, dummies)
    while (clocks := mmas_alone(1000)().mean()) < GEFORCE_CLOCKS:
        dummies += 1
    print(f"{device}: {dummies} dummies for 32 MMAs give {clocks:.2f} clocks an MMA.")

    print_head("Shape", "Whole call, ms", "MMAs alone, ms", "Share of the peak", "Error")
    warps = PEAK_THREADS // 32 * torch.cuda.get_device_properties(0).multi_processor_count
    for shape in ("small", "large", "dim64"):
        heads, tokens, dim = suites.SHAPES[shape]
        q, k, v = suites.gaussian(heads, tokens, dim)
        high, judge = ours("core.choices").Quality.HIGH, suites.judge_for(q, k, v)
        rounds = 2 * heads * tokens**2 * dim // (MMA_PRODUCTS * 32 * warps)
        field = {
            "call": partial(
                engine.attend, ours("core.inputs").validated_inputs(q, k, v, quality=high)
            ),
            "peak": mmas_alone(rounds),
        }
        benchmark = ours("benchmarks.timing").benchmark
        call, peak = benchmark(field, partial(errors_of, judge)).values()
        times = f"{call.milliseconds:.4g}", f"{peak.milliseconds:.4g}"
        share = peak.milliseconds / call.milliseconds
        print_row(shape, *times, f"{share:.1%}", f"{call.error:.4f}")


def errors_of(judge: Any, name: str, out: torch.Tensor) -> Any:
    return judge(name, out) if name == "call" else [0.0]


if __name__ == "__main__":
    main()

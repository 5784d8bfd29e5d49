"""Compile the Triton kernels for a GPU that is not here, and print what each needs as JSON.

    python compile_offline.py sm89 table

The real launchers list their kernels in a dry run. This needs a process of its own, since the other
tests run Triton's interpreter.
"""

import json
import re
import runpy
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

#: What each kernel was first needed for, in the order of the dry run's list.
variants = []


def needed_by(variant):
    variants.extend([variant] * (len(needed) - len(variants)))


def compile_for(arch, kernel):
    from triton.backends.compiler import GPUTarget

    if arch.startswith("sm"):
        return kernel.compile(GPUTarget("cuda", int(arch[2:]), 32))
    return kernel.compile(GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32))


def resources(kernel):
    import triton

    found = {"name": kernel.name, "shared": kernel.metadata.shared}
    if "amdgcn" in kernel.asm:
        assembly = kernel.asm["amdgcn"]
        found["spilled"] = 4 * int(re.search(r"\.vgpr_spill_count: *(\d+)", assembly)[1])
        found["int8_tensor_cores"] = bool(re.search(r"v_(wmma|mfma)_i32", assembly))
    elif sys.platform == "linux":  # triton-windows has no cuobjdump
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
            tool = Path(triton.__file__).with_name("backends") / "nvidia" / "bin" / "cuobjdump"
            usage = subprocess.check_output([tool, "-res-usage", path], text=True)
        found["spilled"] = int(re.search(r"STACK:(\d+)", usage)[1])
        found["tensor_cores"] = "mma" in kernel.asm["ptx"]
    return found


def gpu(arch):
    from attention_pilot.core.device import Device

    return Device("cpu", "Stand-in GPU", arch)


def attend(arch, name, dim, int8, queries=300, keys=300, density=0.5, mask=None, kind="TopK"):
    from attention_pilot import patterns
    from attention_pilot.backend_loader.backends.bundled import BUNDLED, Triton
    from attention_pilot.budget.planner import Planner
    from attention_pilot.core.choices import Quality
    from attention_pilot.core.inputs import validated_inputs
    from attention_pilot.kernels.engines import TritonEngine

    q, k = (torch.zeros(1, 2, length, dim, dtype=torch.bfloat16) for length in (queries, keys))
    call = validated_inputs(q, k, k, quality=Quality.HIGH if int8 else Quality.EXACT, mask=mask)
    pattern = getattr(patterns, kind)(density) if density else None
    call = replace(call, pattern=pattern)
    if kind == "Grouped":  # as the error budget uses it
        first = next(each for each in BUNDLED.values() if each.supports(gpu(arch)))
        for backend in (first, Triton):  # a CUDA kernel has its keys quantised in the gather
            ((*_, work),) = Planner(call, backend.load(gpu(arch)), 0.1, 0).plan(call.heads)
        call = work
    TritonEngine(gpu(arch)).attend(call)
    needed_by(f"{name}, {'8' if int8 else '16'}-bit")


def table(arch):
    """Every entry of the table, and the masked variants at the usual head dim."""
    from attention_pilot.kernels.tile_configs import CONFIGS

    for int8 in (False, True):
        entries = getattr(CONFIGS[arch], "int8" if int8 else "half")
        for dim in entries:
            attend(arch, "plain", dim, int8)
        if entries:
            attend(arch, "padded", 128, int8, mask=torch.ones(300, dtype=torch.bool))
            attend(arch, "grouped", 128, int8, 5000, 5000, kind="Grouped")
    attend(arch, "masked", 128, False, mask=torch.zeros(300, 300))
    repair(arch)


def repair(arch):
    from attention_pilot.core.inputs import validated_inputs
    from attention_pilot.kernels.engines import TritonEngine
    from attention_pilot.kernels.ops import judging
    from attention_pilot.patterns import Grouped, TopK

    x = torch.zeros(1, 2, 300, 128, dtype=torch.bfloat16)
    engine, call = TritonEngine(gpu(arch)), validated_inputs(x, x, x)
    squares = engine.compare(call, range(0, 300, 7), None, x)
    figures = judging.judge(squares, range(9), 0.5, judging.Limits(0.1, 0.2))
    judging.judge_spans(squares, squares[0].int(), range(300), 0.1, figures)
    for rows in (range(0, 300, 7), squares[0].int()):
        engine.calibrate(call, rows, x, [(0, 300)], x[..., 0].float())
    engine.recompute(call, figures[:, 2], x)
    for pattern in (TopK(0.5), Grouped(0.5)):
        work = replace(call, pattern=pattern).arranged().as_call()
        engine.compare(work, range(0, 300, 7), None, x)
    needed_by("repair")


def lengths(arch):
    for number, (queries, keys) in enumerate([(300, 300), (1, 1), (128, 4096), (77, 70_001)]):
        for density in (None, 0.1, 0.5, 1.0):
            attend(arch, f"length {number}", 40, True, queries, keys, density)


def cramped(arch):
    """One call on a card with 64 KiB, where the engine must find settings that fit."""
    from unittest import mock

    from attention_pilot.core.inputs import validated_inputs
    from attention_pilot.kernels.engines import TritonEngine
    from attention_pilot.kernels.jit import driver, triton_launch

    def loaded(image, name, threads, shared_bytes, device):
        tries.append({"name": name, "shared": shared_bytes})
        return mock.Mock()

    tries, x = [], torch.zeros(1, 2, 300, 128, dtype=torch.bfloat16)
    triton_launch.describe, driver.Kernel = lambda device: gpu(arch), loaded
    for limit in (1 << 20, 65_536):
        driver.shared_memory_limit = mock.Mock(return_value=limit)
        triton_launch._launchers.clear()
        TritonEngine(gpu(arch)).attend(validated_inputs(x, x, x))
    return tries


if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).parents[1] / "standalone.py"))["load_package"]()
    from attention_pilot.kernels.jit.dry_run import dry_run
    from attention_pilot.kernels.jit.private_triton import import_triton

    import_triton()
    arch, what = sys.argv[1:]
    if what == "cramped":
        results = cramped(arch)
    else:
        with dry_run() as needed:
            {"table": table, "lengths": lengths}[what](arch)
        results = [
            {"variant": variant, **resources(compile_for(arch, kernel))}
            for variant, kernel in zip(variants, needed, strict=True)
        ]
    print(json.dumps(results))

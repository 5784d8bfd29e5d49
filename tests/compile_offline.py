"""Compile the Triton kernels for a GPU that is not here, and print what each needs as JSON.

    python compile_offline.py sm89 table

The real launchers run under a stand-in driver, so the compiler gets the same alignment hints as on
a GPU. This needs a process of its own, since the other tests run Triton's interpreter.
"""

import json
import math
import re
import runpy
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

compiled = {}


def pretend(arch, shared_memory):
    if arch.startswith("sm"):
        target = GPUTarget("cuda", int(arch[2:]), 32)
    else:
        target = GPUTarget("hip", arch, 32 if arch.startswith("gfx11") else 64)

    class Driver:
        def get_current_target(self):
            return target

        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

    run = JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        if kernel.hash not in compiled:
            settings = {**kwargs, "variant": variant}
            compiled[kernel.hash] = {"name": kernel.name, **settings, **resources(kernel)}
        if kernel.metadata.shared > shared_memory:  # as Triton does when it loads a kernel
            raise triton.OutOfResources(kernel.metadata.shared, shared_memory, "shared memory")

    triton.runtime.driver.set_active(Driver())
    JITFunction.run = compile_only


def resources(kernel):
    found = {"shared": kernel.metadata.shared}
    if "cubin" in kernel.asm:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
            tool = Path(triton.__file__).with_name("backends") / "nvidia" / "bin" / "cuobjdump"
            usage = subprocess.check_output([tool, "-res-usage", path], text=True)
        registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
        found |= {"registers": int(registers), "spilled": int(spilled)}
        found["tensor_cores"] = "mma" in kernel.asm["ptx"]
    return found


def gpu(arch):
    from attention_pilot.core.device import Device

    return Device("cpu", "Stand-in GPU", arch)


def attend(arch, name, dim, int8, queries=300, keys=300, density=0.5, mask=None, kind="TopK"):
    from attention_pilot import patterns
    from attention_pilot.core.call import checked_call
    from attention_pilot.core.choices import Quality
    from attention_pilot.kernels.engines import TritonEngine

    global variant
    variant = f"{name}, {'8' if int8 else '16'}-bit"
    q, k = (torch.zeros(1, 2, length, dim, dtype=torch.bfloat16) for length in (queries, keys))
    call = checked_call(q, k, k, quality=Quality.HIGH if int8 else Quality.EXACT, mask=mask)
    pattern = getattr(patterns, kind)(density) if density else None
    if kind == "Grouped":  # as the error budget uses it
        pattern = pattern.by_head([density, 1.0])
    TritonEngine(gpu(arch)).attend(replace(call, pattern=pattern))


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
    mend(arch)


def mend(arch):
    from attention_pilot.core.call import checked_call
    from attention_pilot.kernels.engines import TritonEngine
    from attention_pilot.kernels.ops import judging

    global variant
    variant = "mending"
    x = torch.zeros(1, 2, 300, 128, dtype=torch.bfloat16)
    marks = judging.heads_to_redo(torch.ones(2, 2, 9).double(), 0.5, 0.1, 0.2, (0.5, 1.5))
    TritonEngine(gpu(arch)).recompute(checked_call(x, x, x), marks, x)


def lengths(arch):
    for number, (queries, keys) in enumerate([(300, 300), (1, 1), (128, 4096), (77, 70_001)]):
        for density in (None, 0.1, 0.5, 1.0):
            attend(arch, f"length {number}", 40, True, queries, keys, density)


def cramped(arch):
    """One call through the backend, which must find settings that fit."""
    from attention_pilot.backend_loader.backends.bundled import Triton
    from attention_pilot.core.call import checked_call

    global variant
    variant = "cramped"
    x = torch.zeros(1, 2, 300, 128, dtype=torch.bfloat16)
    Triton.load(gpu(arch)).run(checked_call(x, x, x))


if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).parents[1] / "standalone.py"))["load_package"]()
    arch, what = sys.argv[1:]
    pretend(arch, 65_536 if what == "cramped" else math.inf)
    {"table": table, "lengths": lengths, "cramped": cramped}[what](arch)
    print(json.dumps(list(compiled.values())))

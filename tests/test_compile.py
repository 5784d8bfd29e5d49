"""Every launch setting compiles for its architecture and fits it. No GPU is needed."""

import ctypes
import itertools
import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

from attention_pilot.kernels.engines import sm80, sm90
from attention_pilot.kernels.jit import nvrtc
from attention_pilot.kernels.tile_configs import CONFIGS

pytest.importorskip("triton")
#: Of an SM. The driver takes 1 KiB of it for each block.
GEFORCE_SHARED_BYTES = 100 << 10


def compiled(arch, what):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"PATH": "", "CC": "absent"}  # no C compiler is needed
    script = Path(__file__).with_name("compile_offline.py")
    done = subprocess.run(
        [sys.executable, script, arch, what], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    "arch", ["sm80", "sm86", "sm89", "sm90", "sm100", "sm120", "gfx1100", "gfx1201", "gfx942"]
)
def test_the_table_fits(arch):
    table, kernels = CONFIGS[arch], compiled(arch, "table")
    attention = [kernel for kernel in kernels if kernel["name"] == "attend_tiles"]
    plain = [kernel for kernel in attention if kernel["variant"].startswith("plain")]
    assert len(plain) == len(table.half) + len(table.int8)
    assert [kernel for kernel in kernels if kernel["shared"] > table.shared_memory] == []
    if arch.startswith("sm"):
        assert all(kernel["tensor_cores"] for kernel in attention)
    if arch == "gfx1201":
        int8 = [kernel for kernel in attention if kernel["variant"].endswith("8-bit")]
        assert all(kernel["int8_tensor_cores"] and kernel["spilled"] <= 64 for kernel in int8)
    if arch in ("sm86", "sm89", "sm120"):
        grouped = [kernel for kernel in attention if kernel["variant"].startswith("grouped")]
        assert [kernel for kernel in kernels if kernel["spilled"] and kernel not in grouped] == []
        assert all(kernel["spilled"] <= 64 for kernel in grouped)  # bytes: a few addresses


def test_a_card_with_less_shared_memory_than_its_table_gets_fewer_stages():
    tries = [kernel for kernel in compiled("sm86", "cramped") if kernel["name"] == "attend_tiles"]
    assert tries[0]["shared"] > 65_536 >= tries[-1]["shared"]


def test_nothing_recompiles_for_a_length_or_a_density():
    counts = Counter(kernel["name"] for kernel in compiled("sm89", "lengths"))
    assert counts.pop("list_tiles") == 2  # with a block mask and without
    quantising = ["score_keys", "channel_statistics", "quantise_tiles"]
    assert counts == dict.fromkeys([*quantising, "attend_tiles", "pool_blocks", "mark_highest"], 1)


@pytest.mark.skipif(not torch.version.cuda, reason="this torch has no NVRTC")
@pytest.mark.parametrize(
    "variant",
    list(itertools.product((torch.float16, torch.bfloat16), (64, 128), (False, True), (1, 4))),
)
def test_the_hopper_kernel_compiles_without_a_toolkit(variant):
    kernel = sm90.variant(*variant)
    image, log = nvrtc.build(kernel.folder, 90, kernel.options())
    assert image.startswith(b"\x7fELF") and kernel.shared_bytes <= CONFIGS["sm90"].shared_memory
    # ptxas says this when it has to serialise the products or ignore the register split.
    assert "Performance Loss" not in log


def rtx_resources(sm, dtype, head_dim, block_m):
    """The variant, its registers a thread, and the bytes that it spills."""
    kernel = sm80.variant(dtype, head_dim, block_m)
    image, log = nvrtc.build(kernel.folder, sm, kernel.options())
    assert image.startswith(b"\x7fELF")
    found = re.search(r"(\d+) bytes stack frame.*Used (\d+) registers", log, re.DOTALL)
    return kernel, int(found[2]), int(found[1])


@pytest.fixture(params=[12, 13], ids=["CUDA 12.8", "CUDA 13"])
def either_nvrtc(request, monkeypatch):
    if sys.platform != "linux":
        pytest.skip("scripts/requirements.txt brings both NVRTCs only on Linux")
    monkeypatch.setattr(torch.version, "cuda", f"{request.param}.0")
    major, minor = ctypes.c_int(), ctypes.c_int()
    nvrtc.library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    assert major.value == request.param and (major.value > 12 or minor.value == 8)


@pytest.mark.parametrize("sm", [86, 89, 120])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_the_rtx_kernel_fits_geforce_without_spills(either_nvrtc, sm, head_dim):
    for dtype, block_m in itertools.product((torch.float16, torch.bfloat16), (64, 128)):
        kernel, _, spilled = rtx_resources(sm, dtype, head_dim, block_m)
        assert spilled == 0 and kernel.shared_bytes <= GEFORCE_SHARED_BYTES - 1024


@pytest.mark.parametrize("sm", [80, 87, 121])
def test_the_rtx_kernel_compiles_for_its_other_gpus(either_nvrtc, sm):
    assert rtx_resources(sm, torch.bfloat16, 128, 128)[2] == 0


@pytest.mark.skipif(not torch.version.cuda, reason="this torch has no NVRTC")
@pytest.mark.parametrize(("head_dim", "block_m"), [*itertools.product((64, 128), repeat=2)])
def test_hopper_holds_no_more_blocks_of_the_rtx_kernel_than_geforce(head_dim, block_m):
    """Or its times would flatter the kernel. Both have 65,536 registers an SM."""

    def resident_blocks(sm, shared_bytes):
        kernel, registers, _ = rtx_resources(sm, torch.bfloat16, head_dim, block_m)
        by_registers = 65_536 // (-(-registers // 8) * 8 * kernel.threads)
        return min(by_registers, shared_bytes // (kernel.shared_bytes + 1024))

    geforce = [resident_blocks(sm, GEFORCE_SHARED_BYTES) for sm in (89, 120)]
    assert 0 < resident_blocks(90, 228 << 10) <= min(geforce)

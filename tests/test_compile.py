"""Every launch setting compiles for its architecture and fits it. No GPU is needed."""

import itertools
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

from attention_pilot.kernels.engines import sm90
from attention_pilot.kernels.jit import nvrtc
from attention_pilot.kernels.tile_configs import CONFIGS

pytest.importorskip("triton")


def compiled(arch, what):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_offline.py")
    done = subprocess.run(
        [sys.executable, script, arch, what], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    "arch", ["sm80", "sm86", "sm89", "sm90", "sm100", "sm120", "gfx1100", "gfx942"]
)
def test_the_table_fits(arch):
    table, kernels = CONFIGS[arch], compiled(arch, "table")
    attention = [kernel for kernel in kernels if kernel["name"] == "attend_tiles"]
    plain = [kernel for kernel in attention if kernel["variant"].startswith("plain")]
    assert len(plain) == len(table.half) + len(table.int8)
    assert [kernel for kernel in kernels if kernel["shared"] > table.shared_memory] == []
    if arch.startswith("sm"):
        assert all(kernel["tensor_cores"] for kernel in attention)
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
    assert counts == dict.fromkeys(
        ["channel_statistics", "quantise_tiles", "attend_tiles", "pool_blocks", "mark_highest"], 1
    )


@pytest.mark.skipif(not torch.version.cuda, reason="this torch has no NVRTC")
@pytest.mark.parametrize(
    "variant", list(itertools.product((torch.float16, torch.bfloat16), (64, 128), (False, True)))
)
def test_the_hopper_kernel_compiles_without_a_toolkit(variant):
    kernel = sm90.variant(*variant)
    image, log = nvrtc.build(kernel.folder, kernel.arch, kernel.options())
    assert image.startswith(b"\x7fELF")
    # ptxas says this when it has to serialise the products or ignore the register split.
    assert "Performance Loss" not in log

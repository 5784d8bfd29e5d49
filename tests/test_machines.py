"""Machines without the usual GPU or Python get a working fallback, and advice that fits them.

The devices are pretended and the packages are stand-ins: the arithmetic is the CPU's.
"""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from in_comfyui import attended
from oracle import error, exact, qkv
from pack_plugin import ROOT
from stand_ins import KITCHEN, gpu, sage

import attention_pilot as ap
from attention_pilot.backend_loader import install_hints, loader
from attention_pilot.backend_loader.backends.bundled import Triton
from attention_pilot.backend_loader.backends.flash import Flash2, Flash4
from attention_pilot.backend_loader.backends.kitchen import Kitchen
from attention_pilot.backend_loader.backends.pytorch import Cudnn, Fused
from attention_pilot.backend_loader.backends.sage import Sage
from attention_pilot.backend_loader.backends.sparge import Sparge
from attention_pilot.core.choices import Choice, Quality
from attention_pilot.core.inputs import validated_inputs
from attention_pilot.core.problem import Kind, Problem
from attention_pilot.dispatch.context import Host
from attention_pilot.dispatch.priority import priority_list
from attention_pilot.report.records import HOST

OPTIONAL = (Triton, Sparge, Sage, Flash4, Flash2, Kitchen)
TENSORS = qkv(130, 260, dtype=torch.bfloat16)


def on(monkeypatch, platform):
    monkeypatch.setattr(
        install_hints, "sys", SimpleNamespace(**{**vars(sys), "platform": platform})
    )


def in_comfyui(choice):
    """What computed the call, and the report."""
    host = Host("slow", lambda call: exact(call.q, call.k, call.v), is_exact=False)
    call, report = validated_inputs(*TENSORS, quality=Quality.FAST), ap.Report()
    out, outcome = attended(call, choice, host, report)
    assert out is None or error(out, exact(*TENSORS)) < 0.005
    return outcome.label, report


@pytest.mark.parametrize(
    ("arch", "fallback"),
    [
        ("cpu", "PyTorch"),
        ("sm75", "PyTorch"),
        ("mps", HOST),
        ("gfx1010", HOST),
        ("gfx1100", HOST),
        ("zluda", HOST),
    ],
)
def test_every_choice_ends_in_a_result_and_a_reason(pretend, arch, fallback):
    pretend(arch, triton=arch != "gfx1100")
    pattern = ap.patterns.TopK(0.5)
    blocks = pattern.arrange(validated_inputs(*TENSORS), slice(0, 2), False).blocks.kept
    for choice in Choice:
        ran, report = in_comfyui(choice)
        assert ran == ("PyTorch" if choice is Choice.PYTORCH else fallback)
        if choice not in (Choice.AUTO, Choice.PYTORCH):
            assert any(why.backend == choice.value and why.remedy for why in report.fallbacks)
        options = {"backend": choice, "quality": "fast", "report": ap.Report()}
        assert error(ap.attention(*TENSORS, **options), exact(*TENSORS)) < 0.005
        sparse = ap.attention(*TENSORS, pattern=pattern, **options)
        assert error(sparse, exact(*TENSORS, blocks=blocks)) < 0.005


def test_bfloat16_on_turing_goes_to_kitchen_or_to_comfyui(pretend, site, monkeypatch):
    pretend("sm75")
    site.add("comfy_kitchen", KITCHEN)
    site.add("flash_attn", "raise RuntimeError('never imported')")
    monkeypatch.setattr(
        Fused, "not_supported_reasons", lambda self, call: iter(["has no fused kernel"])
    )
    assert in_comfyui(Choice.AUTO)[0] == "Kitchen INT8"
    ran, report = in_comfyui(Choice.FLASH)
    assert ran == HOST and "Flash 2: no kernel for this device" in report.summary()
    assert all("RTX 30 series" in why.remedy for why in report.fallbacks)


@pytest.mark.parametrize(("flash", "expected"), [(True, (Fused, Cudnn)), (False, (Cudnn, Fused))])
def test_cudnn_leads_on_an_rtx_card_where_torch_lacks_flash(monkeypatch, flash, expected):
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: flash)
    assert (
        priority_list.__wrapped__(Choice.PYTORCH, gpu("sm89"), False, True, True, True)[:2]
        == expected
    )


@pytest.mark.parametrize(
    ("platform", "arch", "usable"),
    [
        ("darwin", "mps", []),
        ("darwin", "cpu", []),
        ("win32", "xpu", []),
        ("win32", "zluda", []),
        ("linux", "sm61", []),
        ("linux", "sm75", [Sage, Kitchen]),
        ("linux", "gfx1030", [Sage, Flash2]),
        ("linux", "gfx942", [Triton, Sage, Flash2]),
        ("linux", "gfx1100", [Triton, Sage, Flash2, Kitchen]),
    ],
)
def test_nobody_is_told_to_install_what_cannot_run(monkeypatch, platform, arch, usable):
    on(monkeypatch, platform)
    advice = {backend: install_hints.for_missing(backend, gpu(arch)) for backend in OPTIONAL}
    assert [each for each in OPTIONAL if not advice[each].startswith("There is none")] == usable
    assert ("ROCm build" in advice[Triton]) == (arch == "zluda")


def test_a_torch_without_gpu_support_is_named_as_the_obstacle(monkeypatch):
    on(monkeypatch, "win32")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert "torch sees none. With one: Run: " in install_hints.for_missing(Triton, gpu("cpu"))
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", None)
    for backend in OPTIONAL:
        assert "this torch is built for none" in install_hints.for_missing(backend, gpu("cpu"))


def test_amd_gets_no_advice_meant_for_nvidia(pretend, site, monkeypatch):
    pretend("gfx1100", triton=False)
    on(monkeypatch, "linux")
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    site.add("comfy_kitchen", f"{KITCHEN}\nint8_attention_is_available = lambda device: False")
    radeon = gpu("gfx1100")
    assert "Reinstall torch for ROCm" in loader.load(Triton, radeon).remedy
    assert "ROCm 7.0" in loader.load(Flash2, radeon).remedy
    assert loader.load(Kitchen, radeon).remedy.startswith("On AMD")
    assert (
        loader.load(Sage, radeon).remedy == f"Run: {install_hints.installer_command('--install')}"
    )
    assert "Choose another" in install_hints.for_failure(
        Sage, radeon, Problem(Kind.WRONG, "error 0.9")
    )


def test_a_portable_build_in_a_folder_of_any_name_with_a_legacy_code_page(site, tmp_path):
    """As git checks it out on Windows, and as ComfyUI's portable build starts its Python."""
    pack = tmp_path / "\u041c\u043e\u0438 \u6a21\u578b (100%)" / "attention pilot"
    shutil.copytree(ROOT, pack, ignore=shutil.ignore_patterns(".*", "__pycache__", "docs", "tests"))
    for file in pack.rglob("*.py"):
        file.write_bytes(file.read_bytes().replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"))
    files = sage()
    files["__init__.py"] += "import sys; assert sys.flags.no_user_site; print('\\u26a1', __file__)"
    site.add("sageattention", files)
    script = """
import json, runpy, sys
runpy.run_path(sys.argv[1])["load_package"]()
from attention_pilot.backend_loader import loader
from attention_pilot.backend_loader.backends import sage, sparge
from attention_pilot.core.device import Device
sys.modules["spas_sage_attn"] = None
found = (loader.diagnose(x, Device("cpu", "GPU", "sm89")) for x in (sage.Sage, sparge.Sparge))
print(json.dumps([problem and f"{problem} {problem.remedy}" for problem in found]))
"""
    environment = {"PYTHONPATH": str(site.folder), "PYTHONIOENCODING": "cp1252"}
    printed = subprocess.check_output(
        [sys.executable, "-s", "-c", script, pack / "standalone.py"],
        env=os.environ | environment,
    )
    of_sage, of_sparge = json.loads(printed)
    assert of_sage is None
    assert (
        install_hints.quoted([sys.executable, "-s", str(pack / "install.py"), "--add"]) in of_sparge
    )

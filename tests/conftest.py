import os
import shutil
import sys
from collections import Counter
from pathlib import Path

import cuda_emulator
import pytest
import torch
from comfy_server import running
from demo import TEST_MODEL
from engines import kernel  # noqa: F401
from in_comfyui import flaky, node, render, sample, stock, wan  # noqa: F401
from pack_plugin import ROOT
from stand_ins import StandIns, gpu

from attention_pilot.backend_loader import loader
from attention_pilot.backend_loader.backends.bundled import Bundled, Triton
from attention_pilot.backend_loader.backends.pytorch import Cudnn
from attention_pilot.core.costs import FORCE_SPARSE
from attention_pilot.core.problem import Kind, Problem
from attention_pilot.dispatch import autotune, loop, priority, timings
from attention_pilot.report import report


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Keep the tests' probe results out of the user's cache."""
    os.environ.setdefault("ATTENTION_PILOT_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def _no_call_is_too_short(monkeypatch, request):
    """The tests' calls are tiny, and must reach the backends all the same."""
    if not request.node.get_closest_marker("defaults"):
        monkeypatch.setattr(autotune, "SHORT_CALL_SECONDS", 0.0)


@pytest.fixture
def sparsity_pays(monkeypatch):
    """Below a density of 0.8, even for a tiny call."""
    monkeypatch.setenv(FORCE_SPARSE, "1")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def comfyui():
    folder = Path(os.environ.get("COMFYUI_PATH", ROOT / ".dev" / "ComfyUI"))
    if not folder.exists():
        pytest.fail("These tests need ComfyUI: run scripts/test.py, or set COMFYUI_PATH.")
    return folder


@pytest.fixture(scope="session")
def comfy(comfyui):
    """ComfyUI, which samples on the CPU unless a test also takes `comfy_device`."""
    sys.path.insert(0, str(comfyui))
    import comfy.cli_args

    # On import it picks its attention function and its offloading, so a GPU is hidden only after.
    comfy.cli_args.args.cpu = not torch.cuda.is_available()
    import comfy.ldm.modules.attention
    import comfy.sample
    import comfy.samplers

    memory = comfy.model_management
    memory.cpu_state, memory.vram_state = memory.CPUState.CPU, memory.VRAMState.DISABLED
    return comfy


@pytest.fixture
def comfy_device(comfy, monkeypatch, request):
    """Where ComfyUI samples during this test: on the GPU if it is marked `gpu`."""
    memory = comfy.model_management
    if request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(memory, "cpu_state", memory.CPUState.GPU)
        monkeypatch.setattr(memory, "vram_state", memory.VRAMState.NORMAL_VRAM)
    with torch.inference_mode():  # as ComfyUI runs every node, and moves weights
        yield memory.get_torch_device()
        memory.unload_all_models()


@pytest.fixture(scope="session")
def server(comfyui, _private_cache):
    """One running ComfyUI, for the tests of the xdist group "server"."""
    with running(sys.executable, comfyui, "My pack v1.2 (copy)", other_nodes=TEST_MODEL) as server:
        yield server


@pytest.fixture
def install(server):
    """`install(name, code)` gives the server a stand-in package until the test ends."""

    def install(name, code):
        (server.site / name).mkdir()
        (server.site / name / "__init__.py").write_text(code, "utf-8")

    yield install
    for package in server.site.iterdir():
        shutil.rmtree(package)
    server.request("/attention_pilot/check", {"backends": ["Flash 2", "Flash 4"]})
    server.wait_for(lambda: not server.request("/attention_pilot/status")["checking"], 300)


@pytest.fixture
def fresh(monkeypatch, tmp_path):
    """A process that has loaded, cached and logged nothing yet."""
    monkeypatch.setattr(loader, "_loaded", {})
    monkeypatch.setattr(loader, "_untested", Counter())
    monkeypatch.setattr(report, "_logged", set())
    monkeypatch.setattr(timings, "_known", {})
    loop._on_pypi.cache_clear()
    monkeypatch.setenv("ATTENTION_PILOT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def site(monkeypatch, tmp_path, fresh):
    """Hides the optional packages, and installs stand-ins: `site.add(name, files)`."""
    folder = StandIns(tmp_path / "site", monkeypatch)
    yield folder
    folder.unload()


@pytest.fixture
def pretend(site, monkeypatch):
    """`pretend("sm89")`: dispatch takes the CPU for that GPU, and runs Triton's interpreter.

    cuDNN has no kernel there, nor have the CUDA engines, unless the RTX one is `emulated`.
    """
    if torch.cuda.is_available():
        pytest.skip("needs Triton's interpreter")

    def pretend(arch, triton=True, emulated=False):
        def probe(backend, *_):  # test_loader.py covers the real one
            is_cuda = issubclass(backend, Bundled) and backend is not Triton
            absent = backend is Cudnn or (is_cuda and not emulated)
            return Problem(Kind.NO_KERNEL, "pretended") if absent else None

        for module in (autotune, loop, priority, timings):
            monkeypatch.setattr(module, "describe", lambda device: gpu(arch))
        if emulated:
            cuda_emulator.install(monkeypatch)
        monkeypatch.setattr(loader, "cached_probe", probe)
        monkeypatch.setattr(Bundled, "installed", classmethod(lambda cls: triton))

    return pretend

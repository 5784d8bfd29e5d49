"""The loader tells its four problems apart, through real child processes and stand-in packages."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import stand_ins
import torch
from oracle import qkv
from pack_plugin import ROOT
from stand_ins import gpu, sage

import attention_pilot as ap
from attention_pilot.backend_loader import child, install_hints, loader, probe_cache
from attention_pilot.backend_loader.backends.bundled import Triton
from attention_pilot.backend_loader.backends.flash import Flash2, Flash4
from attention_pilot.backend_loader.backends.kitchen import Kitchen
from attention_pilot.backend_loader.backends.sage import Sage
from attention_pilot.backend_loader.backends.sparge import Sparge
from attention_pilot.core import cache, device
from attention_pilot.core.inputs import validated_inputs
from attention_pilot.core.problem import Kind, Problem, Unusable
from attention_pilot.dispatch import autotune, loop, priority, timings
from attention_pilot.installer import doctor
from attention_pilot.kernels.jit import private_triton

RTX_4090 = gpu("sm89")


@pytest.fixture
def children(monkeypatch):
    """The child processes started so far."""
    started, run = [], probe_cache.run_in_child
    monkeypatch.setattr(
        probe_cache, "run_in_child", lambda *a, **k: started.append(k) or run(*a, **k)
    )
    return started


def test_not_installed(site, children):
    problem = loader.load(Sparge, RTX_4090)
    assert problem.kind is Kind.MISSING
    assert "github.com/thu-ml/SpargeAttn" in problem.remedy
    assert sys.executable in problem.remedy and "--add" in problem.remedy
    assert "pip install" not in problem.remedy  # PyPI does not have it
    assert not children


@pytest.mark.parametrize(
    ("code", "detail"),
    [
        (
            "raise OSError('DLL load failed:\\n\\x1b[1m_fused')",
            "OSError: DLL load failed: [1m_fused",
        ),
        ("raise SystemExit(3)", "SystemExit: 3"),
        ("", "has no attribute 'sageattn'"),
    ],
)
def test_import_fails(site, code, detail):
    site.add("sageattention", code, version="2.2.0+torch2.9")
    problem = loader.load(Sage, RTX_4090)
    assert problem.kind is Kind.BROKEN
    assert detail in problem.detail
    assert "2.2.0+torch2.9" in problem.remedy
    assert f"torch {torch.__version__.partition('+')[0]}" in problem.remedy
    assert "Traceback" in problem.traceback
    assert "sageattention" not in sys.modules


@pytest.mark.parametrize(
    ("body", "detail"),
    [
        ("return attend(q, k, v, None, is_causal)", "error"),  # drops the scale
        ("return attend(q, k, v, sm_scale) * torch.nan", "error nan"),
        ("return attend(q, k, v, sm_scale).roll(int(not q.is_contiguous()), 2)", "error"),
        ("return attend(q, k[:, :, :128], v[:, :, :128], sm_scale)", "error"),  # drops the tail
        ("return attend(q, k.sub_(1), v, sm_scale)", "overwrote its inputs"),
        ("return attend(q, k, v, sm_scale)[0]", "of shape"),
    ],
)
def test_wrong_values(site, body, detail):
    site.add("sageattention", sage(body))
    problem = loader.load(Sage, RTX_4090)
    assert problem.kind is Kind.WRONG
    assert detail in problem.detail


def test_a_build_that_ends_the_process_is_probed_once(site, children):
    site.add("sageattention", sage("import os; os._exit(7)"))
    problem = loader.diagnose(Sage, RTX_4090)
    assert (problem.kind, problem.detail) == (Kind.BROKEN, "its test ended the process with code 7")
    assert loader.diagnose(Sage, RTX_4090) == problem
    assert len(children) == 1


@pytest.mark.parametrize("failure", ["raise TypeError('unexpected argument')", "os._exit(3)"])
def test_a_capability_that_fails_costs_only_the_calls_that_need_it(site, monkeypatch, failure):
    site.add("comfy_kitchen", f"{stand_ins.KITCHEN}\nimport os\ndef sol_attn(*_, **__): {failure}")
    for module in (autotune, loop, priority, timings):
        monkeypatch.setattr(module, "describe", lambda device: gpu("sm75"))
    tensors, report = qkv(256, 256, 128, dtype=torch.float16), ap.Report()
    ap.attention(*tensors, backend="kitchen", quality="high", report=report)
    assert report.calls == {"Kitchen INT8": 1} and not report.fallbacks

    kitchen = loader.load(Kitchen, gpu("sm75"))
    sparse = replace(validated_inputs(*tensors), pattern=ap.patterns.TopK(0.5), binding=False)
    assert kitchen.problem_with(sparse).kind is Kind.BROKEN
    rows = doctor.tabulate(gpu("sm75"), {Kitchen: kitchen.partial_problem})["backends"]
    (row,) = [row for row in rows if row["name"] == "Kitchen"]
    assert row["state"] == "ready, but not for sparse calls"
    assert ("Update Attention Pilot" in row["remedy"]) == ("TypeError" in failure)


def test_upstream_sage_on_turing_has_no_kernel(site):
    site.add("sageattention", sage("raise ValueError('Unsupported CUDA architecture: sm75')"))
    problem = loader.load(Sage, gpu("sm75"))
    assert problem.kind is Kind.NO_KERNEL and "woct0rdho" in problem.remedy


@pytest.mark.parametrize("mishap", ["slow", "killed", "not started", "no torch"])
def test_a_probe_that_came_to_no_result_is_not_held_against_the_backend(site, tmp_path, mishap):
    (busy := tmp_path / "busy").touch()
    act = "time.sleep(600)" if mishap == "slow" else "os.kill(os.getpid(), 9)"
    fail = f"import os, time\n    if os.path.exists({str(busy)!r}): {act}"
    site.add("sageattention", sage(f"{fail}\n    return attend(q, k, v, sm_scale, is_causal)"))
    with pytest.MonkeyPatch.context() as patch:
        if mishap == "slow":
            patch.setattr(probe_cache, "TIME_LIMIT", 1)
        elif mishap == "not started":
            patch.setattr(sys, "executable", str(tmp_path / "absent"))
        elif mishap == "no torch":
            patch.setattr(child, "_ROOT", tmp_path)
        problem = loader.load(Sage, RTX_4090)
    assert problem.kind is Kind.UNTESTED and "install" not in problem.remedy
    assert not probe_cache.is_stored(Sage, RTX_4090)
    busy.unlink()
    ap.Session()
    assert isinstance(loader.load(Sage, RTX_4090), Sage)


def test_a_build_that_always_hangs_is_given_up_until_a_restart(site, monkeypatch, children):
    monkeypatch.setattr(probe_cache, "TIME_LIMIT", 0.1)
    site.add("sageattention", "import time; time.sleep(600)")
    for _ in range(5):
        ap.Session()
        assert loader.load(Sage, RTX_4090).kind is Kind.UNTESTED
    assert len(children) == 3


def test_a_new_driver_is_probed_afresh(monkeypatch):
    before = probe_cache.fingerprint(Sage, RTX_4090)
    monkeypatch.setattr(probe_cache, "driver_version", lambda: "999.1")
    assert probe_cache.fingerprint(Sage, RTX_4090) != before


def test_importing_the_private_triton_changes_no_probes_key(monkeypatch, tmp_path):
    (tmp_path / "triton").mkdir()
    (tmp_path / "triton" / "__init__.py").touch()
    monkeypatch.setattr(private_triton, "FOLDER", tmp_path)
    monkeypatch.setattr(private_triton, "version", lambda: "3.6.0")
    monkeypatch.setitem(sys.modules, "triton", None)
    before = probe_cache.fingerprint(Triton, RTX_4090)
    del sys.modules["triton"]
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    private_triton.import_triton()
    assert probe_cache.fingerprint(Triton, RTX_4090) == before and str(tmp_path) in before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_child_ends_with_its_parent(tmp_path):
    (tmp_path / "sageattention").mkdir()
    told = tmp_path / "pid"
    hang = f"import os, time; open({str(told)!r}, 'w').write(str(os.getpid())); time.sleep(120)"
    (tmp_path / "sageattention" / "__init__.py").write_text(hang)
    code = f"""
import runpy, sys
sys.path.insert(0, {str(tmp_path)!r})
runpy.run_path({str(ROOT / "standalone.py")!r})["load_package"]()
from attention_pilot.backend_loader import child, probe
gpu = {{"where": "cpu", "name": "GPU", "arch": "sm89"}}
child.run_in_child(probe.probe, 120, title="Sage", device=gpu, skipped=[])
"""

    def soon(holds):
        return any(holds() or time.sleep(0.1) for _ in range(900))

    def has_ended():
        status = Path("/proc", told.read_text(), "stat")
        with contextlib.suppress(OSError):
            return status.read_text().split()[2] == "Z"
        return True

    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path) as parent:
        has_begun = soon(lambda: told.exists() and told.read_text())
        parent.terminate()
    assert has_begun and soon(has_ended)


def test_the_cache_drops_what_nothing_reads_and_no_file_of_anothers(monkeypatch, tmp_path):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("ATTENTION_PILOT_CACHE", "~/shared")
    for key in ("read", "unread"):
        cache.write("cubin", key, b"1")
    (theirs := tmp_path / "shared" / "notes.txt").touch()
    for file in theirs.parent.iterdir():
        os.utime(file, (0, 0))
    cache.read("cubin", "read")
    cache.write("probe", "new", b"2")
    assert cache.read("cubin", "read") and not cache.read("cubin", "unread") and theirs.exists()


def test_a_build_for_another_gpu(site):
    message = "CUDA error: no kernel image is available for execution on the device"
    site.add("sageattention", sage(f"print({message!r}, flush=True); import os; os._exit(1)"))
    assert loader.load(Sage, RTX_4090).kind is Kind.NO_KERNEL


def test_sage_without_the_extension_blames_the_build(site):
    site.add("sageattention", sage(sm89=False))
    problem = loader.load(Sage, gpu("sm120"))
    assert problem.kind is Kind.NO_KERNEL
    assert "this build lacks the sm89 kernel" in problem.detail
    assert "--add" in problem.remedy
    assert Sage.load(gpu("sm86")).label(None) == "Sage 2"


def test_sage_hides_no_import_error(site):
    site.add("sageattention", sage(sm89=False) | {"_qattn_sm89.py": "raise ImportError('symbol')"})
    with pytest.raises(ImportError, match="symbol"):
        Sage.load(RTX_4090)


@pytest.mark.parametrize("layout", ["upstream", "fork", "abi3"])
@pytest.mark.parametrize(("arch", "needs"), [("sm86", 80), ("sm120", 89), ("sm90", 90)])
def test_sparge_layouts(site, layout, arch, needs):
    site.add("spas_sage_attn", stand_ins.sparge(layout, [needs], None))
    assert isinstance(Sparge.load(gpu(arch)), Sparge)
    site.add("spas_sage_attn", stand_ins.sparge(layout, {80, 89, 90} - {needs}, None))
    with pytest.raises(Unusable, match=f"lacks the sm{needs} kernel"):
        Sparge.load(gpu(arch))


def test_an_amd_card_is_not_taken_for_an_nvidia_one(site, monkeypatch, children):
    card = SimpleNamespace(name="Radeon RX 9070", major=12, minor=0, gcnArchName="gfx1201:xnack-")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    radeon = device._describe_gpu.__wrapped__(0)
    assert (radeon.arch, radeon.sm) == ("gfx1201", 0)
    assert "NVIDIA" in loader.diagnose(Sparge, radeon).remedy
    site.add("spas_sage_attn", stand_ins.sparge("fork", [89], None))
    assert loader.diagnose(Sparge, radeon).kind is Kind.NO_KERNEL
    assert Triton.supports(radeon) and not children


def test_turing_is_declined_before_anything_compiles(site, children):
    assert loader.load(Triton, gpu("sm75")).kind is Kind.NO_KERNEL
    assert not children


@pytest.mark.parametrize(
    ("torch_version", "advice"),
    [("2.6.0+cu126", "Update torch to 2.7"), ("2.11.0", "Reinstall the Triton that suits torch")],
)
def test_an_old_triton_is_declined(monkeypatch, torch_version, advice):
    with pytest.raises(Unusable, match=r"Triton 3\.2\.0 is older than 3\.3") as raised:
        Triton(gpu("sm120"), SimpleNamespace(__version__="3.2.0"))
    monkeypatch.setattr(torch, "__version__", torch_version)
    assert advice in install_hints.for_failure(Triton, gpu("sm120"), raised.value.problem)


@pytest.mark.parametrize(
    ("arch", "triton", "blamed"),
    [("sm120", "3.2.0", True), ("sm120", "3.3.0a0", False), ("sm89", "3.2.0", False)],
)
def test_sage_is_not_blamed_for_a_triton_that_lacks_the_gpu(monkeypatch, arch, triton, blamed):
    monkeypatch.setattr(Triton, "version", lambda: triton)
    abort = Problem(Kind.BROKEN, "its test ended the process with code -6", traceback="LLVM ERROR")
    remedy = install_hints.for_failure(Sage, gpu(arch), abort)
    assert remedy.startswith(f"Triton {triton} cannot compile for this GPU") == blamed


def test_flash_4_does_not_pass_for_flash_2(site):
    site.add("flash_attn", stand_ins.FLASH_4)
    assert Flash4.installed() and not Flash2.installed()


def test_verdicts_are_kept_by_gpu_and_build(site, children):
    site.add("sageattention", sage())
    assert isinstance(loader.load(Sage, RTX_4090), Sage)
    assert loader.diagnose(Sage, RTX_4090) is None
    assert len(children) == 1
    assert loader.diagnose(Sage, gpu("sm86")) is None
    site.add("sageattention", sage("return q"))  # another build, under the same version
    assert loader.diagnose(Sage, RTX_4090).kind is Kind.WRONG
    assert len(children) == 3


def test_a_full_gpu_is_not_held_against_a_backend(site, tmp_path):
    (full := tmp_path / "full").touch()
    fail = f"import os\n    if os.path.exists({str(full)!r}): raise torch.OutOfMemoryError('CUDA out of memory')"  # noqa: E501
    site.add("sageattention", sage(f"{fail}\n    return attend(q, k, v, sm_scale, is_causal)"))
    assert "Free some GPU memory" in loader.load(Sage, RTX_4090).remedy
    full.unlink()
    ap.Session()
    assert isinstance(loader.load(Sage, RTX_4090), Sage)


@pytest.mark.parametrize("damage", [b"", b"\xff\xfe\x00", b"null", b"0123\nnull"])
def test_a_damaged_cache_reads_as_empty(fresh, damage):
    cache.write("verdict", "key", b"[1]")
    assert cache.read("verdict", "key") == b"[1]"
    (file,) = cache.folder().iterdir()
    file.write_bytes(damage)
    assert cache.read("verdict", "key") is None


def test_an_unwritable_cache_is_harmless(site, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ATTENTION_PILOT_CACHE", str(tmp_path / "file" / "cache"))
    site.add("sageattention", sage())
    assert isinstance(loader.load(Sage, RTX_4090), Sage)


BUILDS_A_LAUNCHER = """
import os, sysconfig
from triton.runtime.build import compile_module_from_src
os.environ.pop("CC", None)
{damage}
source = "#include <Python.h>"  # on a line of its own, which no traceback quotes
compile_module_from_src(source, "launcher")
"""


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
@pytest.mark.parametrize(
    ("damage", "advice"),
    [
        ("sysconfig.get_paths = lambda **_: {'include': __path__[0]}", "needs Python's headers in"),
        ("os.environ['PATH'] = ''", "needs a C compiler"),
    ],
)
def test_what_tritons_own_build_step_lacks_is_named(site, damage, advice):
    site.add("sageattention", BUILDS_A_LAUNCHER.format(damage=damage))
    assert advice in loader.load(Sage, RTX_4090).remedy


def not_found(length):
    """What Windows raises for a path of this length."""
    path = "C:\\Users\\a" + "\\cache.dir" * (length // 10 - 1)
    return f"FileNotFoundError: {FileNotFoundError(2, 'No such file or directory', path)}"


@pytest.mark.parametrize(
    ("platform", "failure", "advice"),
    [
        ("linux", "fatal error: Python.h: No such file", "-dev"),
        ("win32", "include file 'Python.h' not found", "'include' and 'libs'"),
        ("linux", "RuntimeError: Failed to find C compiler.", "gcc"),
        ("win32", "RuntimeError: Failed to find C compiler.", "triton-windows"),
        ("win32", "[WinError 206] The filename or extension is too long", "TRITON_CACHE_DIR"),
        ("win32", "tcc: error: library 'python312' not found", "'include' and 'libs'"),
        ("win32", 'LNK1104: Datei "python312.lib" kann nicht ...', "'include' and 'libs'"),
        ("linux", "In file included from /usr/include/Python.h:12,", "another torch or GPU"),
        ("win32", r"Input file 'C:\Users\??\Temp\a.ptx' could not be opened", "variable TEMP"),
        ("win32", not_found(270), "TRITON_CACHE_DIR"),
        ("win32", not_found(250), "another torch or GPU"),
        ("linux", "ModuleNotFoundError: No module named 'triton'", "It needs Triton. Run: "),
        ("win32", "ImportError: DLL load failed", "woct0rdho/SageAttention/releases"),
    ],
)
def test_remedies_name_the_real_obstacle(monkeypatch, platform, failure, advice):
    monkeypatch.setattr(
        install_hints, "sys", SimpleNamespace(**{**vars(sys), "platform": platform})
    )
    assert advice in install_hints.for_failure(Sage, RTX_4090, Problem(Kind.BROKEN, failure))


@pytest.mark.parametrize(
    ("platform", "typed"),
    [("linux", "'/a b/python' --add 'x>=1'"), ("win32", '"/a b/python" --add "x>=1"')],
)
def test_commands_are_quoted_for_the_shell(monkeypatch, platform, typed):
    monkeypatch.setattr(install_hints, "sys", SimpleNamespace(platform=platform))
    assert install_hints.quoted(["/a b/python", "--add", "x>=1"]) == typed

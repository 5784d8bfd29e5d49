"""What the panel is told of the backends. Stand-in packages show how the checks behave."""

import importlib
import threading
import time

import psutil
import pytest
from stand_ins import gpu, sage

from attention_pilot.backend_loader import install_hints, loader, probe_cache
from attention_pilot.backend_loader.backends.bundled import Triton
from attention_pilot.backend_loader.backends.flash import Flash2, Flash4
from attention_pilot.backend_loader.backends.pytorch import Cudnn, Fused
from attention_pilot.backend_loader.backends.sage import Sage
from attention_pilot.backend_loader.backends.sparge import Sparge
from attention_pilot.core.choices import Choice, Quality
from attention_pilot.core.problem import Kind, Problem
from attention_pilot.installer import doctor
from attention_pilot.nodes.page.checkup import Checkup
from attention_pilot.nodes.page.status import command_in, outlook, status
from attention_pilot.nodes.page.ticket import anonymous

RTX_4090 = gpu("sm89")
MISSING, BROKEN = Problem(Kind.MISSING), Problem(Kind.BROKEN, "DLL load failed")
NOTHING_FAST = "only PyTorch's kernels work on this machine"
QUANTISES = "it quantises, which exact forbids"


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_reading_the_status_starts_no_probe(site, monkeypatch):
    site.add("sageattention", sage())
    monkeypatch.setattr(probe_cache, "run_in_child", lambda *a, **k: pytest.fail("it probed"))
    told = status(Checkup(lambda: False, lambda: None), [RTX_4090])
    states = {row["name"]: row["state"] for row in told["devices"][0]["backends"]}
    assert states["Sage"] == "not tested yet"
    assert states["Sparge"] == "not installed" and states["PyTorch"] == "ready"
    assert told["outlooks"]["Sage"]["fast"]["untested"] == "Sage"
    assert told["outlooks"]["Auto"]["fast"]["state"] == "untested"


def test_a_job_ends_a_probe_which_starts_over_afterwards(site, tmp_path):
    pid, hang = tmp_path / "pid", tmp_path / "hang"
    hang.touch()
    code = f"""
        import os, pathlib, time
        pathlib.Path({str(pid)!r}).write_text(str(os.getpid()))
        time.sleep(100 * os.path.exists({str(hang)!r}))
        raise ImportError("the second attempt")
    """
    site.add("sageattention", code)
    job = threading.Event()
    checkup = Checkup(job.is_set, lambda: None)
    checkup.start([(Sage, RTX_4090)])
    until(lambda: pid.exists() and pid.read_text())
    job.set()
    began = time.monotonic()
    until(lambda: checkup.progress()["waiting"])
    assert time.monotonic() - began < 20 and not psutil.pid_exists(int(pid.read_text()))
    assert Sage not in checkup.findings(RTX_4090)  # being ended is no verdict
    hang.unlink()
    job.clear()
    until(lambda: checkup.progress() is None)
    assert "the second attempt" in checkup.findings(RTX_4090)[Sage].detail


def test_a_check_that_raises_is_shown_and_the_next_one_runs(site, monkeypatch):
    monkeypatch.setattr(loader, "recheck", lambda backend, device: 1 / 0)
    checkup = Checkup(lambda: False, lambda: None)
    checkup.start([(Sage, RTX_4090), (Sparge, RTX_4090)])
    until(lambda: checkup.progress() is None)
    findings = checkup.findings(RTX_4090)
    assert "ZeroDivisionError" in findings[Sage].detail and findings[Sparge].kind is Kind.BROKEN


def test_a_backend_installed_since_the_start_is_loaded_after_a_recheck(site):
    assert loader.load(Sage, RTX_4090).kind is Kind.MISSING
    site.add("sageattention", sage())
    assert loader.load(Sage, RTX_4090).kind is Kind.MISSING
    assert loader.recheck(Sage, RTX_4090) is None
    assert isinstance(loader.load(Sage, RTX_4090), Sage)


def test_a_mended_backend_needs_a_restart_if_the_faulty_copy_is_imported(site):
    site.add("sageattention", sage("return q"))
    importlib.import_module("sageattention")  # as ComfyUI does when it starts
    assert loader.recheck(Sage, RTX_4090).kind is Kind.WRONG
    (site.folder / "sageattention" / "__init__.py").write_text(sage()["__init__.py"])
    assert loader.recheck(Sage, RTX_4090).remedy == "Restart ComfyUI."
    assert isinstance(loader.load(Sage, RTX_4090), Problem)


def test_a_full_gpu_does_not_take_a_working_backend_away(fresh, monkeypatch):
    working = loader.load(Fused, RTX_4090)
    full = Problem(Kind.BROKEN, "CUDA out of memory")
    monkeypatch.setattr(loader, "diagnose", lambda *a, **k: full)
    assert loader.recheck(Fused, RTX_4090) is full
    assert loader.load(Fused, RTX_4090) is working


@pytest.mark.parametrize(
    ("choice", "quality", "found", "expected"),
    [
        ("Auto", "fast", {Sage: None}, ("auto", None, None)),
        ("Auto", "fast", {Cudnn: None}, ("unusable", "PyTorch", NOTHING_FAST)),
        ("Auto", "exact", {Sage: None, Triton: BROKEN}, ("unusable", "PyTorch", NOTHING_FAST)),
        ("Sage", "fast", {Sage: None}, ("ready", "Sage", None)),
        ("Sage", "fast", {Triton: None}, ("unusable", "Triton-sparse", "not installed")),
        ("Sage", "exact", {Sage: None}, ("ruled out", "PyTorch", QUANTISES)),
        ("Flash", "fast", {Flash4: BROKEN, Flash2: None}, ("ready", Flash2.title, None)),
        ("Flash", "fast", {Flash2: BROKEN}, ("unusable", "PyTorch", "installed but broken")),
    ],
)  # fmt: skip
def test_what_a_choice_can_expect(choice, quality, found, expected):
    findings = dict.fromkeys(doctor.listed(RTX_4090), MISSING) | {Fused: None} | found
    told = outlook(Choice(choice), Quality(quality), RTX_4090, findings)
    assert (told["state"], told["runs"], told["reason"]) == expected


def test_the_command_is_cut_out_of_a_remedy(monkeypatch):
    monkeypatch.setattr(install_hints.sys, "executable", "/My Python/python")
    add = install_hints.installer_command("--add", "WHEEL_OR_FOLDER")
    assert command_in(install_hints.for_missing(Sage, RTX_4090)) == add
    pinned = install_hints.installer_command("--add", "triton>=3.6, <3.7")
    assert command_in(f"Reinstall it: {pinned} and restart") == pinned
    assert command_in(f"Run: {install_hints.installer_command()}") is not None
    assert command_in("Restart ComfyUI.") is None


@pytest.mark.parametrize(
    ("home", "text", "expected"),
    [
        ("/home/ann", "'/home/ann/ComfyUI/x.py'", "'~/ComfyUI/x.py'"),
        ("/data/u17/", "/data/u17/venv /data/u170", "~/venv /data/u170"),
        (r"C:\Users\Ann Lee", r"c:/users/ann lee/a 'C:\\Users\\Ann Lee\\b'", r"~/a '~\\b'"),
        (r"C:\Users\Ann Lee", r"C:\Users\ANNLEE~1\Temp", r"C:\Users\<user>\Temp"),
        ("/home/ann", "/mnt/c/Users/A. Lee/x", "/mnt/c/Users/<user>/x"),
        ("/home/ann", "/tmp/torchinductor_ann/x cannot", "/tmp/torchinductor_<user>/x cannot"),
        ("/", "/opt/ComfyUI", "/opt/ComfyUI"),
    ],
)
def test_a_ticket_names_nobody(home, text, expected):
    assert anonymous(text, home, {"ann", ""}) == expected

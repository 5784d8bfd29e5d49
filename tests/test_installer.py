"""`install.py` and `doctor`. Installations are real, into a scratch environment, with no index."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import stand_ins
import torch
from pack_plugin import ROOT
from stand_ins import gpu

from attention_pilot.backend_loader import install_hints
from attention_pilot.backend_loader.backends import bundled, flash
from attention_pilot.backend_loader.backends.sage import Sage
from attention_pilot.backend_loader.child import Outcome
from attention_pilot.core.problem import Kind, Problem
from attention_pilot.installer import build, command, compiler, packages, pip
from attention_pilot.kernels.jit import private_triton

RTX_4090 = gpu("sm89")


def run(*arguments, python=sys.executable, **environment):
    return subprocess.run(
        [python, *map(str, arguments)], cwd=ROOT, env=os.environ | environment,
        stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace",
    )  # fmt: skip


def wheel(folder, name, version, needs=(), code=""):
    path = folder / f"{name}-{version}-py3-none-any.whl"
    info = f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{name}/__init__.py", code)
        archive.writestr(
            f"{info}/METADATA", "\n".join(metadata + [f"Requires-Dist: {need}" for need in needs])
        )
        archive.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any"
        )
        archive.writestr(f"{info}/RECORD", f"{name}/__init__.py,,\n{info}/METADATA,,\n")
    return path


@pytest.fixture
def scratch(tmp_path):
    """A Python that sees this one's packages, and installs into a folder of its own."""
    folder = tmp_path / "env with späces"
    venv.create(folder)
    paths = sysconfig.get_paths("venv", vars={"base": folder, "platbase": folder})
    Path(paths["purelib"], "outer.pth").write_text(sysconfig.get_path("purelib"))
    python = str(Path(paths["scripts"], Path(sys.executable).name))
    return SimpleNamespace(python=python, site=Path(paths["purelib"]))


@pytest.fixture
def machine(monkeypatch, site):
    """Runs `install.py --dry-run` on a pretended RTX 4090."""
    monkeypatch.setattr(command, "local_devices", lambda: [RTX_4090])
    monkeypatch.setattr(compiler, "obstacle", lambda gpus: None)
    return lambda *arguments: command.main([*map(str, arguments), "--dry-run"])


def test_no_arguments_and_doctor_print_the_same_report(tmp_path):
    (tmp_path / "triton.py").write_text("raise OSError('\u627e\u4e0d\u5230 DLL')", "utf-8")
    environment = {"PYTHONPATH": str(tmp_path), "PYTHONIOENCODING": "cp437"}
    install, doctor = run("install.py", **environment), run(ROOT, "doctor", **environment)
    assert install.returncode == doctor.returncode == 0
    assert doctor.stdout in install.stdout
    assert "Triton-sparse: installed but broken (OSError: " in doctor.stdout
    assert "Traceback" not in doctor.stdout


def test_doctor_as_json_and_with_tracebacks(site):
    site.add("spas_sage_attn", "print('chatter'); raise ImportError('undefined symbol: _ZN3c10')")
    report = json.loads(run(ROOT, "doctor", "--json", PYTHONPATH=str(site.folder)).stdout)
    rows = {row["name"]: row for row in report["devices"][0]["backends"]}
    assert rows["PyTorch"]["state"] == "ready"
    assert rows["Sparge"]["state"] == "installed but broken"
    assert "undefined symbol" in rows["Sparge"]["detail"] and rows["Sparge"]["runs_instead"]
    assert "| Traceback" in command.doctor.render(report, tracebacks=True)


def test_without_torch_it_explains_and_exits_0():
    done = run("-S", "install.py")
    assert done.returncode == 0 and "the Python that runs ComfyUI" in done.stdout


def test_add_installs_a_wheel_and_probes_it_and_leaves_torch(scratch, tmp_path):
    file = wheel(tmp_path, "sageattention", "2.2.0", ["torch==1.0"], "raise OSError('bad ABI')")
    done = run("install.py", "--add", file, python=scratch.python, PIP_NO_INDEX="1")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Sage: installed but broken (OSError: bad ABI)" in done.stdout
    assert sorted(path.name for path in scratch.site.glob("*-info")) == [
        "sageattention-2.2.0.dist-info"
    ]


@pytest.mark.parametrize("tool", ["pip", "uv"])
def test_a_dependency_on_another_torch_changes_nothing(scratch, tmp_path, tool):
    wheel(tmp_path, "torch", "1.0")
    wheel(tmp_path, "harmless", "1.0")
    wheel(tmp_path, "demanding", "1.0", ["torch==1.0"])
    script = f"""
import importlib.util, runpy, sys
runpy.run_path("standalone.py")["load_package"]()
from attention_pilot.installer.pip import Installation
if {tool!r} == "uv":
    sys.modules["pip"] = None
options = ("--no-index", "--find-links", {str(tmp_path)!r})
print([Installation(name, lambda name: True, options=options).run(False)
       for name in ("harmless", "demanding")])
"""
    done = run("-c", script, python=scratch.python, UV_NO_CACHE="1")
    assert done.stdout.endswith("[True, False]\n") and f"-m {tool} " in done.stdout
    assert [path.name for path in scratch.site.glob("*-info")] == ["harmless-1.0.dist-info"]


def test_a_pip_that_fails_in_a_legacy_code_page_is_followed_by_nothing(
    tmp_path, monkeypatch, capfd
):
    (tmp_path / "pip.py").write_text(
        "import os, sys\n"
        "print(sys.argv[1], file=open(__file__ + '.log', 'a'), flush=True)\n"
        "os.write(1, b'ung\\x81ltig')\n"
        "sys.exit(1)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(command, "build", lambda devices: None)
    monkeypatch.setattr(command.doctor, "local_devices", list)
    assert command.main(["--add", str(wheel(tmp_path, "sageattention", "2.2.0"))]) == 1
    assert (tmp_path / "pip.py.log").read_text() == "install\n"
    printed = capfd.readouterr().out
    assert "ltig" in printed and "An installation failed" in printed


def test_install_adds_what_pypi_has(machine, monkeypatch, capsys):
    monkeypatch.setattr(bundled.Bundled, "is_shared", classmethod(lambda cls: False))
    assert machine("--install") == 0
    specs = [line.split()[-1].strip("'") for line in capsys.readouterr().out.splitlines()]
    assert specs == ["triton==3.6.0", "sageattention==1.0.6", "flash-attn-4[cu13]>=4.0.0b11"]


@pytest.mark.parametrize(
    ("version", "triton"),
    [
        ("2.6.0", None),
        ("2.8.0+cu128", "triton-windows==3.4.*"),
        ("2.16.0+cu130", "triton-windows>=3.8,<3.10"),
        ("2.99.0", "triton-windows>=3.8"),
    ],
)
def test_windows_gets_the_triton_of_its_torch(monkeypatch, version, triton):
    for module in (bundled, flash):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(torch, "__version__", version)
    assert bundled.Triton.requirement(RTX_4090) == triton
    assert bundled.Triton.requirement(gpu("gfx1201")) == triton
    assert flash.Flash4.requirement(RTX_4090) is None


@pytest.fixture
def portable(machine, monkeypatch, tmp_path):
    """The same on Windows, with no Triton, in a Python whose headers would be in `tmp_path`."""
    for module in (bundled, flash, packages, install_hints):
        monkeypatch.setattr(module, "sys", SimpleNamespace(**{**vars(sys), "platform": "win32"}))
    monkeypatch.setattr(install_hints, "sysconfig", SimpleNamespace(get_path=lambda name: tmp_path))
    monkeypatch.setattr(bundled.Bundled, "is_shared", classmethod(lambda cls: False))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    return machine


def commands(capsys):
    return [line for line in capsys.readouterr().out.splitlines() if line.startswith("Would run")]


@pytest.mark.parametrize("arguments", [[], ["--install"]])
def test_the_portable_build_gets_a_private_triton_and_no_sage(portable, capsys, arguments):
    assert portable(*arguments) == 0
    (line,) = commands(capsys)
    assert "triton-windows==" in line and "--no-deps" in line
    assert f"--target {install_hints.quoted([str(private_triton.FOLDER)])}" in line


def test_with_headers_install_shares_triton_and_adds_sage(portable, capsys, tmp_path):
    (tmp_path / "Python.h").touch()
    assert portable("--install") == 0
    triton, sage = commands(capsys)
    assert "triton-windows==" in triton and "--target" not in triton and "sageattention" in sage


def test_sage_is_not_added_where_triton_failed(portable, monkeypatch, tmp_path, capsys):
    (tmp_path / "Python.h").touch()
    tried = []
    monkeypatch.setattr(pip.Installation, "run", lambda self, dry_run: tried.append(self.spec))
    assert not packages.install_from_pypi([RTX_4090], dry_run=False)
    assert tried == ["triton-windows==3.6.*"]
    assert "Sage: skipped, since it needs Triton" in capsys.readouterr().out


@pytest.mark.parametrize("arch", ["sm75", "gfx1201", "sm89"])
def test_no_triton_is_fetched_beside_the_users_or_for_nothing(portable, monkeypatch, capsys, arch):
    monkeypatch.setattr(command, "local_devices", lambda: [gpu(arch)])
    monkeypatch.setattr(torch.version, "cuda", None if arch.startswith("gfx") else "13.0")
    monkeypatch.setattr(bundled.Bundled, "is_shared", classmethod(lambda cls: arch == "sm89"))
    assert portable() == 0 and not commands(capsys)


def test_the_portable_build_is_told_the_shortest_way(portable, monkeypatch):
    assert install_hints.for_missing(bundled.Triton, RTX_4090).endswith(
        f": {install_hints.installer_command()}"
    )
    for_sage = Problem(Kind.BROKEN, "ModuleNotFoundError: No module named 'triton'")
    advice = install_hints.for_failure(Sage, RTX_4090, for_sage)
    assert "'include' and 'libs'" in advice and advice.endswith(" --install")
    monkeypatch.setattr(private_triton, "version", lambda: "3.6.0")
    advice = install_hints.for_failure(bundled.Triton, RTX_4090, Problem(Kind.BROKEN, "OSError"))
    assert f"delete the folder {private_triton.FOLDER}" in advice


def test_install_replaces_nothing(machine, site, capsys):
    site.add("sageattention", stand_ins.sage())
    site.add("flash_attn", stand_ins.flash("dropout_p"))
    assert machine("--install") == 0
    assert "Would run" not in capsys.readouterr().out


def test_a_source_folder_compiles_for_this_gpu_only(machine, tmp_path, capsys, monkeypatch):
    (tmp_path / "setup.py").touch()
    (tmp_path / "kernel.cu").touch()
    assert machine("--add", tmp_path) == 0
    printed = capsys.readouterr().out
    assert "TORCH_CUDA_ARCH_LIST=8.9 " in printed
    assert "--no-deps" in printed and "--no-build-isolation" in printed
    monkeypatch.setattr(compiler, "obstacle", lambda gpus: "No nvcc.")
    assert machine("--add", tmp_path) == 1
    assert "Nothing was installed. Cannot compile" in capsys.readouterr().out
    assert machine("--add", "flash-attn") == 0
    assert "--only-binary :all:" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("torch==2.4", "never replaces torch"),
        ("TorchVision", "never replaces torchvision"),
        ("https://example.org/torch-2.4.0%2Bcu121-cp311-none-any.whl", "never replaces torch"),
        ("torch @ git+https://example.org/fork.git", "never replaces torch"),
        ("WHEEL_OR_FOLDER", "Replace WHEEL_OR_FOLDER with the path"),
        ("spas_sage_attn", "do not publish it on PyPI"),
        ("--index-url=https://example.org", "takes a wheel"),
        ("missing-1.0-py3-none-any.whl", "not a file or folder that exists"),
        ("./no/such/folder", "not a file or folder that exists"),
        (str(ROOT / "docs"), "neither a setup.py nor"),
    ],
)
def test_add_refuses(spec, message):
    with pytest.raises(pip.Refused, match=message):
        packages.named_by_user(spec, [RTX_4090])


@pytest.mark.skipif(os.name == "nt", reason="the stand-in compiler is a shell script")
@pytest.mark.parametrize(
    ("release", "targets", "obstacle"),
    [
        ("12.9", "sm_89", None),
        ("13.0", "sm_89", "is CUDA 13.0, but torch was built with CUDA 12.8"),
        ("12.1", "sm_80", "cannot compile for Stand-in GPU (sm89)"),
        ("", "", "No working nvcc"),
    ],
)
def test_the_compiler_must_match(tmp_path, monkeypatch, release, targets, obstacle):
    (tmp_path / "bin").mkdir()
    (nvcc := tmp_path / "bin" / "nvcc").write_text(f"#!/bin/sh\necho release {release} {targets}")
    nvcc.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", str(nvcc))
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    found = compiler.obstacle([RTX_4090])
    assert found is None if obstacle is None else obstacle in found


def test_a_worker_that_fails_is_named(monkeypatch, capsys):
    monkeypatch.setattr(build, "run_in_child", lambda *_, **__: Outcome(failure="did not finish"))
    assert not build.build([RTX_4090])
    assert "left for their first use: a worker did not finish" in capsys.readouterr().out


@pytest.mark.parametrize("arch", ["4090", "sm75", "gfx1100"])
def test_an_arch_without_kernels_is_refused(arch, capsys):
    with pytest.raises(SystemExit):
        command.main(["--arch", arch])
    assert "is not sm80 or newer" in capsys.readouterr().err

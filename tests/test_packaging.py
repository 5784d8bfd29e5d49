"""What importing the pack costs, and what a wheel of it holds."""

import shutil
import subprocess
import sys
import zipfile

from pack_plugin import ROOT
from stand_ins import NAMES


def test_importing_touches_neither_the_gpu_nor_an_optional_package():
    script = f"""
import runpy, sys, torch
before = set(sys.modules)
torch.cuda.is_available = torch.cuda.get_device_properties = torch.cuda.device_count = None
runpy.run_path("standalone.py")["load_package"]()
added = {{name.partition(".")[0] for name in set(sys.modules) - before}}
print(sorted(added & {{"triton", "comfy", "kernels", "nodes", *{NAMES}}}))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "[]\n"


def test_a_wheel_holds_the_whole_pack_and_runs_elsewhere(tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "__py*")
    )
    wanted = {
        f"attention_pilot/{path.relative_to(source).as_posix()}"
        for path in source.rglob("*")
        if path.suffix in (".py", ".cu", ".cuh") and path.parent.name not in ("tests", "scripts")
    }
    build = [
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
    ]
    subprocess.run([*build, "--wheel-dir", tmp_path, source], check=True, cwd=tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert wanted <= set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    doctor = [sys.executable, "-m", "attention_pilot", "doctor"]
    assert "Auto runs long calls on" in subprocess.check_output(
        doctor, cwd=tmp_path / "site", text=True
    )

"""Install the pack as ComfyUI Manager does, into a Windows portable build that runs under Wine.

    python scripts/windows.py [--torch 2.16.0] [--quick]

It needs Linux, `wine` and `micromamba`. Wine has no GPU, so the kernels compile and none runs.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from environment import ROOT, prepare

FOLDER, USER = "\u041c\u043e\u0439 ComfyUI \u6a21\u578b", "B\u00fcro 2"
NVRTC, CUDA = "nvidia-cuda-nvrtc==13.0.*", "13.0"
#: What Wine 8 needs for torch, and no dialogs.
WINE = {
    "WINEDLLOVERRIDES": "ucrtbase=n,b;winedbg.exe=d;mscoree=d;mshtml=d",
    "KMP_AFFINITY": "disabled",
    "WINEDEBUG": "-all",
    "LC_ALL": "C.UTF-8",
}
USERS_TRITON = """
import pathlib, site
pathlib.Path(site.getusersitepackages(), "triton").mkdir(parents=True)
pathlib.Path(site.getusersitepackages(), "triton", "__init__.py").write_text("raise ImportError")
"""
#: The variants of the RTX kernel, of which `install.py` leaves some for their first use.
OTHER_VARIANTS = """
import itertools, runpy, torch
runpy.run_path("standalone.py")["load_package"]()
from attention_pilot.kernels.engines import sm80
for variant in itertools.product((torch.float16, torch.bfloat16), (64, 128), (64, 128)):
    assert sm80.variant(*variant).build(89).startswith(b"\\x7fELF")
"""


def make_python(folder: Path, host_python: str, torch: str) -> None:
    """Windows builds of Python and torch, laid out as `python_embeded` is."""
    plain = folder.parents[1] / "python"  # micromamba refuses a space in the path
    subprocess.run(
        ["micromamba", "create", "--quiet", "--yes", "--platform", "win-64", "--prefix", plain,
         "--override-channels", "--channel", "conda-forge", "python=3.12"],
        check=True,
    )  # fmt: skip
    plain.rename(folder)
    for name in ("include", "libs"):
        shutil.rmtree(folder / name)
    (folder / "DLLs" / "_wmi.pyd").unlink()  # it hangs under Wine
    (folder / "python312._pth").write_text("../ComfyUI\nLib\nDLLs\n.\nimport site\n")
    site = folder / "Lib" / "site-packages"
    subprocess.run(
        [host_python, "-m", "uv", "pip", "install", "--quiet", "--python-version", "3.12",
         "--python-platform", "x86_64-pc-windows-msvc", "--target", site, "pip", torch, NVRTC],
        check=True,
    )  # fmt: skip
    # PyPI has only a CPU build of torch for Windows. A CUDA build says so, and holds NVRTC in lib.
    for library in (site / "nvidia").rglob("nvrtc*.dll"):
        library.rename(site / "torch" / "lib" / library.name)
    with (site / "torch" / "version.py").open("a") as version:
        version.write(f"\ncuda = {CUDA!r}\n")


def check(portable: Path, quick: bool) -> None:
    pack = portable / "ComfyUI" / "custom_nodes" / "attention pilot"
    shutil.copytree(ROOT, pack, ignore=shutil.ignore_patterns(".*", "__pycache__"))

    def python(*arguments: str, isolated: bool = True) -> str:
        start = time.monotonic()
        done = subprocess.run(
            ["wine", portable / "python_embeded" / "python.exe", *["-s"] * isolated, *arguments],
            cwd=pack, stdin=subprocess.DEVNULL, capture_output=True,
        )  # fmt: skip
        printed, warned = (each.decode(errors="replace") for each in (done.stdout, done.stderr))
        print(f"{time.monotonic() - start:4.0f} s  python {' '.join(arguments)[:60]!r}", flush=True)
        is_clean = done.returncode == 0 and "Traceback" not in warned
        expect(is_clean, f"exit code {done.returncode}, or a traceback", printed + warned)
        return printed

    python("-m", "pip", "install", "-r", "requirements.txt")
    # The Manager leaves out -s, and so sees a Triton of the user's that ComfyUI does not.
    python("-c", USERS_TRITON)
    printed = python("install.py", isolated=False)
    expect("Triton 3." in printed and "Traceback" not in printed, "no Triton was fetched", printed)
    found = python("-c", "import importlib.util as u; print(u.find_spec('triton'))")
    expect(found.strip() == "None", "other packages can import the pack's Triton", found)

    printed = python(".", "doctor", "--json")
    rows = {row["name"]: row for row in json.loads(printed)["devices"][0]["backends"]}
    # Only a child process that has imported Triton says this.
    expect(rows["Triton-sparse"]["state"] == "no kernel for this device", "the probe", printed)
    expect(rows["PyTorch"]["state"] == "ready", "PyTorch is not ready", printed)

    python("-c", OTHER_VARIANTS)
    if not quick:
        print(python("install.py", "--arch", "sm89").partition("Testing")[0], end="")
        python("tests/compile_offline.py", "sm89", "table")


def expect(holds: bool, failure: str, printed: str) -> None:
    if not holds:
        raise SystemExit(f"{printed}\nFailed under Wine: {failure}.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Install the pack under Wine.")
    parser.add_argument("--torch", default="2.16.0", help="its version")
    parser.add_argument("--quick", action="store_true", help="compile only the RTX kernel")
    parser.add_argument("--this-python", action="store_true", help="it has uv already")
    options = parser.parse_args()
    if missing := [name for name in ("wine", "micromamba") if not shutil.which(name)]:
        raise SystemExit(f"Install {' and '.join(missing)} first.")
    host_python, _ = prepare(options.this_python)
    with tempfile.TemporaryDirectory() as scratch:
        portable = Path(scratch, FOLDER)
        portable.mkdir()
        make_python(portable / "python_embeded", host_python, f"torch=={options.torch}")
        # The user's folder holds the caches, and the temporary files that ptxas must open.
        os.environ.update(WINE, WINEPREFIX=str(Path(scratch, "wine")), USER=USER)
        try:
            subprocess.run(["winecfg", "-v", "win10"], check=True, capture_output=True)
            check(portable, options.quick)
        finally:
            subprocess.run(["wineserver", "--kill", "--wait"])  # that of this prefix only
    print("Windows under Wine: all passed.")


if __name__ == "__main__":
    main()

"""Check that this machine can compile a CUDA extension for its torch and GPU."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from ..core.device import Device


def obstacle(gpus: list[Device]) -> str | None:
    """What stands in the way of compiling, with the fix; None if nothing does."""
    if not gpus:
        return "torch sees no GPU to compile for."
    host = ("cl",) if sys.platform == "win32" else (os.environ.get("CXX", "c++"), "g++")
    if not any(map(shutil.which, host)):
        if sys.platform == "win32":
            return (
                "cl.exe is not on PATH. Install Visual Studio's C++ build tools, "
                "and run this from its 'x64 Native Tools' prompt."
            )
        return "There is no C++ compiler. Install your distribution's g++ package."
    if gpus[0].is_amd:
        return None if _find("hipcc", "ROCM_PATH") else "hipcc was not found. Install ROCm's SDK."

    advice = f"Install CUDA Toolkit {torch.version.cuda}, and set CUDA_HOME to its folder."
    nvcc = _find("nvcc", "CUDA_HOME", "CUDA_PATH")
    release = re.search(r"release (\d+)\.(\d+)", _output(nvcc, "--version"))
    if release is None:
        return f"No working nvcc was found. {advice}"
    if release[1] != str(torch.version.cuda).partition(".")[0]:
        return (
            f"{nvcc} is CUDA {release[1]}.{release[2]}, "
            f"but torch was built with CUDA {torch.version.cuda}. {advice}"
        )
    targets = _output(nvcc, "--list-gpu-code").split()
    for gpu in gpus:
        if f"sm_{gpu.sm}" not in targets:
            return f"{nvcc} cannot compile for {gpu}. {advice}"
    return None


def environment(gpus: list[Device]) -> dict[str, str]:
    """Variables that make a torch extension compile for these GPUs and no others."""
    if not gpus:
        return {}
    if gpus[0].is_amd:
        return {"PYTORCH_ROCM_ARCH": ";".join(sorted({gpu.arch for gpu in gpus}))}
    archs = sorted({f"{gpu.sm // 10}.{gpu.sm % 10}" for gpu in gpus})
    return {"TORCH_CUDA_ARCH_LIST": ";".join(archs)}


def _find(program: str, *homes: str) -> str | None:
    """Look where torch's extension builder does, in its order."""
    for home in homes:
        if os.environ.get(home):
            return shutil.which(program, path=str(Path(os.environ[home], "bin")))
    return shutil.which(program) or shutil.which(program, path="/usr/local/cuda/bin")


def _output(program: str | None, option: str) -> str:
    if program is None:
        return ""
    try:
        done = subprocess.run([program, option], capture_output=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace")

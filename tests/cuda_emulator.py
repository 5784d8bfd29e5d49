"""Run the sm80 engine's own source on the CPU, compiled by g++. See cuda_emulator.h."""

import ctypes
import functools
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from attention_pilot.kernels.engines import cuda
from attention_pilot.kernels.jit import nvrtc


def install(monkeypatch):
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the emulator needs Linux and g++")
    monkeypatch.setattr(cuda, "load", EmulatedKernel)


@functools.cache
class EmulatedKernel:
    """Takes the place of `engines.cuda.load`."""

    def __init__(self, variant, device):
        with tempfile.TemporaryDirectory() as folder:
            for name, text in nvrtc.sources(variant.folder).items():
                (path := Path(folder, name)).parent.mkdir(exist_ok=True)
                path.write_text("" if path.name == "ptx.cuh" else text, "utf-8")
            command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", "-fno-gnu-unique"]
            command += [f"-D{name}={value:d}" for name, value in variant.options().items()]
            source, library = Path(__file__).with_suffix(".h"), Path(folder, "kernel.so")
            subprocess.run([*command, "-I", folder, "-x", "c++", source, "-o", library], check=True)
            self._library = ctypes.CDLL(str(library))

    def launch(self, blocks, *arguments):
        self._library.launch(blocks, *map(ctypes.byref, arguments))

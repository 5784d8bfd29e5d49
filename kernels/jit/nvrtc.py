"""Compile CUDA C++ with the NVRTC library that ships with torch. No toolkit is involved."""

import ctypes
import functools
import sys
from pathlib import Path

import torch

from ...core import cache
from ...core.clock import setting_up

_SOURCES = Path(__file__).parents[1] / "csrc"
_BUILTINS = "nvrtc-builtins64_*.dll" if sys.platform == "win32" else "libnvrtc-builtins.so.*"


def library() -> ctypes.CDLL:
    return _load(str(torch.version.cuda).partition(".")[0])


@functools.cache
def _load(major: str) -> ctypes.CDLL:
    name = f"nvrtc64_{major}0_0.dll" if sys.platform == "win32" else f"libnvrtc.so.{major}"
    package = Path(torch.__file__).parent
    in_wheels = f"nvidia/*/bin/**/{name}" if sys.platform == "win32" else f"nvidia/*/lib/{name}"
    for path in (*package.glob(f"lib/{name}"), *package.parent.glob(in_wheels)):
        # NVRTC opens its builtins by name alone, which works only once they are loaded.
        for builtins in path.parent.glob(_BUILTINS):
            ctypes.CDLL(str(builtins))
        return ctypes.CDLL(str(path))
    return ctypes.CDLL(name)


def cubin(folder: str, sm: int, defines: dict[str, int]) -> bytes:
    """Machine code for `csrc/<folder>/attention.cu`, from the disk cache where possible."""
    key = repr((sm, defines, torch.version.cuda, sources(folder)))
    image = cache.read("cubin", key)
    if image is None:
        with setting_up():
            image, _ = build(folder, sm, defines)
        cache.write("cubin", key, image)
    return image


def build(folder: str, sm: int, defines: dict[str, int]) -> tuple[bytes, str]:
    """Machine code, and the compiler's report on registers and spills."""
    nvrtc, program, files = library(), ctypes.c_void_p(), sources(folder)
    source = f"{folder}/attention.cu"
    # wgmma needs the "a". sm121 runs sm120's code, and CUDA 12.8 could not compile its own.
    arch = {90: "90a", 121: "120"}.get(sm, sm)
    options = [f"--gpu-architecture=sm_{arch}", "--std=c++17", "--ptxas-options=-v"]
    options += [f"-D{name}={value:d}" for name, value in defines.items()]
    # The headers go in as text: NVRTC cannot open every path that Python can.
    if nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), files[source].encode(), source.encode(),
        len(files), _strings(list(files.values())), _strings(list(files)),
    ):  # fmt: skip
        raise RuntimeError(f"NVRTC could not read {source}.")
    try:
        failed = nvrtc.nvrtcCompileProgram(program, len(options), _strings(options))
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if failed:
            raise RuntimeError(f"NVRTC could not compile {source}: {log}")
        return _fetch(program, "CUBIN"), log
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def sources(folder: str) -> dict[str, str]:
    """An engine's files and the shared headers, by the names under which they are included."""
    return {
        f"{name}/{path.name}": path.read_text("utf-8")
        for name in ("common", folder)
        for path in sorted((_SOURCES / name).glob("*.cu*"))
    }


def _strings(texts: list[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def _fetch(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(library(), f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(library(), f"nvrtcGet{what}")(program, buffer)
    return buffer.raw

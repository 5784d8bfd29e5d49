"""Load and launch machine code through the NVIDIA driver."""

import ctypes
import functools
import sys
from ctypes import byref, c_uint32, c_uint64, c_void_p
from typing import Any

import torch
from torch import Tensor

_MAX_DYNAMIC_SHARED_BYTES = 8  # CUfunction_attribute
_OUT_OF_MEMORY = 2  # CUresult
_UNSIGNED_TYPE = {1: 0, 2: 1}  # CUtensorMapDataType, by element size
_SWIZZLE = {64: 2, 128: 3}  # CUtensorMapSwizzle, by bytes in a row of the box
_PROMOTE_128_BYTES = 2  # CUtensorMapL2promotion


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(function: str, *arguments: Any) -> None:
    if code := getattr(_driver(), function)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(code, byref(text))
        kind = torch.OutOfMemoryError if code == _OUT_OF_MEMORY else RuntimeError
        raise kind(f"{function}: {(text.value or b'unknown error').decode()}")


class Kernel:
    """A function loaded on the current device, where torch must have run something already."""

    def __init__(self, image: bytes, name: str, threads: int, shared_bytes: int) -> None:
        module, self._function = c_void_p(), c_void_p()
        self._threads, self._shared_bytes = threads, shared_bytes
        _call("cuModuleLoadData", byref(module), image)
        _call("cuModuleGetFunction", byref(self._function), module, name.encode())
        _call("cuFuncSetAttribute", self._function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)

    def launch(self, blocks: int, *arguments: Any) -> None:
        """Start on torch's current stream. Each argument is a tensor or a ctypes object."""
        values = [c_void_p(x.data_ptr()) if isinstance(x, Tensor) else x for x in arguments]
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        stream = c_void_p(torch.cuda.current_stream().cuda_stream)
        _call(
            "cuLaunchKernel", self._function, blocks, 1, 1, self._threads, 1, 1,
            self._shared_bytes, stream, pointers, None,
        )  # fmt: skip


def tensor_map(x: Tensor, box_rows: int, box_bytes: int) -> ctypes.Array[ctypes.c_char]:
    """Describe a 4-D tensor to TMA, which fills whatever lies outside it with zeros."""
    size = x.element_size()
    room = ctypes.create_string_buffer(128 + 64)
    descriptor = (ctypes.c_char * 128).from_buffer(room, -ctypes.addressof(room) % 64)
    strides = [x.stride(axis) * size if x.shape[axis] > 1 else 16 for axis in (2, 1, 0)]
    _call(
        "cuTensorMapEncodeTiled", descriptor, _UNSIGNED_TYPE[size], 4, c_void_p(x.data_ptr()),
        (c_uint64 * 4)(*reversed(x.shape)), (c_uint64 * 3)(*strides),
        (c_uint32 * 4)(box_bytes // size, box_rows, 1, 1), (c_uint32 * 4)(1, 1, 1, 1),
        0, _SWIZZLE[box_bytes], _PROMOTE_128_BYTES, 0,
    )  # fmt: skip
    return descriptor

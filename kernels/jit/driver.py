"""Load and launch machine code through the NVIDIA driver."""

import ctypes
import functools
import sys
from ctypes import byref, c_uint32, c_uint64, c_void_p
from typing import Any

import torch
from torch import Tensor

from ...core.torch_private import raw_stream

_MAX_DYNAMIC_SHARED_BYTES = 8  # CUfunction_attribute
_MAX_SHARED_BYTES_OPT_IN = 97  # CUdevice_attribute
_BUFFER_POINTER, _BUFFER_SIZE = 1, 2  # CU_LAUNCH_PARAM_*, the keys of a launch's `extra`
_Extra: Any = ctypes.c_char_p * 5  # whose items take bytes and addresses alike
_OUT_OF_MEMORY = 2  # CUresult
_UNSIGNED_TYPE = {1: 0, 2: 1}  # CUtensorMapDataType, by element size
_SWIZZLE = {0: 0, 64: 2, 128: 3}  # CUtensorMapSwizzle, by bytes in a row of the box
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


def shared_memory_limit(device: torch.device) -> int:
    """The bytes that one thread block may ask for."""
    limit = ctypes.c_int()
    _call("cuDeviceGetAttribute", byref(limit), _MAX_SHARED_BYTES_OPT_IN, device.index)
    return limit.value


class Kernel:
    """A function loaded on a GPU, which must be torch's current one at each launch."""

    def __init__(
        self, image: bytes, name: str, threads: int, shared_bytes: int, device: torch.device
    ) -> None:
        module, self._function, self._context = c_void_p(), c_void_p(), c_void_p()
        self._threads, self._shared_bytes, self._index = threads, shared_bytes, device.index
        _call("cuDevicePrimaryCtxRetain", byref(self._context), device.index)
        _call("cuCtxSetCurrent", self._context)
        _call("cuModuleLoadData", byref(module), image)
        _call("cuModuleGetFunction", byref(self._function), module, name.encode())
        _call("cuFuncSetAttribute", self._function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)

    def launch(self, blocks: int, *arguments: Any) -> None:
        """Start on torch's current stream. Each argument is a tensor or a ctypes object."""
        values = [c_void_p(x.data_ptr()) if isinstance(x, Tensor) else x for x in arguments]
        self._launch(blocks, (c_void_p * len(values))(*map(ctypes.addressof, values)), None)

    def launch_packed(self, blocks: int, arguments: bytes) -> None:
        """The same, with the arguments laid out as a C struct, which takes the CPU less time."""
        size = ctypes.c_size_t(len(arguments))
        extra = _Extra(_BUFFER_POINTER, arguments, _BUFFER_SIZE, ctypes.addressof(size), None)
        self._launch(blocks, None, extra)

    def _launch(self, blocks: int, pointers: Any, extra: Any) -> None:
        if not blocks:
            return
        _call("cuCtxSetCurrent", self._context)  # a new thread has none until torch launches
        stream = c_void_p(raw_stream(self._index))
        _call(
            "cuLaunchKernel", self._function, blocks, 1, 1, self._threads, 1, 1,
            self._shared_bytes, stream, pointers, extra,
        )  # fmt: skip


def tensor_map(
    x: Tensor, box_rows: int, box_bytes: int, swizzled: bool = True
) -> ctypes.Array[ctypes.c_char]:
    """Describe a 4-D tensor to TMA, which fills whatever lies outside it with zeros."""
    layout = (x.element_size(), x.shape, x.stride())
    return _tensor_map(x.data_ptr(), *layout, box_rows, box_bytes, swizzled)


@functools.lru_cache(256)  # the allocator hands out the same addresses at every layer
def _tensor_map(
    address: int,
    size: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    box_rows: int,
    box_bytes: int,
    swizzled: bool,
) -> ctypes.Array[ctypes.c_char]:
    room = ctypes.create_string_buffer(128 + 64)
    descriptor = (ctypes.c_char * 128).from_buffer(room, -ctypes.addressof(room) % 64)
    in_bytes = [strides[axis] * size if shape[axis] > 1 else 16 for axis in (2, 1, 0)]
    _call(
        "cuTensorMapEncodeTiled", descriptor, _UNSIGNED_TYPE[size], 4, c_void_p(address),
        (c_uint64 * 4)(*reversed(shape)), (c_uint64 * 3)(*in_bytes),
        (c_uint32 * 4)(box_bytes // size, box_rows, 1, 1), (c_uint32 * 4)(1, 1, 1, 1),
        0, _SWIZZLE[box_bytes if swizzled else 0], _PROMOTE_128_BYTES, 0,
    )  # fmt: skip
    return descriptor

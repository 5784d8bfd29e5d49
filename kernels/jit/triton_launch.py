"""Compile and launch Triton kernels.

Triton's own launcher is C that it compiles on the user's machine, against Python's headers. So on
NVIDIA only its compiler is used, and the driver launches the cubin.
"""

import functools
import hashlib
import json
import os
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ...core import cache
from ...core.clock import setting_up
from ...core.device import describe
from . import driver, dry_run

#: Pointers to the user's own tensors, or into the middle of ours. No alignment is assumed.
UNALIGNED = ("mask", "kept", "gain", "wanted")
#: Fused multiply-adds are asked for by name, since Triton means to drop that default.
_OPTIONS = {"enable_fp_fusion": True}
_ELEMENTS = {
    torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64",
    torch.int8: "i8", torch.uint8: "u8", torch.int32: "i32", torch.int64: "i64",
}  # fmt: skip
_SCALARS = {
    triton.language.int32: "i32",
    triton.language.int64: "i64",
    triton.language.float32: "fp32",
}
_STRUCT_CODES = {"i32": "i", "i64": "q", "fp32": "f"}

#: Takes the number of programs, and the arguments with addresses in place of tensors.
_Launcher = Callable[[int, list[Any]], None]
_launchers: dict[tuple[Any, ...], _Launcher] = {}


def launch(kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
    """Run an `ops.common.kernel`, whose compile-time arguments come last and by name.

    Many of our kernels run for less time than a launch takes the CPU. They specialise on no number,
    so a cheap key finds their code.
    """
    if dry_run.is_dry():
        dry_run.note(Specialisation.of(kernel, arguments, options))
        return
    plain = list(arguments)
    key = [kernel.fn, *options.items()]
    for place, argument in enumerate(arguments):
        if type(argument) is not int and isinstance(argument, Tensor):  # the first test is cheap
            address = plain[place] = argument.data_ptr()
            key += (place, argument.dtype, address % 16 == 0)
            device: torch.device = argument.device
    key.append(device)
    if launcher := _launchers.get(tuple(key)):
        launcher(programs, plain)
    elif describe(device).sm:
        launcher = _launchers[tuple(key)] = Specialisation.of(kernel, arguments, options).load(
            device
        )
        launcher(programs, plain)
    elif compiled := kernel[(programs,)](*arguments, **_OPTIONS, **options):  # not the interpreter
        constants = [options[name] for name in kernel.arg_names[len(arguments) :]]
        _launchers[tuple(key)] = lambda count, values: compiled[(count, 1, 1)](*values, *constants)


@functools.cache
def _source_digest() -> str:
    """Triton's own key for a kernel varies with the kernels that the process has met before."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@dataclass(frozen=True)
class Specialisation:
    """All that decides a kernel's machine code."""

    kernel: Any
    #: Triton's name for each argument's type. An absent tensor is a "constexpr" too.
    signature: dict[str, str]
    constants: dict[str, Any]
    aligned: tuple[int, ...]
    options: dict[str, Any]

    @classmethod
    def of(
        cls, kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> "Specialisation":
        signature, aligned = dict.fromkeys(kernel.arg_names, "constexpr"), []
        for place, (name, value) in enumerate(zip(kernel.arg_names, arguments, strict=False)):
            if isinstance(value, Tensor):
                signature[name] = f"*{_ELEMENTS[value.dtype]}"
                if name not in UNALIGNED and value.data_ptr() % 16 == 0:
                    aligned.append(place)
            elif value is not None:
                signature[name] = _SCALARS[kernel.fn.__annotations__[name]]
        constants = {
            name: options.get(name) for name, kind in signature.items() if kind == "constexpr"
        }
        rest = {name: value for name, value in options.items() if name not in signature}
        return cls(kernel, signature, constants, tuple(aligned), _OPTIONS | rest)

    def compile(self, target: GPUTarget) -> Any:
        """Triton's `CompiledKernel`. No GPU is involved."""
        hints = {(place,): [["tt.divisibility", 16]] for place in self.aligned}
        source = ASTSource(self.kernel, self.signature, self.constants, hints)
        return triton.compile(source, target, self.options)

    def build(self, sm: int) -> tuple[dict[str, Any], bytes]:
        """What a launch must know, and the cubin; from the disk cache where possible."""
        compiler = (triton.__version__, sm, os.environ.get("DISABLE_MMA_V3"))
        settings = (self.signature, self.constants, self.aligned, self.options)
        key = repr((compiler, _source_digest(), self.kernel.__name__, settings))
        if (stored := cache.read("cubin", key)) is None:
            with setting_up():
                compiled = self.compile(GPUTarget("cuda", sm, 32))
            metadata = compiled.metadata
            entry = re.search(r"\.entry[^(]*\(([^)]*)\)", compiled.asm["ptx"])
            assert entry is not None and not getattr(metadata, "global_scratch_size", 0)
            header = {
                "name": metadata.name,
                "threads": 32 * metadata.num_warps,
                "shared_bytes": metadata.shared,
                "parameters": entry[1].count(".param"),
            }
            stored = json.dumps(header).encode() + b"\n" + compiled.asm["cubin"]
            cache.write("cubin", key, stored)
        line, _, image = stored.partition(b"\n")
        return json.loads(line), image

    def load(self, device: torch.device) -> _Launcher:
        header, image = self.build(describe(device).native_sm)
        if header["shared_bytes"] > (limit := driver.shared_memory_limit(device)):
            raise triton.OutOfResources(header["shared_bytes"], limit, "shared memory")
        kernel = driver.Kernel(
            image, header["name"], header["threads"], header["shared_bytes"], device
        )
        kinds = [kind for kind in self.signature.values() if kind != "constexpr"]
        # Triton adds pointers to scratch memory, which our kernels do not use: one, or later two.
        nulls = [0] * (header["parameters"] - len(kinds))
        layout = struct.Struct(
            "".join(_STRUCT_CODES.get(kind, "P") for kind in kinds) + "P" * len(nulls)
        )
        return lambda programs, values: kernel.launch_packed(
            programs, layout.pack(*[value for value in values if value is not None], *nulls)
        )

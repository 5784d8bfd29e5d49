"""Launch a Triton kernel with little work on the CPU."""

from typing import Any

import torch
from torch import Tensor

_compiled: dict[tuple[Any, ...], Any] = {}


def launch(kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
    """Run a `ops.common.kernel`, whose compile-time arguments come last and by name.

    Triton looks its machine code up anew at each launch, which takes longer than many of our
    kernels run. They specialise on no number, so a much cheaper key finds the same code.
    """
    plain = list(arguments)
    key = [kernel.fn, *options.items()]
    for place, argument in enumerate(arguments):
        if isinstance(argument, Tensor):
            address = plain[place] = argument.data_ptr()
            key += (place, argument.dtype, address % 16 == 0)
            device: torch.device = argument.device
    key.append(device)
    if (compiled := _compiled.get(tuple(key))) is None:
        # Fused multiply-adds are asked for by name, since Triton means to drop that default.
        _compiled[tuple(key)] = kernel[(programs,)](*arguments, enable_fp_fusion=True, **options)
    else:
        constants = [options[name] for name in kernel.arg_names[len(arguments) :]]
        compiled[(programs, 1, 1)](*plain, *constants)

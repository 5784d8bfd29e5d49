"""The private functions of torch that the pack calls. Check these at each release of torch."""

from collections.abc import Callable
from typing import TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., object])

#: PyTorch's own function, whatever another pack has put into `torch.nn.functional`.
SDPA = torch._C._nn.scaled_dot_product_attention
#: Forward AD is off only in inference mode, and inside the `forward` of an autograd function.
is_forward_ad_enabled = torch._C._is_fwd_grad_enabled
set_forward_ad_enabled = torch.autograd.forward_ad._set_fwd_grad_enabled


def eager(function: _Function) -> _Function:
    """For an entry point: `torch.compile` breaks its graph once there, and traces nothing inside.

    `torch.compiler.disable` would import Dynamo, and so Triton, with the pack.
    """
    return cast(_Function, torch._disable_dynamo(function))


def raw_stream(device_index: int) -> int:
    """The driver's handle of the current stream, without the cost of a `Stream` object."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def hold_back(device: torch.device, seconds: float) -> None:
    """Keep a GPU busy for roughly this long, so that what is launched meanwhile queues up."""
    if device.type == "cuda" and hasattr(torch.cuda, "_sleep"):
        torch.cuda._sleep(int(seconds * 2e9))  # clock cycles

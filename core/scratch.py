"""Move small tensors to a device, and split a call's heads to bound its scratch memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .blocks import cdiv
from .call import Call


def upload(x: Tensor, device: torch.device) -> Tensor:
    """`x` on the device, without waiting for the work that is queued there."""
    if device.type == "cuda" and x.device.type == "cpu":
        return x.pin_memory().to(device, non_blocking=True)
    return x.to(device)


def head_groups(call: Call, parts: int) -> Iterator[slice]:
    """The query heads in about this many equal slices, none of which splits a key head."""
    step = cdiv(call.k.shape[1], max(1, parts)) * call.group
    for first in range(0, call.heads, step):
        yield slice(first, min(first + step, call.heads))

"""Split a call's heads to bound its scratch memory."""

import math
from collections.abc import Callable, Iterator

import torch

from .blocks import cdiv
from .inputs import AttentionInputs

FreeMemory = Callable[[torch.device], float]


def free_bytes(device: torch.device, by_the_host: FreeMemory | None = None) -> float:
    """What torch could allocate now, under its cap if it has one. A host that evicts weights on
    demand can give more than the driver shows."""
    if device.type != "cuda":
        return by_the_host(device) if by_the_host else math.inf
    (free, total), allocated = torch.cuda.mem_get_info(device), torch.cuda.memory_allocated(device)
    cached = torch.cuda.memory_reserved(device) - allocated
    fraction = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1)  # torch 2.6
    under_cap = fraction(device) * total - allocated
    return min(by_the_host(device) if by_the_host else free + cached, under_cap)


def head_groups(call: AttentionInputs, parts: int) -> Iterator[slice]:
    """The query heads in about this many equal slices, none of which splits a key head."""
    return head_slices(call, cdiv(call.k.shape[1], max(1, parts)) * call.gqa_ratio)


def head_slices(call: AttentionInputs, step: int, within: slice | None = None) -> Iterator[slice]:
    """The query heads, or these of them, `step` at a time."""
    start, stop = (within.start, within.stop) if within else (0, call.heads)
    for first in range(start, stop, step):
        yield slice(first, min(first + step, stop))

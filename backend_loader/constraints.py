"""Constraints that several backends share. Each yields a reason if the call breaks it."""

from collections.abc import Container, Iterator

import torch

from ..core.choices import Precision
from ..core.inputs import AttentionInputs

HALF = (torch.float16, torch.bfloat16)


def dims_and_dtypes(
    call: AttentionInputs, dims: Container[int], dtypes: Container[torch.dtype] = HALF
) -> Iterator[str]:
    """The limits of every inference kernel."""
    if call.q.dtype not in dtypes:
        yield f"has no kernel for {str(call.q.dtype).removeprefix('torch.')}"
    if call.head_dim not in dims:
        yield f"has no kernel for head dim {call.head_dim}"
    if call.needs_grad:
        yield "computes no gradients"


def accuracy(call: AttentionInputs, precision: Precision) -> Iterator[str]:
    """For a backend that would compute the call in this precision."""
    if precision >= call.precision:
        return
    if precision is Precision.BF16:
        yield "would round float32 to 16 bits, and the call must be exact"
    elif call.precision is Precision.FULL:
        yield "quantises, and the call must be exact"
    else:
        yield f"computes in {precision.name}, which is too coarse for this quality"


def no_masks(call: AttentionInputs) -> Iterator[str]:
    if call.mask is not None:
        yield "cannot apply a mask"


def no_patterns(call: AttentionInputs) -> Iterator[str]:
    if call.pattern is not None:
        yield "cannot skip blocks"


def no_reordering(call: AttentionInputs) -> Iterator[str]:
    if call.pattern is not None and call.pattern.reorders:
        yield "cannot add summaries of skipped blocks"


def no_causal(call: AttentionInputs) -> Iterator[str]:
    if call.causal:
        yield "has no causal mode"


def square_causal(call: AttentionInputs) -> Iterator[str]:
    """Kernels disagree on where the diagonal starts when the matrix is not square."""
    if call.causal and call.seqlen_q != call.seqlen_k:
        yield "is causal only with as many keys as queries"


def positive_scale(call: AttentionInputs) -> Iterator[str]:
    """Most kernels find the highest score before they scale it."""
    if call.scale <= 0:
        yield "needs a positive scale"


def block_multiples(call: AttentionInputs, size: tuple[int, int]) -> Iterator[str]:
    if call.pattern and (
        call.pattern.block_size[0] % size[0] or call.pattern.block_size[1] % size[1]
    ):
        yield f"needs block sides that are multiples of {size[0]} and {size[1]}"


def no_graph_capture(call: AttentionInputs) -> Iterator[str]:
    """For kernels that launch on the default stream, whichever one is current."""
    if call.is_captured:
        yield "cannot be captured in a CUDA graph"

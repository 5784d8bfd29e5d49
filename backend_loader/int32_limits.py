"""Keep kernels that address memory with 32 bits from wrapping round, which they do silently."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..core.inputs import AttentionInputs
from ..core.scratch import head_slices
from ..kernels.operands import padded_dim

_INT32_LIMIT = 1 << 31
#: A call over the limit is copied about this many elements of a tensor at a time.
_COPIED_AT_ONCE = 1 << 28
#: No kernel pads a sequence by more.
_PADDING = 256


def not_supported_reasons(call: AttentionInputs, columns: int = 0) -> Iterator[str]:
    """`columns` is the width of a buffer of the kernel's own that is wider than a head."""
    mask_is_too_large = call.mask is not None and _span(call.mask) >= _INT32_LIMIT
    if mask_is_too_large or call.gqa_ratio * _head_size(call, columns) >= _INT32_LIMIT:
        yield "cannot address tensors this large"


def run(
    call: AttentionInputs, attend: Callable[[AttentionInputs], Tensor], columns: int = 0
) -> Tensor:
    """`attend(call)`, on compact copies of a few heads at a time if the whole is too large."""
    head_size = _head_size(call, columns)
    if max(call.heads * head_size, *map(_span, (call.q, call.k, call.v))) < _INT32_LIMIT:
        return attend(call)
    out = call.empty_output()
    step = max(1, _COPIED_AT_ONCE // (call.gqa_ratio * head_size)) * call.gqa_ratio
    for heads in head_slices(call, step):
        part = call.part(heads)
        q, k, v = (x.clone(memory_format=torch.contiguous_format) for x in (part.q, part.k, part.v))
        out[:, heads] = attend(replace(part, q=q, k=k, v=v))
    return out


def _head_size(call: AttentionInputs, columns: int) -> int:
    """The elements of the largest buffer that a kernel makes for one query head."""
    tokens = max(call.seqlen_q, call.seqlen_k) + _PADDING
    return call.q.shape[0] * tokens * max(padded_dim(call.head_dim), columns)


def _span(x: Tensor) -> int:
    return sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))

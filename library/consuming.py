"""Attention for callers that are short of memory, such as video upscalers."""

from dataclasses import replace

import torch
from torch import Tensor

from ..budget.state import LayerState
from ..core.inputs import AttentionInputs, Pattern, validated_inputs
from ..core.layout import Layout
from ..core.scratch import head_groups
from ..core.torch_private import eager
from ..patterns.checks import check_heads
from ..patterns.fixed import Fixed
from ..report.report import Report
from . import api

#: Only one of this many parts of the result exists beside q at a time.
_PARTS = 4


@eager
def attention_consuming(
    qkv: list[Tensor],
    *,
    block_mask: Tensor | None = None,
    block_size: tuple[int, int] = (128, 128),
    pattern: Pattern | None = None,
    mask: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    layout: Layout | None = None,
    backend: str = "auto",
    quality: str = "exact",
    report: Report | None = None,
    check: bool = True,
    memory: LayerState | None = None,
) -> Tensor:
    """`attention`, or with `block_mask` `block_sparse_attention`, of the list [q, k, v].

    The list is emptied, so k and v are freed on return unless the caller holds them elsewhere. They
    are never changed, and may be a cache. The result overwrites q, where q has memory of its own.
    """
    if not isinstance(qkv, list) or len(qkv) != 3:
        raise ValueError("qkv must be a list of the three tensors q, k and v.")
    request = api.request_for(backend, quality, report, check, memory)
    call = validated_inputs(
        *qkv, quality=request.quality, mask=mask, scale=scale, causal=causal, layout=layout
    )
    if block_mask is not None:
        if pattern is not None:
            raise ValueError("Give either a block_mask or a pattern, not both.")
        pattern = Fixed(call, block_mask, block_size)
    call = replace(call, pattern=api.checked_pattern(pattern))
    check_heads(pattern, call.heads)
    if may_overwrite_q(call):
        out = call.q
        for heads in head_groups(call, _PARTS):
            own = replace(request, state=request.state.part(heads.start))
            out[:, heads] = api.run(call.part(heads), own)
    else:
        out = api.run(call, request)
    qkv.clear()
    return out


def may_overwrite_q(call: AttentionInputs) -> bool:
    """A result inside the memory of k or v would corrupt them, or keep them from being freed."""
    q, k, v = (x.untyped_storage().data_ptr() for x in (call.q, call.k, call.v))
    return (
        q not in (k, v)
        and call.q.untyped_storage().nbytes() == call.q.nbytes
        and 0 not in call.q.stride()
        and not call.needs_grad
        and (torch.is_inference_mode_enabled() or not call.q.is_inference())
    )

"""The library's two functions."""

from dataclasses import replace

from torch import Tensor

from .core.choices import Choice, Quality, parse
from .core.inputs import AttentionInputs, Pattern, validated_inputs
from .core.layout import Layout
from .dispatch import dispatcher
from .dispatch.context import DispatchContext, Watch
from .dispatch.memory import Memory
from .dispatch.report import Report
from .patterns.fixed import Fixed

#: Stands in when the caller passes no report, so that a backend that raises is not tried forever.
_unread = Report()
#: Below this many tokens sparsity is not even timed.
_SPARSE_FROM = 8192


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    backend: str = "auto",
    quality: str = "exact",
    pattern: Pattern | None = None,
    mask: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    layout: Layout | None = None,
    report: Report | None = None,
    memory: Memory | None = None,
    check: bool = True,
) -> Tensor:
    """Softmax attention, with the shape and dtype of `q`.

    q is [batch, heads, queries, dim], and k and v are [batch, kv_heads, keys, dim], with any
    strides. `mask`, `scale` and `causal` mean what they do to `scaled_dot_product_attention`, and
    may be combined. A query that sees no key gives zeros. Tokens outside `layout` are never made
    sparse.

    With no `pattern`, the result is held to the ceiling of `quality`. `memory`, one for each layer,
    lets that start from the last call's densities. `check=False` compares nothing with exact
    attention, which would wait for the GPU, and so stays dense. `report` counts what ran.
    """
    choice, level = parse(Choice, backend), parse(Quality, quality)
    call = validated_inputs(
        q, k, v, quality=level, mask=mask, scale=scale, causal=causal, layout=layout
    )
    if pattern is not None and not isinstance(pattern, Pattern):
        raise ValueError(f"pattern must be one such as patterns.TopK(0.2), not {pattern!r}.")
    if memory is not None and not isinstance(memory, Memory):
        raise ValueError(f"memory must be a Memory() or None, not {memory!r}.")
    return _run(replace(call, pattern=pattern), choice, report, check, memory)


def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_mask: Tensor,
    *,
    block_size: tuple[int, int] = (128, 128),
    backend: str = "auto",
    quality: str = "exact",
    scale: float | None = None,
    report: Report | None = None,
    check: bool = True,
) -> Tensor:
    """`attention` over the blocks that are true in `block_mask`.

    It is bool [batch|1, heads|1, ceil(queries / bq), ceil(keys / bk)] for a `block_size` of
    (bq, bk). A row with no block gives zeros.
    """
    choice, level = parse(Choice, backend), parse(Quality, quality)
    call = validated_inputs(q, k, v, quality=level, scale=scale)
    return _run(replace(call, pattern=Fixed(call, block_mask, block_size)), choice, report, check)


def _run(
    call: AttentionInputs,
    choice: Choice,
    report: Report | None,
    check: bool,
    memory: Memory | None = None,
) -> Tensor:
    has_ceiling = call.quality is not Quality.EXACT and call.pattern is None
    watch = Watch.NONE if not check else Watch.ALL if has_ceiling else Watch.OPTIONAL_PACKAGES
    long = min(call.seqlen_q, call.seqlen_k) >= _SPARSE_FROM
    request = DispatchContext(choice, report or _unread, watch, may_sparsify=long)
    out = dispatcher.attend(call, request, memory or Memory()).out
    assert out is not None
    return out

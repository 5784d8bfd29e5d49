"""The library's two functions."""

from dataclasses import replace

from torch import Tensor

from .core.call import Call, Pattern, checked_call
from .core.choices import Choice, Quality, parse
from .core.layout import Layout
from .dispatch import dispatcher
from .dispatch.report import Report
from .patterns.fixed import Fixed

#: Stands in when the caller passes no report, so that a backend that raises is not tried forever.
_unread = Report()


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
) -> Tensor:
    """Softmax attention, with the shape and dtype of `q`.

    q is [batch, heads, queries, dim], and k and v are [batch, kv_heads, keys, dim], with any
    strides. `mask`, `scale` and `causal` mean what they do to `scaled_dot_product_attention`, and
    may be combined. A query that sees no key gives zeros. `report` counts what ran.
    """
    choice, level = parse(Choice, backend), parse(Quality, quality)
    call = checked_call(
        q, k, v, quality=level, mask=mask, scale=scale, causal=causal, layout=layout
    )
    if pattern is not None and not isinstance(pattern, Pattern):
        raise ValueError(f"pattern must be one such as patterns.TopK(0.2), not {pattern!r}.")
    return _run(replace(call, pattern=pattern), choice, report)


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
) -> Tensor:
    """`attention` over the blocks that are true in `block_mask`.

    It is bool [batch|1, heads|1, ceil(queries / bq), ceil(keys / bk)] for a `block_size` of
    (bq, bk). A row with no block gives zeros.
    """
    choice, level = parse(Choice, backend), parse(Quality, quality)
    call = checked_call(q, k, v, quality=level, scale=scale)
    return _run(replace(call, pattern=Fixed(call, block_mask, block_size)), choice, report)


def _run(call: Call, choice: Choice, report: Report | None) -> Tensor:
    out = dispatcher.attend(call, choice, report or _unread, host_can_serve=False)
    assert out is not None
    return out

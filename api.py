"""The library's two functions."""

from dataclasses import replace
from weakref import WeakKeyDictionary

from torch import Tensor

from .budget.attend import attend
from .budget.state import LayerState
from .core.choices import Choice, Quality, parse
from .core.inputs import AttentionInputs, Pattern, eager, validated_inputs
from .core.layout import Layout
from .dispatch.context import DispatchContext, Verify
from .dispatch.health import BackendHealth
from .dispatch.report import Report
from .patterns.fixed import Fixed

#: A backend that fails stays disabled for the caller's report, or with none for the process.
_health_by_report: WeakKeyDictionary[Report, BackendHealth] = WeakKeyDictionary()
_health_of_process = BackendHealth()
#: Below this many tokens sparsity is not even timed.
_MIN_TOKENS_TO_SPARSIFY = 8192


@eager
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
    memory: LayerState | None = None,
    check: bool = True,
) -> Tensor:
    """Softmax attention, with the shape and dtype of `q`.

    q is [batch, heads, queries, dim], and k and v are [batch, kv_heads, keys, dim], with any
    strides. `mask`, `scale` and `causal` mean what they do to `scaled_dot_product_attention`, and
    may be combined. A query that sees no key gives zeros. Tokens outside `layout` are never made
    sparse.

    With no `pattern`, the result is held to the ceiling of `quality`. `memory`, one for each layer,
    keeps which heads need more bits, and whether sparsity paid. `check=False` compares nothing
    with exact attention, which would wait for the GPU, and so stays dense. `report` counts what
    ran.
    """
    choice, level = parse(Choice, backend), parse(Quality, quality)
    call = validated_inputs(
        q, k, v, quality=level, mask=mask, scale=scale, causal=causal, layout=layout
    )
    if pattern is not None and not isinstance(pattern, Pattern):
        raise ValueError(f"pattern must be one such as patterns.TopK(0.2), not {pattern!r}.")
    check_memory(memory)
    return _run(replace(call, pattern=pattern), choice, report, check, memory)


@eager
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


def check_memory(memory: LayerState | None) -> None:
    if memory is not None and not isinstance(memory, LayerState):
        raise ValueError(f"memory must be a Memory() or None, not {memory!r}.")


def context_for(choice: Choice, report: Report | None, verify: Verify) -> DispatchContext:
    if report is None:
        return DispatchContext(choice, Report(), _health_of_process, verify)
    if not isinstance(report, Report):
        raise ValueError(f"report must be a Report() or None, not {report!r}.")
    health = _health_by_report.setdefault(report, BackendHealth())
    return DispatchContext(choice, report, health, verify)


def _run(
    call: AttentionInputs,
    choice: Choice,
    report: Report | None,
    check: bool,
    memory: LayerState | None = None,
) -> Tensor:
    has_ceiling = call.quality is not Quality.EXACT and call.pattern is None
    verify = Verify.NONE if not check else Verify.ALL if has_ceiling else Verify.OPTIONAL_PACKAGES
    context = context_for(choice, report, verify)
    if not call.work:
        return call.empty_output().zero_()
    may_sparsify = min(call.seqlen_q, call.seqlen_k) >= _MIN_TOKENS_TO_SPARSIFY
    result = attend(call, context, memory or LayerState(), may_sparsify)
    context.report.count(result.label, result.fallbacks, result.estimate)
    assert result.out is not None
    return result.out

"""The library's two functions."""

from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

from torch import Tensor

from ..budget.attend import attend
from ..budget.guard import Request
from ..budget.state import LayerState
from ..core.choices import Choice, Quality, parse
from ..core.inputs import AttentionInputs, Pattern, validated_inputs
from ..core.layout import Layout
from ..core.torch_private import eager
from ..dispatch.context import DispatchContext
from ..dispatch.health import BackendHealth
from ..patterns.fixed import Fixed
from ..report.records import Fallback
from ..report.report import Report
from ..session.length import has_other_keys, is_long_enough

#: A backend that fails stays disabled for the caller's report, or with none for the process.
_health_by_report: WeakKeyDictionary[Report, BackendHealth] = WeakKeyDictionary()
_disabled_in_process: dict[object, Fallback] = {}
#: Below this many tokens sparsity is not considered.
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
    may be combined. A query that sees no key gives zeros. Tokens that `layout` does not name are
    never made sparse, and under a `pattern` neither are its references.

    With no `pattern`, the result is held to the ceiling of `quality`. `memory`, one for each layer,
    keeps whether it needs more bits, and whether sparsity paid. `check=False` compares nothing
    with exact attention, and so neither waits for the GPU nor goes sparse by itself. `report`
    counts what ran.
    """
    request = request_for(backend, quality, report, check, memory)
    call = validated_inputs(
        q, k, v, quality=request.quality, mask=mask, scale=scale, causal=causal, layout=layout
    )
    return run(replace(call, pattern=checked_pattern(pattern)), request)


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
    request = request_for(backend, quality, report, check)
    call = validated_inputs(q, k, v, quality=request.quality, scale=scale)
    return run(replace(call, pattern=Fixed(call, block_mask, block_size)), request)


def checked_pattern(pattern: Pattern | None) -> Pattern | None:
    if pattern is not None and not isinstance(pattern, Pattern):
        raise ValueError(f"pattern must be one such as patterns.TopK(0.2), not {pattern!r}.")
    return pattern


def request_for(
    backend: str, quality: str, report: Report | None, check: bool, memory: LayerState | None = None
) -> Request:
    choice, level = parse(Choice, backend), parse(Quality, quality)
    if memory is not None and not isinstance(memory, LayerState):
        raise ValueError(f"memory must be a Memory() or None, not {memory!r}.")
    is_reported = report is not None
    if report is None:
        report, health = Report(), BackendHealth(disabled=_disabled_in_process)
    elif isinstance(report, Report):
        health = _health_by_report.setdefault(report, BackendHealth())
    else:
        raise ValueError(f"report must be a Report() or None, not {report!r}.")
    context = DispatchContext(choice, report, health, {})
    return Request(
        context, level, memory or LayerState(), checks=bool(check), is_reported=is_reported
    )


def run(call: AttentionInputs, request: Request) -> Tensor:
    if not call.work:
        return call.empty_output().zero_()
    has_ceiling = request.quality is not Quality.EXACT and call.pattern is None
    if not (has_ceiling or request.state.is_suspect):
        request = replace(request, on_device=(Choice.TRITON, Choice.PYTORCH))
    may_plan = is_long_enough(call, _MIN_TOKENS_TO_SPARSIFY, by_area=has_other_keys(call))
    result = attend(call, request, may_plan)
    report = request.context.report
    if result.outcome.choice in request.on_device:
        report.count(result.outcome)
        if request.is_reported and (result.checks or result.pattern_errors):
            report.read_later(partial(replace(result, out=None).settle, request))
    else:
        report.count(result.settle(request))
    assert result.out is not None
    return result.out

"""Serve a call: under its pattern if it has one, and otherwise under the error budget."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from ..backend_loader import loader
from ..backend_loader.backends.bundled import Triton
from ..backend_loader.backends.pytorch import Chunked
from ..backend_loader.backends.sparge import Sparge
from ..backend_loader.base import Backend
from ..core.choices import Choice, Quality
from ..core.device import Device, describe, on_device
from ..core.inputs import AttentionInputs
from ..patterns import Grouped, TopK
from ..patterns.ranked import Ranked
from . import autotune, mend
from .budget import Budget
from .context import DispatchContext, Watch
from .loop import DispatchResult, offer, supported
from .memory import Memory
from .priority import PriorityList, extra_candidates, order, sparsifies
from .report import Fallback


def attend(call: AttentionInputs, context: DispatchContext, memory: Memory) -> DispatchResult:
    """Its `out` is None, only if the request has a host, when the host must compute the call."""
    if call.q.numel() == 0 or call.seqlen_k == 0:
        return DispatchResult(call.empty_output().zero_(), "", [])
    with on_device(call.q.device):
        if call.is_captured or call.q.is_meta:
            context = replace(context, watch=Watch.NONE)
        result = _attend(call, context, memory)
    context.report.count(result.label, result.fallbacks, result.estimate)
    return result


def prepare(choice: Choice, quality: Quality, device: Device, sparse: bool) -> None:
    """Load, and so probe, the backends that a run with these settings is likely to use."""
    exact = quality is Quality.EXACT
    for skips, long in {
        (False, False),
        (False, True),
        (sparse or sparsifies(choice, quality), True),
    }:
        for kind in order(choice, device, skips, long, exact, True):
            usable = isinstance(loader.load(kind, device), Backend)
            if usable and not (exact and kind.always_quantises):
                break
        for kind in (
            extra_candidates(device, skips and sparse, quality) if choice is Choice.AUTO else ()
        ):
            loader.load(kind, device)
    if device.is_gpu and sparsifies(choice, quality) and not sparse:
        loader.load(Triton, device)  # for `mend`


def _attend(call: AttentionInputs, context: DispatchContext, memory: Memory) -> DispatchResult:
    memory.begin(call)
    memory.orders.begin(context.permutation_lifetime)
    if call.pattern is None:
        return _within_budget(call, context, memory)
    if objection := call.pattern.objection(call):
        notes = [Fallback(type(call.pattern).__name__, objection)]
    elif (result := _under_pattern(call, context, memory)).out is not None:
        return result
    else:
        notes = [Fallback("density", "no backend here can skip blocks in such a call")]
        notes = result.fallbacks + notes
    dense = _within_budget(
        replace(call, pattern=None), replace(context, may_sparsify=False), memory
    )
    return replace(dense, fallbacks=list(dict.fromkeys(dense.fallbacks + notes)))


def _under_pattern(
    call: AttentionInputs, context: DispatchContext, memory: Memory
) -> DispatchResult:
    assert call.pattern is not None
    parts: list[DispatchResult] = []
    context = replace(context, host=None)

    def serve(part: AttentionInputs) -> Tensor:
        result = offer(part, autotune.route(part, context).kinds, context, memory)
        assert result.out is not None
        parts.append(replace(result, out=None))  # the method may want to free it
        return result.out

    if call.binding:
        out = call.pattern.compute(call, serve)
        # The first part is the method's sparse one. Its error is that of the blocks left out.
        result = replace(parts[0], out=out) if parts else DispatchResult(out, Chunked.title, [])
    else:
        result = offer(call, autotune.route(call, context).kinds, context, memory)
    density = result.density if parts else call.pattern.density
    detail = "with a block mask" if density is None else f"at {density * 100:.3g}% density"
    fallbacks = list(dict.fromkeys(why for part in [result, *parts] for why in part.fallbacks))
    return replace(result, label=f"{result.label} {detail}", fallbacks=fallbacks, density=density)


def _within_budget(
    call: AttentionInputs, context: DispatchContext, memory: Memory
) -> DispatchResult:
    route = autotune.route(call, context)
    if call.quality is Quality.EXACT or (context.watch is Watch.NONE and not memory.precision):
        return offer(call, route.before_host, context, memory)
    pattern, sparse_kinds, pays_below, why_dense = _sparse_way(call, context, route.kinds)

    def thinned(part: AttentionInputs, densities: list[float]) -> AttentionInputs:
        thin, orders = pattern.by_head(densities), memory.orders
        if (
            isinstance(thin, Grouped)
            and context.permutation_lifetime > 1
            and part.heads == call.heads
        ):
            thin = thin.carrying(orders if orders.suit(call) else None)
        return replace(part, pattern=thin)

    def serve_thinned(part: AttentionInputs, asking: DispatchContext) -> DispatchResult:
        result = offer(part, sparse_kinds, asking, memory, budgeted=True)
        return replace(result, label=f"{result.label} sparse")

    def at_one_go(densities: list[float]) -> DispatchResult | None:
        if context.later is None or Triton not in sparse_kinds:
            return None
        run = partial(serve_thinned, asking=replace(context, watch=Watch.NONE))
        mended = mend.mended(thinned(call, densities), densities, run, memory, context.report)
        if mended is None:
            return None
        result, check = mended
        context.later.append(check)
        return result

    def serve(heads: list[int], quality: Quality, densities: list[float] | None) -> DispatchResult:
        part = replace(call.picking(heads), quality=quality)
        if densities is not None:
            return serve_thinned(thinned(part, densities), context)
        kinds = route.before_host if len(heads) == call.heads else route.kinds
        if quality is Quality.EXACT:
            kinds = autotune.priority_for(part, context.choice, False)
        # That the chosen backend is too coarse for a redo is no fallback: an event tells of it.
        asking = context if quality is call.quality else replace(context, choice=Choice.AUTO)
        if len(heads) < call.heads:  # the budget reads the whole result at once
            asking = replace(asking, later=None)
        return offer(part, kinds, asking, memory)

    result = Budget(call, memory, serve, pays_below).meet(at_one_go)
    if result.refined:
        context.report.note("Heads that missed the ceiling were redone in finer arithmetic.")
    return replace(result, why_dense=why_dense if result.density == 1 else None)


def _sparse_way(
    call: AttentionInputs, context: DispatchContext, dense: PriorityList
) -> tuple[Ranked, PriorityList, float, str | None]:
    """The budget's pattern, its backends, the density below which it pays, and why if not used."""
    pattern: Ranked = Grouped()
    if not (
        context.may_sparsify
        and context.watch is Watch.ALL
        and sparsifies(context.choice, call.quality)
    ):
        return pattern, (), 0.0, None
    if context.choice is Choice.SPARGE and supported(replace(call, pattern=TopK()), (Sparge,)):
        pattern = TopK()
    if objection := pattern.objection(call):
        return pattern, (), 0.0, f"{type(pattern).__name__} {objection}"
    kinds = autotune.priority_for(replace(call, pattern=pattern), context.choice, False)
    if describe(call.q.device).arch != "cpu":
        kinds = tuple(kind for kind in kinds if kind is not Chunked)
    pays_below = autotune.break_even(call, context, dense, kinds, pattern)
    if pays_below is None:
        return pattern, (), 0.0, "no sparse kernel could be timed"
    return pattern, kinds, pays_below, "sparsity would not pay"

"""Compute a call: under its pattern if it has one, and otherwise under the error budget."""

from dataclasses import replace

from torch import Tensor

from ..backend_loader.backends.pytorch import Chunked
from ..backend_loader.backends.sparge import Sparge
from ..core.choices import Choice, Quality
from ..core.device import describe, on_device
from ..core.inputs import AttentionInputs
from ..dispatch import autotune
from ..dispatch.autotune import Route
from ..dispatch.context import DispatchContext, DispatchResult, Verify
from ..dispatch.loop import dispatch
from ..dispatch.priority import sparsifies, supported
from ..dispatch.report import Fallback
from ..patterns import Grouped, TopK
from ..patterns.ranked import Ranked
from .budget import Budget, Sparsity
from .state import LayerState

WOULD_NOT_PAY, TOO_SHORT_TO_GAIN = "sparsity would not pay", "too short to gain"


def attend(
    call: AttentionInputs,
    context: DispatchContext,
    state: LayerState,
    may_sparsify: bool,
    route: Route | None = None,
) -> DispatchResult:
    """`route` is that of the dense call, if the caller has it. The result's `out` is None, only if
    the context has a host, when the host must compute the call."""
    state.begin(call)
    if call.is_captured or call.q.is_meta or call.needs_grad:
        context = replace(context, verify=Verify.NONE)
    waits = state.is_suspect or not context.on_device
    context = replace(context, on_device=not waits, seed=state.seed)
    state.is_suspect = False
    with on_device(call.q.device):
        gave_way: list[Fallback] = []
        if call.pattern is not None:
            result = _under_pattern(call, context)
            if result.out is not None:
                return result
            call, may_sparsify, gave_way = replace(call, pattern=None), False, result.fallbacks

        route = route or autotune.route(call, context)
        sparsity = _sparsity(call, context, route) if may_sparsify else None
        if not (route.hides_verification or may_sparsify or state.is_due_for_verification):
            between_checks = replace(context, verify=Verify.OPTIONAL_PACKAGES)
            result = dispatch(call, route.before_host, between_checks)
        elif call.quality is Quality.EXACT or (
            context.verify is Verify.NONE and not state.precision
        ):
            result = dispatch(call, route.before_host, context)
        else:
            usable = sparsity if isinstance(sparsity, Sparsity) else None
            result = Budget(call, context, state, route, usable).run()
    if sparsity is not None and result.density == 1:
        result = replace(result, why_dense=sparsity if isinstance(sparsity, str) else WOULD_NOT_PAY)
    if gave_way:
        result = replace(result, fallbacks=list(dict.fromkeys(result.fallbacks + gave_way)))
    return result


def _under_pattern(call: AttentionInputs, context: DispatchContext) -> DispatchResult:
    """Its `out` is None if the pattern gives way to a dense call."""
    assert call.pattern is not None
    if objection := call.pattern.objection(call):
        return DispatchResult(None, "", [Fallback(type(call.pattern).__name__, objection)])
    parts: list[DispatchResult] = []

    def compute(part: AttentionInputs) -> Tensor:
        result = dispatch(part, autotune.route(part, context).backends, context)
        assert result.out is not None
        parts.append(replace(result, out=None))  # the method may want to free it
        return result.out

    if call.binding:
        out = call.pattern.compute(call, compute)
        # The first part is the method's sparse one. Its error is that of the blocks left out.
        result = replace(parts[0], out=out) if parts else DispatchResult(out, Chunked.title, [])
    else:
        result = _at_a_density(call, context)
        if result.out is None:
            why = Fallback("density", "no backend here can skip blocks in such a call")
            return replace(result, fallbacks=[*result.fallbacks, why])
        parts.append(replace(result, out=None))
    density = result.density if parts else call.pattern.density
    detail = "with a block mask" if density is None else f"at {density * 100:.3g}% density"
    return replace(
        result,
        label=f"{result.label} {detail}",
        fallbacks=list(dict.fromkeys(why for part in parts for why in part.fallbacks)),
        density=density,
        verdicts=tuple(verdict for part in parts for verdict in part.verdicts),
    )


def _at_a_density(call: AttentionInputs, context: DispatchContext) -> DispatchResult:
    """For a pattern of which only the density binds. `Grouped` has far less error than top-k, so it
    takes its place unless the backend that was chosen by name would then not run."""
    assert call.pattern is not None and call.pattern.density is not None
    backends, pattern = (
        autotune.priority_for(call, context.choice, False),
        Grouped(call.pattern.density),
    )
    grouped = replace(call, pattern=pattern)
    chosen = tuple(kind for kind in backends if kind.choice is context.choice)
    would_displace = any(supported(call, chosen)) and not any(supported(grouped, chosen))
    if not (would_displace or pattern.objection(call)) and any(supported(grouped, backends)):
        # The chosen backends go first all the same, so that the report tells why they did not run.
        result = dispatch(grouped, autotune.route(grouped, context).backends, context)
        if result.out is not None:
            return result
    return dispatch(call, autotune.route(call, context).backends, context)


def _sparsity(
    call: AttentionInputs, context: DispatchContext, route: Route
) -> Sparsity | str | None:
    """How the budget can make the call sparse, or why it cannot. None if it is not meant to."""
    if context.verify is not Verify.ALL or not sparsifies(context.choice, call.quality):
        return None
    if route.is_too_short:
        return TOO_SHORT_TO_GAIN
    pattern: Ranked = Grouped()
    if context.choice is Choice.SPARGE and any(supported(replace(call, pattern=TopK()), (Sparge,))):
        pattern = TopK()
    if objection := pattern.objection(call):
        return f"{type(pattern).__name__} {objection}"
    backends = autotune.priority_for(replace(call, pattern=pattern), context.choice, False)
    if describe(call.q.device).arch != "cpu":
        backends = tuple(kind for kind in backends if kind is not Chunked)
    pays_below = autotune.break_even(call, context, route, backends, pattern)
    if pays_below is None:
        return "no sparse kernel could be timed"
    return Sparsity(pattern, backends, pays_below)

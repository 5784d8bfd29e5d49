"""Decide how a call is computed: under its pattern, under the error budget, or else dense."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor

from ..backend_loader.backends.pytorch import Chunked
from ..backend_loader.backends.sparge import Sparge
from ..backend_loader.base import Backend
from ..core.choices import Choice, Precision, Quality
from ..core.device import on_device
from ..core.inputs import AttentionInputs
from ..core.layout import Layout
from ..dispatch import autotune
from ..dispatch.loop import dispatch
from ..dispatch.priority import PriorityList, priority_for, supported
from ..patterns import Grouped, TopK
from ..patterns.ranked import Ranked
from ..report.records import Blocks, Dense, Fallback, Outcome, WhyDense
from . import compute
from .guard import Request
from .result import Result

#: References that are less of the visual tokens get too few sampled rows to be judged on their own.
#: As queries they then stay dense.
_LEAST_REFERENCES = 1 / 8


def sparsifies(choice: Choice, quality: Quality) -> bool:
    """Whether the error budget may make calls sparse. A chosen dense backend is what runs."""
    sparse_choices = (Choice.AUTO, Choice.TRITON, Choice.SPARGE)
    return choice in sparse_choices and quality not in (Quality.EXACT, Quality.HIGH)


def attend(call: AttentionInputs, request: Request, may_plan: bool) -> Result:
    """The result's `out` is None only if the request has a host, which must then compute it."""
    context, state = request.context, request.state
    state.begin(call, request.quality.ceiling)
    if call.is_captured or call.q.is_meta or call.needs_grad:
        request = replace(request, checks=False)
    with on_device(call.q.device):
        sparse = _not_sparse()
        if call.pattern is not None:
            call = replace(call, layout=call.layout and call.layout.for_patterns())
            sparse, call = _under_pattern(call, request), replace(call, pattern=None)
        elif may_plan and request.checks and sparsifies(context.choice, request.quality):
            candidate = _plannable(call, request)
            if isinstance(candidate, tuple):
                result, failed = dispatch(*candidate, context, partial(compute.planned, request))
                sparse = _with(result or _not_sparse(Dense.SPARSE_PATH_FAILED), failed)
            else:
                sparse = _not_sparse(candidate)
        if sparse.out is not None:
            return sparse

        route = autotune.route(call, context, request.host)
        backends, told = route.before_host, request
        if state.precision > call.precision:
            # That the chosen backend is too coarse for this layer is no fallback: an event tells.
            call = replace(call, precision=state.precision)
            told = replace(request, context=replace(context, choice=Choice.AUTO))
            is_exact = state.precision is Precision.FULL
            backends = priority_for(call, context.choice, False) if is_exact else route.backends
        result = run(compute.dense, call, backends, told)
    if sparse.outcome.why_dense is not None:
        result = replace(
            result, outcome=replace(result.outcome, why_dense=sparse.outcome.why_dense)
        )
    return _with(result, sparse.outcome.fallbacks)


def run(
    way: Callable[[Request, Backend, AttentionInputs, int], Result],
    call: AttentionInputs,
    backends: PriorityList,
    request: Request,
) -> Result:
    """On the first of the backends that can."""
    result, fallbacks = dispatch(call, backends, request.context, partial(way, request))
    host = request.host.title if request.host else ""
    return _with(result or Result(None, Outcome(host)), fallbacks)


def _plannable(
    call: AttentionInputs, request: Request
) -> tuple[AttentionInputs, PriorityList] | WhyDense:
    """The call with the budget's pattern, and its backends; or why it is not worth a plan."""
    choice, top_k = request.context.choice, replace(call, pattern=TopK(), binding=False)
    on_sparge = choice is Choice.SPARGE and any(supported(top_k, (Sparge,)))
    pattern: Ranked = TopK() if on_sparge else Grouped()
    for layout in _layouts(call.layout, pattern):
        call = replace(top_k, pattern=pattern, layout=layout)
        if not (reason := pattern.why_unsupported(call)):
            break
    else:
        return f"{type(pattern).__name__} {reason}"
    backends = tuple(kind for kind in priority_for(call, choice, False) if kind.costs)
    if (costs := next((each.costs for each in supported(call, backends)), None)) is None:
        return Dense.NO_SPARSE_KERNEL
    work, keys, skippable = compute.size_of(call)
    if not costs.pays(work, keys, 0):
        return Dense.TOO_SHORT if costs.pays_if_long else Dense.WOULD_NOT_PAY
    if not costs.pays(work, keys, 1 - skippable) or request.state.backs_off(request.is_early):
        return Dense.WOULD_NOT_PAY
    return call, backends


def _layouts(layout: Layout | None, pattern: Ranked) -> Iterator[Layout | None]:
    """To plan under, the sparsest first. A mask may touch the references, and spare the rest."""
    if layout is None or not pattern.reorders:
        yield layout and layout.for_patterns()
        return
    if layout.references and layout.tokens > (1 - _LEAST_REFERENCES) * layout.sparse_tokens:
        yield replace(layout, references=(), keys=layout.of_keys)
    else:
        yield layout
    if layout.references or layout.of_keys.references:
        yield layout.with_dense_references()


def _under_pattern(call: AttentionInputs, request: Request) -> Result:
    assert call.pattern is not None
    if reason := call.pattern.why_unsupported(call):
        return _with(_not_sparse(), (Fallback(type(call.pattern).__name__, reason),))
    if not call.binding:
        return _at_a_density(call, request)
    parts: list[Result] = []

    def attend_part(part: AttentionInputs) -> Tensor:
        result = _routed(part, request)
        assert result.out is not None
        parts.append(replace(result, out=None))  # the method may want to free it
        return result.out

    out = call.pattern.compute(call, attend_part)
    whole = Outcome(Chunked.title, Chunked.choice, density=call.pattern.density)
    outcome = replace(parts[0].outcome if parts else whole, blocks=Blocks.PATTERN)
    checks = tuple(check for part in parts for check in part.checks)
    errors = tuple(each for part in parts for each in part.pattern_errors)
    fallbacks = tuple(why for part in parts for why in part.outcome.fallbacks)
    return _with(Result(out, outcome, checks, errors), fallbacks)


def _at_a_density(call: AttentionInputs, request: Request) -> Result:
    """For a pattern of which only the density binds. `Grouped` has far less error than top-k, so it
    takes its place unless the backend that was chosen by name would then not run."""
    assert call.pattern is not None and call.pattern.density is not None
    choice, pattern = request.context.choice, Grouped(call.pattern.density)
    backends, grouped = priority_for(call, choice, False), replace(call, pattern=pattern)
    chosen = tuple(kind for kind in backends if kind.choice is choice)
    would_displace = any(supported(call, chosen)) and not any(supported(grouped, chosen))
    if not (would_displace or pattern.why_unsupported(call)) and any(supported(grouped, backends)):
        # The chosen backends go first all the same, so that the report tells why they did not run.
        result = _routed(grouped, request)
        if result.out is not None:
            return result
    result = _routed(call, request)
    if result.out is not None:
        return result
    why = Dense.SPARSE_PATH_FAILED if any(supported(call, backends)) else Dense.NO_SPARSE_KERNEL
    return _with(result, (Fallback("density", why.value),))


def _routed(call: AttentionInputs, request: Request) -> Result:
    """For a call that the host cannot take."""
    way, host = (compute.patterned, request.host) if call.pattern else (compute.dense, None)
    return run(way, call, autotune.route(call, request.context, host).backends, request)


def _not_sparse(why: WhyDense | None = None) -> Result:
    return Result(None, Outcome("", why_dense=why))


def _with(result: Result, fallbacks: tuple[Fallback, ...]) -> Result:
    if not fallbacks:
        return result
    fallbacks = tuple(dict.fromkeys(result.outcome.fallbacks + fallbacks))
    return replace(result, outcome=replace(result.outcome, fallbacks=fallbacks))

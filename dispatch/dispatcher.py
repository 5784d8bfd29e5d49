"""Serve a call: under its pattern if it has one, and otherwise under the error budget."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from ..backend_loader import loader
from ..backend_loader.backends.bundled import Triton
from ..backend_loader.backends.pytorch import Chunked
from ..backend_loader.backends.sparge import Sparge
from ..backend_loader.base import Backend
from ..core.call import Call
from ..core.choices import Choice, Quality
from ..core.device import Device, describe, on_device
from ..patterns import Grouped, TopK
from ..patterns.ranked import Ranked
from . import auto, mend
from .budget import Budget
from .memory import Memory
from .offer import Served, offer, willing
from .order import Order, order, rivals, thins
from .report import Fallback
from .request import Request, Watch


def attend(call: Call, request: Request, memory: Memory) -> Served:
    """Its `out` is None, only if the request has a host, when the host must compute the call."""
    if call.q.numel() == 0 or call.keys == 0:
        return Served(call.empty_output().zero_(), "", [])
    with on_device(call.q.device):
        if call.is_captured or call.q.is_meta:
            request = replace(request, watch=Watch.NONE)
        served = _attend(call, request, memory)
    request.report.count(served.label, served.fallbacks, served.reading)
    return served


def prepare(choice: Choice, quality: Quality, device: Device, sparse: bool) -> None:
    """Load, and so probe, the backends that a run with these settings is likely to use."""
    exact = quality is Quality.EXACT
    for skips, long in {(False, False), (False, True), (sparse or thins(choice, quality), True)}:
        for kind in order(choice, device, skips, long, exact, True):
            usable = isinstance(loader.load(kind, device), Backend)
            if usable and not (exact and kind.always_quantises):
                break
        for kind in rivals(device, skips and sparse, quality) if choice is Choice.AUTO else ():
            loader.load(kind, device)
    if device.is_gpu and thins(choice, quality) and not sparse:
        loader.load(Triton, device)  # for `mend`


def _attend(call: Call, request: Request, memory: Memory) -> Served:
    memory.begin(call)
    memory.orders.begin(request.order_lifetime)
    if call.pattern is None:
        return _within_budget(call, request, memory)
    if objection := call.pattern.objection(call):
        notes = [Fallback(type(call.pattern).__name__, objection)]
    elif (served := _under_pattern(call, request, memory)).out is not None:
        return served
    else:
        notes = [Fallback("density", "no backend here can skip blocks in such a call")]
        notes = served.fallbacks + notes
    dense = _within_budget(replace(call, pattern=None), replace(request, may_thin=False), memory)
    return replace(dense, fallbacks=list(dict.fromkeys(dense.fallbacks + notes)))


def _under_pattern(call: Call, request: Request, memory: Memory) -> Served:
    assert call.pattern is not None
    parts: list[Served] = []
    request = replace(request, host=None)

    def serve(part: Call) -> Tensor:
        served = offer(part, auto.route(part, request).kinds, request, memory)
        assert served.out is not None
        parts.append(replace(served, out=None))  # the method may want to free it
        return served.out

    if call.binding:
        out = call.pattern.compute(call, serve)
        # The first part is the method's sparse one. Its error is that of the blocks left out.
        served = replace(parts[0], out=out) if parts else Served(out, Chunked.title, [])
    else:
        served = offer(call, auto.route(call, request).kinds, request, memory)
    density = served.density if parts else call.pattern.density
    detail = "with a block mask" if density is None else f"at {density * 100:.3g}% density"
    fallbacks = list(dict.fromkeys(why for part in [served, *parts] for why in part.fallbacks))
    return replace(served, label=f"{served.label} {detail}", fallbacks=fallbacks, density=density)


def _within_budget(call: Call, request: Request, memory: Memory) -> Served:
    route = auto.route(call, request)
    if call.quality is Quality.EXACT or (request.watch is Watch.NONE and not memory.finer):
        return offer(call, route.before_host, request, memory)
    pattern, sparse_kinds, pays_below, why_dense = _sparse_way(call, request, route.kinds)

    def thinned(part: Call, densities: list[float]) -> Call:
        thin, orders = pattern.by_head(densities), memory.orders
        if isinstance(thin, Grouped) and request.order_lifetime > 1 and part.heads == call.heads:
            thin = thin.carrying(orders if orders.suit(call) else None)
        return replace(part, pattern=thin)

    def serve_thinned(part: Call, asking: Request) -> Served:
        served = offer(part, sparse_kinds, asking, memory, budgeted=True)
        return replace(served, label=f"{served.label} sparse")

    def at_one_go(densities: list[float]) -> Served | None:
        if request.later is None or Triton not in sparse_kinds:
            return None
        run = partial(serve_thinned, asking=replace(request, watch=Watch.NONE))
        result = mend.mended(thinned(call, densities), densities, run, memory, request.report)
        if result is None:
            return None
        served, check = result
        request.later.append(check)
        return served

    def serve(heads: list[int], quality: Quality, densities: list[float] | None) -> Served:
        part = replace(call.picking(heads), quality=quality)
        if densities is not None:
            return serve_thinned(thinned(part, densities), request)
        kinds = route.before_host if len(heads) == call.heads else route.kinds
        if quality is Quality.EXACT:
            kinds = auto.fixed_order(part, request.choice, False)
        # That the chosen backend is too coarse for a redo is no fallback: an event tells of it.
        asking = request if quality is call.quality else replace(request, choice=Choice.AUTO)
        if len(heads) < call.heads:  # the budget reads the whole result at once
            asking = replace(asking, later=None)
        return offer(part, kinds, asking, memory)

    served = Budget(call, memory, serve, pays_below).meet(at_one_go)
    if served.refined:
        request.report.note("Heads that missed the ceiling were redone in finer arithmetic.")
    return replace(served, why_dense=why_dense if served.density == 1 else None)


def _sparse_way(
    call: Call, request: Request, dense: Order
) -> tuple[Ranked, Order, float, str | None]:
    """The budget's pattern, its backends, the density below which it pays, and why if not used."""
    pattern: Ranked = Grouped()
    if not (
        request.may_thin and request.watch is Watch.ALL and thins(request.choice, call.quality)
    ):
        return pattern, (), 0.0, None
    if request.choice is Choice.SPARGE and willing(replace(call, pattern=TopK()), (Sparge,)):
        pattern = TopK()
    if objection := pattern.objection(call):
        return pattern, (), 0.0, f"{type(pattern).__name__} {objection}"
    kinds = auto.fixed_order(replace(call, pattern=pattern), request.choice, False)
    if describe(call.q.device).arch != "cpu":
        kinds = tuple(kind for kind in kinds if kind is not Chunked)
    pays_below = auto.break_even(call, request, dense, kinds, pattern)
    if pays_below is None:
        return pattern, (), 0.0, "no sparse kernel could be timed"
    return pattern, kinds, pays_below, "sparsity would not pay"

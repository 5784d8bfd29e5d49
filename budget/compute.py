"""The three ways in which a backend computes a call: planned, under a pattern, or dense.

Each takes at most `step` heads at a time, and gives the same result for any `step`.
"""

import math
from dataclasses import replace

from torch import Tensor

from ..backend_loader.base import Backend, of_right_shape
from ..core.device import download
from ..core.inputs import AttentionInputs
from ..core.scratch import head_slices
from ..dispatch.health import unchecked
from ..report.records import Blocks, Outcome
from .calibration import even_rows
from .guard import NO_LIMITS, Guard, Request, limits_under
from .planner import Planner
from .result import Result


def planned(request: Request, backend: Backend, call: AttentionInputs, step: int) -> Result:
    """Plan, compute, calibrate, judge and repair. A head that fails is redone dense."""
    ceiling, out = request.plan_ceiling, _room(backend, call, step)
    planner = Planner(call, backend, ceiling, request.state.seed, request.counts_on_calibration)
    for items, heads, work in planner.plan(step):
        out = _fill(out, call, items, heads, backend, work)
        del work  # before the next is made
    assert out is not None
    guard, whole = Guard(request, backend, call, is_planned=True), replace(call, pattern=None)
    sample = planner.sample(guard.calibrate(whole, out, planner.rows))
    figures = guard.judge(whole, out, limits_under(ceiling), sample)
    check = guard.repair(whole, out, figures)

    densities, costs, size = download(planner.densities), backend.costs, size_of(call)

    def price(recomputed: float) -> tuple[float, bool]:
        assert costs is not None
        density = 1 - (1 - float(densities().numpy().mean())) * size[2]
        return density, costs.pays(*size[:2], density, recomputed)

    return Result(out, _outcome(backend, call, Blocks.PLANNER, None), (check,), price=price)


def patterned(request: Request, backend: Backend, call: AttentionInputs, step: int) -> Result:
    """Each group of heads is judged and repaired under the very blocks that it was computed on.
    If only the density binds, the result is then calibrated."""
    assert call.pattern is not None
    outcome = _outcome(backend, call, Blocks.PATTERN, call.pattern.density)
    if not request.checks:
        return Result(unchecked(backend, call, step), outcome)
    guard, checks = Guard(request, backend, call), []
    if backend.is_reference or not backend.takes_blocks:
        out: Tensor | None = unchecked(backend, call, step)
    else:
        out = _room(backend, call, step)
        for heads in head_slices(call, backend.heads_at_once(call.part(slice(0, step)))):
            work = backend.operands(call.part(heads)).arranged(fused=backend.has_triton).as_call()
            out = _fill(out, call, slice(0, len(call.q)), heads, backend, work)
            figures = guard.judge(work, out[:, heads], guard.limits)
            checks.append(guard.repair(work, out[:, heads], figures))
            del work
    assert out is not None
    whole = replace(call, pattern=None)
    if not call.binding:
        guard.calibrate(whole, out, even_rows(call, request.state.seed))
    if backend.takes_blocks and not request.is_reported:
        return Result(out, outcome, tuple(checks))
    against_dense = guard.judge(whole, out, NO_LIMITS)
    if not backend.takes_blocks:
        guard.hold_to_the_pattern(call, against_dense)
    return Result(out, outcome, tuple(checks), (download(against_dense),))


def dense(request: Request, backend: Backend, call: AttentionInputs, step: int) -> Result:
    out, outcome = unchecked(backend, call, step), _outcome(backend, call, Blocks.ALL, 1.0)
    if backend.is_reference or not request.checks:
        return Result(out, outcome)
    guard = Guard(request, backend, call)
    return Result(out, outcome, (guard.repair(call, out, guard.judge(call, out, guard.limits)),))


def size_of(call: AttentionInputs) -> tuple[int, int, float]:
    """A batch item's work; the keys of a square call that streams as much for its work; and the
    share of its scores that may be left out."""
    queries, keys = call.seqlen_q, call.seqlen_k
    skippable = math.prod(call.sparse_tokens) / (queries * keys)
    return call.work // len(call.q), 3 * queries * keys // (queries + 2 * keys), skippable


def _room(backend: Backend, call: AttentionInputs, step: int) -> Tensor | None:
    """The output of a call that is computed in parts. Scratch memory would split its block."""
    return None if step == backend.heads_at_once(call) == call.heads else call.empty_output()


def _fill(
    out: Tensor | None, call: AttentionInputs, items: slice, heads: slice, backend: Backend,
    work: AttentionInputs,
) -> Tensor:  # fmt: skip
    """The call's output, with the part that `work` computes."""
    if out is None:
        return of_right_shape(backend.run(work), work)[..., : call.head_dim].to(call.q.dtype)
    backend.run_into(work, out[items, heads])
    return out


def _outcome(
    backend: Backend, call: AttentionInputs, blocks: Blocks, density: float | None
) -> Outcome:
    return Outcome(
        backend.label(call), backend.choice, backend.precision(call), (), blocks, density
    )

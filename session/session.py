"""One sampling run, in any host."""

import contextlib
import logging
import math
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..backend_loader import loader
from ..backend_loader.backends.bundled import Triton
from ..backend_loader.backends.pytorch import Chunked, Fused
from ..backend_loader.base import Backend
from ..budget.attend import WOULD_NOT_PAY, attend
from ..budget.budget import SPARSE
from ..budget.state import Backoff, LayerState
from ..core.choices import Choice, Quality
from ..core.clock import take_compile_seconds
from ..core.device import Device, on_device
from ..core.inputs import AttentionInputs, Pattern, eager, validated_inputs
from ..core.layout import Layout
from ..core.scratch import FreeMemory, free_bytes
from ..dispatch import autotune
from ..dispatch.context import DispatchContext, DispatchResult, Host, Verify
from ..dispatch.health import BackendHealth, fallback_for, is_out_of_memory, must_propagate
from ..dispatch.priority import extra_candidates, priority_list, supported
from ..dispatch.report import Fallback
from ..patterns.checks import check_count, is_count
from .settings import (
    ALWAYS_DENSE,
    BELOW_MIN_TOKENS,
    OUTSIDE_THE_WINDOW,
    Place,
    Policy,
    Settings,
    SparseMethod,
)
from .statistics import Statistics
from .verdict import TOO_SHORT

if TYPE_CHECKING:
    from typing import Self

_log = logging.getLogger("attention_pilot")


def _on_pytorch(call: AttentionInputs) -> Tensor:
    return next(supported(call, (Fused, Chunked))).run(call)


#: The host of a caller who has no attention function of their own.
PYTORCH = Host("sdpa", _on_pytorch, is_exact=True, title=Fused.title)


@dataclass(eq=False)
class Plan:
    """For the calls of one signature."""

    work: int
    #: Its queries or its keys, whichever are fewer.
    tokens: int
    host_title: str
    route: autotune.Route | None = None
    #: Set once they go straight to the host: what to count for each.
    pass_through: DispatchResult | None = None
    calls: int = 0
    backoff: Backoff = field(default_factory=Backoff)
    #: The layer of the last planned call. Until one has paid, the next call waits to hear of it.
    on_trial: Hashable = None

    @property
    def host_seconds(self) -> float | None:
        return self.route.host_seconds if self.route else None


class Session:
    """One sampling run: the backends, the error budget, the guard and a report. Nothing carries
    over from one session to the next.

    Args:
        backend, quality: As for `attention`.
        steps: How many steps the run has. Without it, every step may be sparse.
        layers: How many layers the model has, for negative numbers in `dense_layers`.
        pattern: Takes the place of the error budget and of `density`.
        sparse_steps: The steps that may be sparse, in place of `sparse_start` and `sparse_end`.
        sampled_steps: The steps that this run samples, if several runs share the schedule.
        free_memory: The bytes that a call could get on a device, if the host can free more than
            torch knows of. Backends take as many heads at a time as fit in them.
        settings: The node's `density`, `sparse_start`, `sparse_end`, `dense_layers`, `min_tokens`.
    """

    def __init__(
        self,
        backend: str = "auto",
        quality: str = "balanced",
        *,
        steps: int | None = None,
        layers: int | None = None,
        pattern: Pattern | SparseMethod | None = None,
        sparse_steps: Container[int] | None = None,
        sampled_steps: range | None = None,
        free_memory: FreeMemory | None = None,
        **settings: Any,
    ) -> None:
        checked = Settings(backend, quality, **settings)
        for name, count in (("steps", steps), ("layers", layers)):
            if count is not None:
                check_count(name, count, least=1)
        if pattern is not None and not isinstance(pattern, Pattern | SparseMethod):
            raise ValueError(f"pattern must be one such as patterns.TopK(0.2), not {pattern!r}.")
        if sampled_steps is not None and not (isinstance(sampled_steps, range) and sampled_steps):
            raise ValueError(f"sampled_steps must be such as range(2, 4), not {sampled_steps!r}.")
        if sparse_steps is None and steps is not None:
            shares = (checked.sparse_start, checked.sparse_end)
            sparse_steps = range(*(math.ceil(share * steps - 1e-9) for share in shares))
        self.steps, self._pattern, self._last_step = steps, pattern, 0
        self._sampled_steps = sampled_steps
        self.policy = Policy(checked, pattern, sparse_steps, layers)
        self.statistics = Statistics(self.policy)
        self._health = BackendHealth(partial(free_bytes, by_the_host=free_memory))
        self._plans: dict[Hashable, Plan] = {}
        self._layers: dict[Hashable, LayerState] = {}
        #: By layer: reads the GPU's verdict on its last call.
        self._unread: dict[Hashable, Callable[[], None]] = {}
        #: The calls of each kind of forward pass that has none but the host's.
        self._idle_passes: dict[Hashable, Counter[Plan]] = {}
        self._awaits_sparsity = self.policy.sets_sparsity
        #: Why calls of this forward pass were dense. None stands for one that had no such reason.
        self._why_dense: set[str | None] = set()
        self._bypasses: list[str] = []
        self._final: dict[str, Any] | None = None

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(finished=kind is None)

    @eager
    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        layer: int | None = None,
        step: int = 0,
        branch: Hashable = None,
        mask: Tensor | None = None,
        scale: float | None = None,
        causal: bool = False,
        layout: Layout | None = None,
    ) -> Tensor:
        """As `attention_pilot.attention`, for one call of the run.

        Args:
            layer: The block's number, from 0. Without it, the call has no history and waits for
                its check.
            step: The step's number, from 0.
            branch: Tells apart the calls that a layer makes in one step: "cond" and "uncond".
        """
        if layer is not None and not is_count(layer, least=0):
            raise ValueError(f"layer must be a number from 0 or None, not {layer!r}.")
        if not is_count(step, least=0) or (self.steps and step >= self.steps):
            raise ValueError(f"step must be a number from 0, and below steps, not {step!r}.")
        if not isinstance(branch, Hashable):
            raise ValueError(f'branch must be a name such as "cond", not {branch!r}.')
        call = validated_inputs(
            q, k, v, quality=self.policy.quality, mask=mask, scale=scale, causal=causal,
            layout=layout,
        )  # fmt: skip
        place = Place(step, self.steps or step + 1, layer or 0, slice(0, call.heads))
        out = self.run(call, place, None if layer is None else (layer, branch), PYTORCH)
        return _on_pytorch(call) if out is None else out

    def run(
        self, call: AttentionInputs, place: Place, layer_key: Hashable, host: Host
    ) -> Tensor | None:
        """For a host with an attention function of its own, which it must use if this is None.

        Calls with the same signature and `layer_key` share a history. None has no history.
        """
        if self._final is not None:
            raise ValueError("This session is closed. Open another for the next run.")
        if not call.work:
            return call.empty_output().zero_()
        signature = (host.name, call.signature)
        if (plan := self._plans.get(signature)) is None:
            tokens = min(call.seqlen_q, call.seqlen_k)
            plan = self._plans.setdefault(signature, Plan(call.work, tokens, host.title))
        plan.calls += 1
        self._last_step = max(self._last_step, place.step)
        if (result := plan.pass_through) is None:
            try:
                key = None if layer_key is None else (plan, layer_key)
                result = self._compute(call, place, key, plan, host)
            except Exception as error:  # whatever goes wrong here, the host finishes the render
                if must_propagate(error, "Attention Pilot", call.q.device):
                    raise
                _log.debug("Attention Pilot failed", exc_info=True)
                why = fallback_for(self.policy.choice.value, self.policy.choice, error)
                result = DispatchResult(None, host.title, [why])
                plan.pass_through = None if is_out_of_memory(error) else result
        self._why_dense.add(result.why_dense)
        self._count(result, plan)
        return result.out

    def _count(self, result: DispatchResult, plan: Plan, calls: int = 1) -> None:
        self.statistics.add(
            result, plan.work, plan.tokens, plan.host_title, plan.host_seconds, calls
        )

    def _compute(
        self, call: AttentionInputs, place: Place, key: Hashable, plan: Plan, host: Host
    ) -> DispatchResult:
        policy, statistics = self.policy, self.statistics
        if call.needs_grad:
            statistics.note(f"Calls that need gradients went to {host.title} untouched.")
            plan.pass_through = DispatchResult(None, host.title, [])
            return plan.pass_through
        context = DispatchContext(
            policy.choice, statistics, self._health, Verify.ALL, host, on_device=key is not None
        )
        if plan.route is None:
            with on_device(call.q.device):
                plan.route = autotune.route(call, context)
        allowed = policy.apply(call, place) if policy.allows_sparsity else None
        may_sparsify = isinstance(allowed, AttentionInputs)
        for waited_for in (key, None if plan.backoff.has_paid else plan.on_trial):
            if read_verdict := self._unread.pop(waited_for, None):
                read_verdict()
        if (state := self._layers.get(key)) is None:
            state = LayerState(len(self._layers), plan.backoff)
            state = state if key is None else self._layers.setdefault(key, state)

        measured, clock = statistics.measuring_seconds, statistics.attention_clock
        take_compile_seconds()  # any so far were not this call's
        with contextlib.nullcontext() if call.is_captured else clock.timing(call.q.device):
            call = allowed if isinstance(allowed, AttentionInputs) else call
            result = attend(call, context, state, may_sparsify, plan.route)
        statistics.measuring_seconds += take_compile_seconds()
        statistics.measuring_while_timed += statistics.measuring_seconds - measured
        if isinstance(allowed, str):
            result = replace(result, why_dense=allowed)

        place = replace(place, options={})  # a host's options may hold tensors
        plan.on_trial = key if result.verdicts and result.label.endswith(SPARSE) else None
        if result.verdicts:
            pending = replace(result, out=None)
            self._unread[key] = partial(self._settle, place, plan, state, pending)
        elif result.out is not None or allowed not in (None, BELOW_MIN_TOKENS, ALWAYS_DENSE):
            statistics.add_cell(place, plan.work, result)
        elif Fallback.OUT_OF_MEMORY not in [why.reason for why in result.fallbacks]:
            plan.pass_through = result
        if result.out is None and plan.route.is_too_short:
            statistics.note(f"{TOO_SHORT} went to {host.title}.")
        return result

    def _settle(self, place: Place, plan: Plan, state: LayerState, result: DispatchResult) -> None:
        """Complete the figures of a call that was left to the GPU."""
        verdict = state.settle([read() for read in result.verdicts])
        result = replace(result, estimate=verdict.estimate, recomputed=verdict.recomputed)
        if result.label.endswith(SPARSE):
            result = replace(result, density=verdict.density)
            if verdict.density == 1:
                dense = result.label.removesuffix(SPARSE)
                self.statistics.relabel(result.label, dense, plan.work, plan.tokens, WOULD_NOT_PAY)
        self.statistics.add_cell(place, plan.work, result)

    @contextlib.contextmanager
    def forward_pass(self, device: torch.device, kind: Hashable = None) -> Iterator[bool]:
        """Times one forward pass of the model. Yields whether its calls need to come here.

        They need not if an earlier pass of the same `kind` had none but the host's. The report
        then counts the calls of that pass again.
        """
        idle = self._idle_passes.get(kind)
        before = Counter({plan: plan.calls for plan in self._plans.values()})
        with self.statistics.model_clock.timing(device):
            yield idle is None
        for plan, calls in (idle or {}).items():
            assert plan.pass_through is not None
            self._count(plan.pass_through, plan, calls)
        made = Counter({plan: plan.calls for plan in self._plans.values()}) - before
        if kind is not None and made and all(plan.pass_through for plan in made):
            self._idle_passes[kind] = made
        if self._awaits_sparsity:
            self._warn_if_all_dense()

    def warn(self, warning: str) -> None:
        """For a host that knows why calls go past the session: at once, and as the verdict."""
        _log.warning("Attention Pilot: %s", warning)
        self._bypasses.append(warning)
        self._awaits_sparsity = False

    def _warn_if_all_dense(self) -> None:
        """Once, as soon as it shows, since the summary comes only after a long render."""
        reasons, self._why_dense = self._why_dense, set()
        self._awaits_sparsity = OUTSIDE_THE_WINDOW in reasons
        # Without a reason, a call was sparse, or went past the backends and that has been told.
        if reasons and not self._awaits_sparsity and None not in reasons:
            told = "; ".join(sorted(map(str, reasons)))
            _log.warning("Attention Pilot: so far no call can be sparse (%s).", told)

    @property
    def report(self) -> dict[str, Any]:
        """The data of docs/report.md. Before the run has ended, this waits for the GPU."""
        if self._final is not None:
            return self._final
        self._read_verdicts()
        return self._data(False, [])

    def close(self, finished: bool = True, warnings: list[str] | None = None) -> None:
        """End the run, and free all but its report. `warnings` are the host's own."""
        if self._final is not None:
            return
        try:
            with contextlib.nullcontext() if finished else contextlib.suppress(RuntimeError):
                self._read_verdicts()  # after an error, the GPU may no longer answer
            self._final = self._data(finished, warnings or [])
        finally:
            for state in (self._plans, self._layers, self._unread, self._idle_passes):
                state.clear()

    def _read_verdicts(self) -> None:
        while self._unread:
            self._unread.popitem()[1]()

    def _data(self, finished: bool, warnings: list[str]) -> dict[str, Any]:
        notes = self._pattern.notes if isinstance(self._pattern, SparseMethod) else []
        steps = self.steps or self._last_step + 1
        sampled = self._sampled_steps or range(steps)
        return self.statistics.data(steps, sampled, finished, self._bypasses, [*notes, *warnings])

    def preload(self, device: Device) -> None:
        """Load, and so probe, the likely backends. A probe needs GPU memory of its own, so this is
        best done before the model is loaded."""
        choice, quality = self.policy.choice, self.policy.quality
        exact = quality is Quality.EXACT
        for sparse, long in {(False, False), (False, True), (self.policy.allows_sparsity, True)}:
            for kind in priority_list(choice, device, sparse, long, exact, True):
                usable = isinstance(loader.load(kind, device), Backend)
                if usable and not (exact and kind.always_quantises):
                    break
            if choice is Choice.AUTO:
                for kind in extra_candidates(device, sparse and self.policy.sets_sparsity, quality):
                    loader.load(kind, device)
        if device.is_gpu:
            loader.load(Triton, device)  # it repairs the others' results

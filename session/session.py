"""One sampling run, in any host."""

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Container, Hashable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..backend_loader import loader
from ..backend_loader.backends.bundled import Triton
from ..backend_loader.backends.pytorch import Chunked, Fused
from ..backend_loader.base import Backend
from ..budget.attend import attend
from ..budget.guard import Request
from ..budget.result import Result
from ..budget.state import Backoffs, LayerState, backoffs
from ..core.choices import Choice, Quality
from ..core.clock import setup_seconds
from ..core.device import Device, on_device
from ..core.inputs import AttentionInputs, Pattern, validated_inputs
from ..core.layout import Layout
from ..core.scratch import FreeMemory, free_bytes
from ..core.torch_private import eager
from ..dispatch import autotune, timings
from ..dispatch.context import DispatchContext, Host
from ..dispatch.health import BackendHealth, fallback_for, must_propagate
from ..dispatch.priority import candidates, priority_list, supported
from ..patterns.checks import check_count, is_count
from ..report.records import Blocks, Dense, Event, Outcome, WhyDense, phrase
from ..report.report import log_fallbacks
from ..report.statistics import CallSize, Statistics
from .settings import Place, Policy, Settings, SparseMethod
from .verdict import Subject
from .window import are_steps, window_of_a_session

if TYPE_CHECKING:
    from typing import Self

_log = logging.getLogger("attention_pilot")


def _on_pytorch(call: AttentionInputs) -> Tensor:
    return next(supported(call, (Fused, Chunked))).run(call)


#: The host of a caller who has no attention function of their own.
PYTORCH = Host("sdpa", _on_pytorch, is_exact=True, title=Fused.title)


#: Reasons to stay dense that hold for every call of a signature.
_LASTING = (None, Dense.BELOW_MIN_TOKENS, Dense.ALWAYS_DENSE)


@dataclass(eq=False)
class _Branch:
    """The calls of one signature in one branch, which come in a fixed order."""

    backoffs: Backoffs = field(default_factory=backoffs)
    layers: dict[Hashable, LayerState] = field(default_factory=dict)
    #: The layer of the last planned call. Until one has paid, the next call waits to hear of it.
    on_trial: LayerState | None = None


class Session:
    """One sampling run: the backends, the error budget, the guard and a report. Nothing carries
    over from one session to the next.

    Args:
        backend, quality: As for `attention`.
        steps: How many steps the run has. Without it, every step may be sparse.
        layers: How many layers the model has, for negative numbers in `dense_layers`.
        pattern: Takes the place of the error budget and of `density`.
        sparse_steps: The steps that may be sparse, in place of `sparse_start` and `sparse_end`.
            All others are dense.
        sampled_steps: The steps that this run samples, if several runs share the schedule.
        free_memory: The bytes that a call could get on a device, if the host can free more than
            torch knows of. Backends take as many heads at a time as fit in them.
        settings: The node's `density`, `sparse_start`, `sparse_end`, `dense_layers`, `min_tokens`,
            `dense_start` and `dense_references`.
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
        if sampled_steps is not None and not (
            isinstance(sampled_steps, range) and sampled_steps and are_steps(sampled_steps, steps)
        ):
            raise ValueError(f"sampled_steps must be such as range(2, 4), not {sampled_steps!r}.")
        if free_memory is not None and not callable(free_memory):
            raise ValueError(f"free_memory must be a function of a device, not {free_memory!r}.")
        self.steps, self._pattern, self._last_step = steps and int(steps), pattern, 0
        self._sampled_steps = sampled_steps
        shares = (checked.sparse_start, checked.sparse_end)
        window = window_of_a_session(shares, settings, self.steps, sparse_steps)
        self.policy = Policy(checked, pattern, window, layers and int(layers))
        self.statistics = Statistics()
        health = BackendHealth(partial(free_bytes, by_the_host=free_memory))
        self._context = DispatchContext(self.policy.choice, self.statistics, health, {})
        #: By signature, once its calls go straight to the host: counts so many of them.
        self._passed_through: dict[Hashable, Callable[[int], None]] = {}
        self._branches: dict[Hashable, _Branch] = {}
        #: By layer: each waits for the check of one of its last calls, and counts that call.
        #: Threads may share a layer, so an entry stays, and only its queue is emptied.
        self._unsettled: dict[LayerState | None, deque[Callable[[], None]]] = {}
        self._awaits_sparsity = self.policy.sets_sparsity
        #: Why calls of this forward pass were dense. None stands for one that had no such reason.
        self._why_dense: set[WhyDense | None] = set()
        self._bypasses: list[str] = []
        self._final: dict[str, Any] | None = None
        timings.forget(only_new=True)
        loader.forget_passing_faults()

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
        if layer is None and self.policy.dense_layers:
            raise ValueError("dense_layers needs to know each call's layer: pass layer=.")
        if not is_count(step, least=0) or (self.steps and step >= self.steps):
            raise ValueError(f"step must be a number from 0, and below steps, not {step!r}.")
        if not isinstance(branch, Hashable):
            raise ValueError(f'branch must be a name such as "cond", not {branch!r}.')
        call = validated_inputs(
            q, k, v, quality=self.policy.quality, mask=mask, scale=scale, causal=causal,
            layout=layout,
        )  # fmt: skip
        step, heads = int(step), slice(0, call.heads)
        place = Place(step, self.steps or step + 1, int(layer or 0), heads, branch=branch)
        out = self.run(call, place, layer, PYTORCH)
        return _on_pytorch(call) if out is None else out

    def run(
        self, call: AttentionInputs, place: Place, layer_key: Hashable, host: Host
    ) -> Tensor | None:
        """For a host with an attention function of its own, which it must use if this is None.

        Calls with the same signature, branch and `layer_key` share a history. None has no history.
        """
        if self._final is not None:
            raise ValueError("This session is closed. Open another for the next run.")
        if not call.work:
            return call.empty_output().zero_()
        self._last_step = max(self._last_step, place.step)
        if count := self.passed_through(call, host):
            count(1)
            return None
        statistics, before = self.statistics, setup_seconds()
        clock = statistics.attention_clock.timing(call.q.device)
        try:
            with contextlib.nullcontext() if call.is_captured else clock:
                try:
                    return self._compute(call, place, layer_key, host)
                except Exception as error:  # whatever goes wrong here, the host finishes the render
                    if must_propagate(error, "Attention Pilot", call.q.device):
                        raise
                    _log.debug("Attention Pilot failed", exc_info=True)
                    why = fallback_for(self.policy.choice.value, self.policy.choice, error)
                    dense = Dense.SPARSE_PATH_FAILED if self.policy.allows_sparsity else None
                    outcome = Outcome(host.title, fallbacks=(why,), why_dense=dense)
                    self._pass_through(call, host, outcome, None)
                    return None
        finally:
            statistics.measuring_seconds += setup_seconds() - before

    def passed_through(self, call: AttentionInputs, host: Host) -> Callable[[int], None] | None:
        """If all such calls go to the host from now on: a function that counts so many of them."""
        return self._passed_through.get((host.name, call.signature))

    def _compute(
        self, call: AttentionInputs, place: Place, layer_key: Hashable, host: Host
    ) -> Tensor | None:
        policy, statistics = self.policy, self.statistics
        if call.needs_grad:
            statistics.note(Event.GRADIENTS, host.title)
            self._pass_through(call, host, Outcome(host.title), None)
            return None
        with on_device(call.q.device):
            route = autotune.route(call, self._context, host)
        branch = self._branches.setdefault((host.name, call.signature, place.branch), _Branch())
        if (state := branch.layers.get(layer_key)) is None:
            state = LayerState(place.layer + place.step, branch.backoffs)
            branch.layers |= {} if layer_key is None else {layer_key: state}
        is_early = policy.is_early(place.step)
        self._settle_for(state, None if branch.backoffs[is_early].has_paid else branch.on_trial)

        allowed = policy.apply(call, place) if policy.allows_sparsity else None
        waits = layer_key is None or state.is_suspect
        request = Request(
            self._context, policy.quality, state, host, on_device=() if waits else tuple(Choice),
            is_early=is_early,
        )  # fmt: skip
        if isinstance(allowed, AttentionInputs):
            result = attend(allowed, request, may_plan=True)
        else:
            result = attend(call, request, may_plan=False)
            result = replace(result, outcome=replace(result.outcome, why_dense=allowed))
        out, outcome = result.out, result.outcome
        if out is None and route.is_too_short:
            statistics.note(Event.TOO_SHORT, host.title)
        if out is None and not isinstance(allowed, AttentionInputs) and allowed in _LASTING:
            self._pass_through(call, host, outcome, route.host_seconds)
            return None

        log_fallbacks(outcome)
        self._why_dense.add(outcome.why_dense)
        branch.on_trial = state if outcome.blocks is Blocks.PLANNER else None
        size = _size_of(call, host, route.host_seconds)
        # Neither the output nor the host, whose function may hold tensors, is kept meanwhile.
        result, request = replace(result, out=None), replace(request, host=None)
        settle = partial(self._settle, result, request, size, place.step, place.layer)
        if waits or not (result.checks or result.pattern_errors):
            settle()
        else:
            self._unsettled.setdefault(state, deque()).append(settle)
        return out

    def _settle(
        self, result: Result, request: Request, size: CallSize, step: int, layer: int
    ) -> None:
        outcome = result.settle(request)
        if request.is_early and outcome.why_dense is Dense.WOULD_NOT_PAY:
            outcome = replace(outcome, why_dense=Dense.WOULD_NOT_PAY_YET)
        self.statistics.add(outcome, size)
        self.statistics.add_cell(outcome, size.work, step, layer, request.is_early)

    def _pass_through(
        self, call: AttentionInputs, host: Host, outcome: Outcome, host_seconds: float | None
    ) -> None:
        """Count a call that is left to the host, as all such will be unless memory ran out."""
        size = _size_of(call, host, host_seconds)

        def count(calls: int) -> None:
            self._why_dense.add(outcome.why_dense)
            self.statistics.add(outcome, size, calls)

        count(1)
        if not any(why.is_out_of_memory for why in outcome.fallbacks):
            self._passed_through[host.name, call.signature] = count

    @contextlib.contextmanager
    def forward_pass(self, device: torch.device) -> Iterator[None]:
        """Times one forward pass of the model."""
        with self.statistics.model_clock.timing(device):
            yield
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
        self._awaits_sparsity = Dense.OUTSIDE_THE_WINDOW in reasons
        # Without a reason, a call was sparse, or went past the backends and that has been told.
        if reasons and not self._awaits_sparsity and None not in reasons:
            told = "; ".join(sorted(phrase(why) for why in reasons if why))
            _log.warning("Attention Pilot: so far no call can be sparse (%s).", told)

    @property
    def report(self) -> dict[str, Any]:
        """The data of docs/report.md. Before the run has ended, this waits for the GPU."""
        if self._final is not None:
            return self._final
        self._settle_for(*self._unsettled)
        return self._data(False, [])

    def close(self, finished: bool = True, warnings: list[str] | None = None) -> None:
        """End the run, and free all but its report. `warnings` are the host's own."""
        if self._final is not None:
            return
        try:
            with contextlib.nullcontext() if finished else contextlib.suppress(RuntimeError):
                self._settle_for(*self._unsettled)  # after an error, the GPU may no longer answer
            self._final = self._data(finished, warnings or [])
        finally:
            for state in (self._passed_through, self._branches, self._unsettled):
                state.clear()

    def _settle_for(self, *layers: LayerState | None) -> None:
        for queue in filter(None, map(self._unsettled.get, layers)):
            while queue:
                try:
                    settle = queue.popleft()
                except IndexError:  # another thread was quicker
                    break
                settle()

    def _data(self, finished: bool, warnings: list[str]) -> dict[str, Any]:
        method = self._pattern if isinstance(self._pattern, SparseMethod) else None
        notes = method.notes if method else []
        steps = self.steps or self._last_step + 1
        policy = self.policy
        run = {
            "subject": asdict(Subject()),
            "backend": policy.choice.value,
            "quality": policy.quality.value,
            "ceiling": None if policy.sets_sparsity else policy.quality.ceiling,
            "early_ceiling": policy.quality.early_ceiling if policy.starts_sparse else None,
            "sparsity": policy.sparsity,
            "tuning_outcome": method and method.tuning_outcome,
            "min_tokens": policy.min_tokens,
            "finished": finished,
            "steps": steps,
            "sampled_steps": list(self._sampled_steps or range(steps)),
        }
        return self.statistics.data(run, self._bypasses, policy.ignored, [*notes, *warnings])

    def preload(self, device: Device) -> None:
        """Load, and so probe, the likely backends. A probe needs GPU memory of its own, so this is
        best done before the model is loaded."""
        choice, exact = self.policy.choice, self.policy.quality is Quality.EXACT
        for sparse, long in {(False, False), (False, True), (self.policy.allows_sparsity, True)}:
            for kind in priority_list(choice, device, sparse, long, exact, True):
                usable = isinstance(loader.load(kind, device), Backend)
                if usable and not (exact and kind.always_quantises):
                    break
            if choice is Choice.AUTO:
                for kind in candidates((), device, sparse and self.policy.sets_sparsity, exact):
                    loader.load(kind, device)
        if device.is_gpu:
            loader.load(Triton, device)  # it repairs the others' results


def _size_of(call: AttentionInputs, host: Host, host_seconds: float | None) -> CallSize:
    return CallSize(call.work, min(call.seqlen_q, call.seqlen_k), host.title, host_seconds)

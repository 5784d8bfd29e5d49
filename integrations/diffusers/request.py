"""One request on one thread: its session, its steps and its forward passes."""

import contextlib
import itertools
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ...core.inputs import validated_inputs
from ...core.layout import NO_VISUAL_TOKENS, Layout
from ...core.torch_private import is_forward_ad_enabled, set_forward_ad_enabled
from ...dispatch.context import Host
from ...session.schedule import OpenSchedule, Schedule
from ...session.session import Session
from ...session.settings import Place, Settings
from ..ulysses import RING, Sharding
from .families import Inputs
from .interception import this_thread
from .model import Model

_NOT_REACHED = (
    "The model's attention goes through neither PyTorch's nor a backend of diffusers that can be "
    'replaced, so it runs unchanged. In diffusers, call set_attention_backend("native"). In xDiT, '
    "pass --attention_backend sdpa."
)
#: How far bfloat16 can move a noise level.
_ROUNDING = 0.01
#: Later passes of a step share a history, so that a step without end takes no more memory.
_BRANCHES = 4


def timesteps_of(scheduler: Any) -> list[float]:
    timesteps = getattr(scheduler, "timesteps", None)
    return [] if timesteps is None else torch.as_tensor(timesteps).flatten().tolist()


def _scale(timestep: float) -> int:
    """Of the first timestep: some models count noise in thousandths."""
    return 1000 if timestep > 1 else 1


class _PipelineSteps:
    """The schedule that a pipeline has set."""

    def __init__(self, timesteps: list[float]) -> None:
        self.timesteps, scale = timesteps, _scale(max(timesteps))
        rises = timesteps[0] < timesteps[-1]  # MiniMax H3's run from 0 to 1
        self._levels = [max(1 - t / scale if rises else t / scale, 1e-6) for t in timesteps]
        self._schedule = Schedule([*(x for x, _ in itertools.groupby(self._levels)), 0])
        self.count = len(self._schedule.starts)

    def follow(self, level: float | None, scheduler: Any) -> int:
        """Models are told the timestep in 16 bits, which neighbouring steps can share. So the
        scheduler's own goes first, if it agrees."""
        places = (getattr(scheduler, name, None) for name in ("step_index", "begin_index"))
        place = next((each for each in places if each is not None), 0)
        exact = self._levels[min(place, len(self._levels) - 1)]
        if level is not None and (not place or abs(exact - level) > _ROUNDING):
            exact = min(self._levels, key=lambda each: abs(each - level))
        return self._schedule.follow(exact)


@dataclass
class _Pass:
    model: Model
    hosts: list[Host]
    #: Or why it is unknown.
    sharding: Sharding | str
    #: Inside autograd functions, as in Ulysses, a call cannot tell that it is not training.
    infers: bool
    calls: Counter[int] = field(default_factory=Counter)


class Request:
    def __init__(
        self, options: Mapping[str, Any], model: Model, timestep: float | None, scheduler: Any
    ) -> None:
        """It begins with a pass of this model. `options` are the keywords of `patch_diffusers`."""
        self.model_name, self._scale = model.name, _scale(timestep or 0)
        #: Held in a pass, so that another thread ends the request only between two.
        self.lock, self.is_closed = threading.RLock(), False
        self._steps: _PipelineSteps | OpenSchedule
        options = {"layers": max(model.layers, default=0) + 1, **options}
        self._total = options.pop("steps", None)
        if timesteps := timesteps_of(scheduler):
            self._steps = _PipelineSteps(timesteps)
            self._total, first = self._steps.count, self._follow(model, timestep, scheduler)
            options = {"steps": self._total, "sampled_steps": range(first, self._total)} | options
        else:
            named = {x.name: options[x.name] for x in fields(Settings) if x.name in options}
            self._steps = OpenSchedule(Settings(**named), model.family.shift, self._total)
            if options.get("sparse_steps") is None:
                options["sparse_steps"] = self._steps.window
        self._session = Session(**options)
        self._step, self._branch = -1, 0
        self._warnings: dict[str, None] = {}
        self._is_ring = self._expects_calls = self._was_reached = False

    def has_ended(self, timestep: float | None, scheduler: Any) -> bool:
        """Whether a pass belongs to another run: under a new schedule, or at a higher level."""
        if isinstance(self._steps, _PipelineSteps):
            return timesteps_of(scheduler) != self._steps.timesteps
        return timestep is not None and self._steps.has_ended(timestep / self._scale)

    def _follow(self, model: Model, timestep: float | None, scheduler: Any) -> int:
        level = None if timestep is None else timestep / self._scale
        if isinstance(self._steps, OpenSchedule):
            return self._steps.follow(1 if level is None else level)
        # An unknown model's timestep may be anything, such as the share that is done.
        has_place = getattr(scheduler, "step_index", None) is not None
        return self._steps.follow(None if model.warning and has_place else level, scheduler)

    @contextlib.contextmanager
    def forward_pass(
        self, model: Model, transformer: Module, inputs: Inputs, timestep: Any, scheduler: Any
    ) -> Iterator[None]:
        with self.lock, contextlib.ExitStack() as stack:
            ulysses, ring, pads = model.parallelism(transformer)
            self._is_ring |= ring > 1
            if torch.is_grad_enabled() and any(x.requires_grad for x in transformer.parameters()):
                self._session.statistics.note("Forward passes with gradients were left untouched.")
            elif ring == 1 and not self.is_closed:
                step = self._follow(model, timestep, scheduler)
                self._branch = min(self._branch + 1, _BRANCHES - 1) if step == self._step else 0
                self._step, self._expects_calls = step, True
                tensors = (x for x in inputs.values() if isinstance(x, Tensor))
                devices = (x.device for x in itertools.chain(tensors, transformer.parameters()))
                device = next((x for x in devices if x.type not in ("cpu", "meta")), None)
                stack.enter_context(self._session.forward_pass(device or torch.device("cpu")))
                state = _Pass(
                    model, stack.enter_context(model.on_native_backend()),
                    model.sharding(transformer, inputs, ulysses, pads),
                    is_forward_ad_enabled() and not torch.is_grad_enabled(),
                )  # fmt: skip
                stack.callback(setattr, this_thread, "attend", this_thread.attend)
                this_thread.attend = partial(self._attend, state)
            yield

    def _attend(
        self, state: _Pass, index: int, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None,
        scale: float | None,
    ) -> Tensor | None:  # fmt: skip
        if self.is_closed:
            return None
        self._was_reached = True
        session, model, host, sharding = (
            self._session,
            state.model,
            state.hosts[index],
            state.sharding,
        )
        try:
            call = validated_inputs(q, k, v, quality=session.policy.quality, mask=mask, scale=scale)
        except ValueError as error:
            session.statistics.note(f"Some calls went to PyTorch untouched: {error}")
            return None
        history = (id(model), index, state.calls[index])
        state.calls[index] += 1

        def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, layout: Layout) -> Tensor:
            local = replace(call, q=q, k=k, v=v, mask=mask, layout=layout)
            place = Place(
                self._step, max(self._total or 0, self._step + 1), model.layers[index],
                slice(0, call.heads), is_always_dense=isinstance(sharding, str),
                branch=self._branch,
            )  # fmt: skip
            out = session.run(local, place, history, host)
            return host.run(local) if out is None else out

        with set_forward_ad_enabled(True) if state.infers else contextlib.nullcontext():
            if isinstance(sharding, Sharding) and sharding.fits(q, k, call.mask):
                return sharding.attend(attend, q, k, v, call.mask)
            if session.policy.allows_sparsity and (state.calls[index] == 1):
                self._warnings[sharding if isinstance(sharding, str) else _misfit(model)] = None
            return attend(q, k, v, call.mask, NO_VISUAL_TOKENS)

    @property
    def report(self) -> dict[str, Any]:
        with self.lock:
            return self._session.report

    def close(self, finished: bool) -> None:
        with self.lock:
            if self.is_closed:
                return
            self.is_closed = True
            if self._is_ring:
                self._session.warn(RING)
            # Only now, since a cache skips the attention of whole passes.
            elif finished and self._expects_calls and not self._was_reached:
                self._session.warn(_NOT_REACHED)
            self._session.close(finished, list(self._warnings))


def _misfit(model: Model) -> str:
    return (
        f"Calls of {model.name} stayed dense because they are not self-attention over the tokens "
        "that its layout describes."
    )

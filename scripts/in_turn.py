"""Time several patches of one model, a step of each in turn.

A shared CPU's speed drifts by more than the differences to be shown, and within seconds. So the
sampling runs of all rows are open at once, one inside the sampler of another, and a row is
compared with its neighbours in time.
"""

import gc
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import comfy.model_management
import comfy.sample
import comfy.samplers
import torch
from full_size import Render

from attention_pilot.core.device import wait_for

#: Runs the model at the noise level of this step.
Denoise = Callable[[int], torch.Tensor]
#: Runs one step, and returns its seconds.
Step = Callable[[], float]
#: A row that is hopeless after this many steps gets no more.
_ENOUGH_TO_GIVE_UP = 3


def with_room(compute: Callable[[], Any]) -> Any:
    """Keep a row's depth in Python's stack from counting for more than its attention.

    CPython keeps frames in chunks, and maps and unmaps one at each call that crosses its edge. A
    chunk's size is a power of two, so this frame of just over 256 KiB leaves as much again free.
    """
    return compute()


with_room.__code__ = with_room.__code__.replace(co_stacksize=1 << 15)


def with_seconds(compute: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """The result, and the time from an idle GPU to an idle one."""
    wait_for(device := comfy.model_management.get_torch_device())
    start = time.perf_counter()
    out = compute(*args)
    wait_for(device)
    return out, time.perf_counter() - start


def schedule(render: Render, steps: int) -> Any:
    sampling = render.model.get_model_object("model_sampling")
    return comfy.samplers.calculate_sigmas(sampling, "simple", steps)


def open_runs(
    render: Render,
    models: dict[str, Any],
    sigmas: torch.Tensor,
    then: Callable[[dict[str, Denoise]], object],
    runs: dict[str, Denoise],
) -> None:
    """Start a run of each model that is not in `runs` yet, and call `then` while all are going."""
    if (name := next((name for name in models if name not in runs), None)) is None:
        gc.freeze()  # a full collection takes 0.3 s, which would count against one row
        then(runs)
        gc.unfreeze()
        return

    def sampler(model: Any, x: torch.Tensor, sigmas: Any, extra_args: Any, **_: Any) -> Any:
        def denoise(step: int) -> Any:
            return with_room(lambda: model(x, sigmas[step].repeat(len(x)), **extra_args))

        open_runs(render, models, sigmas, then, runs | {name: denoise})
        return x

    latent, text = render.latent, render.conditioning
    comfy.sample.sample_custom(
        models[name], comfy.sample.prepare_noise(latent, 0), render.cfg,
        comfy.samplers.KSAMPLER(sampler), sigmas, text, text, latent, disable_pbar=True, seed=0,
    )  # fmt: skip


class Turns:
    def __init__(self, render: Render, is_hopeless: Callable[["Turns", str], bool]) -> None:
        self._render, self._is_hopeless = render, is_hopeless
        self._order = random.Random(0)
        #: Seconds by row: of every step, of each run's first, and of all the others.
        self.steps: defaultdict[str, list[float]] = defaultdict(list)
        self.first: defaultdict[str, list[float]] = defaultdict(list)
        self.later: defaultdict[str, list[float]] = defaultdict(list)

    def time(self, models: dict[str, Any]) -> None:
        """One untimed run loads, compiles and measures. A second step has kernels of its own."""
        self._open(models, lambda steps: [step() for step in [*steps.values()] * 2])
        for _ in range(self._render.runs):
            self._open(models, self._take_turns)
            models = {name: model for name, model in models.items() if self._is_in(name)}

    def speed_up(self, name: str, over: str) -> float:
        """The median of the later rounds that both took part in."""
        return statistics.median(self._ratios(name, over))

    def with_its_error(self, name: str, over: str) -> str:
        """The speed-up of all their shared rounds together, first steps included."""
        rounds = min(len(self.steps[over]), len(self.steps[name]))
        theirs, own = (sum(self.steps[each][:rounds]) for each in (over, name))
        ratios = self._ratios(name, over)
        return f"{theirs / own:.3f} ± {statistics.stdev(ratios) / len(ratios) ** 0.5:.3f}"

    def _ratios(self, name: str, over: str) -> list[float]:
        return [a / b for a, b in zip(self.later[over], self.later[name], strict=False)]

    def _is_in(self, name: str) -> bool:
        return len(self.later[name]) < _ENOUGH_TO_GIVE_UP or not self._is_hopeless(self, name)

    def _take_turns(self, steps: dict[str, Step]) -> None:
        names = list(steps)
        for number in range(self._render.steps):
            self._order.shuffle(names)
            for name in names:
                self.steps[name].append(seconds := steps[name]())
                (self.later if number else self.first)[name].append(seconds)
            names = [name for name in names if self._is_in(name)]

    def _open(self, models: dict[str, Any], then: Callable[[dict[str, Step]], object]) -> None:
        sigmas = schedule(self._render, self._render.steps)

        def timed(denoise: Denoise) -> Step:
            numbers = iter(range(self._render.steps))

            def step() -> float:
                out, seconds = with_seconds(denoise, next(numbers))
                if not out.isfinite().all():
                    raise SystemExit("The sample is not finite.")
                return seconds

            return step

        def time_all(runs: dict[str, Denoise]) -> None:
            then({name: timed(denoise) for name, denoise in runs.items()})

        open_runs(self._render, models, sigmas, time_all, {})

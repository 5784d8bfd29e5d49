"""Sample one workflow with stock attention, with another exact kernel, and with each trial."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import comfy.utils

from ...core.device import describe
from ...dispatch.context import HOST
from ..hook import SLOT
from ..method import Method
from ..page.runs import reporter, running_server, shown_id
from ..patch import Override, patch
from .floor import OtherKernel, stock_caveat
from .results import Results, Row, notes_on, what_ran
from .sampling import Sampling, difference
from .trials import Trial

STOCK, FLOOR = "Stock ComfyUI", "Another exact kernel"


def compare(
    model: Any,
    sampling: Sampling,
    trials: list[Trial],
    pattern: Method | None,
    warm_up_steps: int,
    hidden: Any,
) -> tuple[Results, list[dict[str, Any]]]:
    """The results, and a latent for each of their rows."""
    _check(model, sampling, trials, pattern)
    other = OtherKernel()
    reports: list[dict[str, Any]] = []
    # All are patched first, so that probes and refusals come before any sampling.
    models = [model, other.patch(model)]
    for trial in trials:
        method = pattern if trial.with_pattern else None
        models.append(patch(model, trial.settings, method, reports.append))
    names = [STOCK, FLOOR, *(trial.name for trial in trials)]

    warm_up = replace(sampling, steps=min(warm_up_steps, sampling.steps))
    progress = _Progress(len(models), warm_up.steps + sampling.steps, shown_id(hidden))
    latents: list[dict[str, Any]] = []
    rows, notes = [], []
    for index, (name, each) in enumerate(zip(names, models, strict=True)):
        progress.say(f"Sampling {index + 1} of {len(models)}: {name}")
        if warm_up.steps:
            warm_up.run(each, progress.counter(index, 0))
        latent, seconds = sampling.run(each, progress.counter(index, warm_up.steps))
        latents.append(latent)
        if index == 0:
            ran = HOST
        elif index == 1:
            ran = ", ".join(kernel for kernel, _ in other.calls.most_common()) or "the same kernel"
        else:
            ran = what_ran(reports[-1])
            notes += notes_on(name, reports[-1])
            reporter(hidden, trials[index - 2].settings)(reports[-1])
        fell_back = index > 1 and reports[-1]["fell_back"]
        rows.append(Row(name, seconds, difference(latent, latents[0]), ran, fell_back))
    progress.say(f"Sampled {len(models)} times.")

    if not other.calls:
        notes.append("No other exact kernel ran this model, so the floor says nothing.")
    if caveat := stock_caveat(model):
        notes.append(caveat)
    if not warm_up.steps:
        notes.append("With no warm-up, the times include loading the model and compiling kernels.")
    conditions = f"{describe(model.load_device).name}, {sampling.steps} steps, seed {sampling.seed}"
    return Results(rows[0], rows[1], rows[2:], conditions, notes), latents


def _check(model: Any, sampling: Sampling, trials: list[Trial], pattern: Method | None) -> None:
    if isinstance(model.model_options.get("transformer_options", {}).get(SLOT), Override):
        raise ValueError(
            "This model has already passed an Attention Pilot node, so it cannot be sampled "
            "stock. Connect the model from before that node."
        )
    if sampling.denoise <= 0:
        raise ValueError("denoise is 0, so there is nothing to sample.")
    wanting = [trial.name for trial in trials if trial.with_pattern]
    if wanting and pattern is None:
        raise ValueError(f"'{wanting[0]}' asks for a pattern, and none is connected.")
    if pattern is not None and not wanting:
        raise ValueError(
            "A pattern is connected, and no line of settings uses it. "
            "Add a line such as: Auto high pattern"
        )


class _Progress:
    """One bar for all the runs, and the name of the current one on the node."""

    def __init__(self, runs: int, steps: int, node: str | None) -> None:
        self._steps, self._node = steps, node
        self._bar = comfy.utils.ProgressBar(runs * steps)

    def say(self, text: str) -> None:
        if self._node is not None and (server := running_server()):
            server.send_progress_text(text, self._node, server.client_id)

    def counter(self, run: int, steps_before: int) -> Callable[[int], None]:
        return lambda done: self._bar.update_absolute(run * self._steps + steps_before + done)

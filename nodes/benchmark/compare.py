"""Sample one workflow with stock attention, with another exact kernel, and with each trial."""

from dataclasses import replace
from typing import Any

from ...core.device import describe
from ...report.records import HOST
from ...report.wording import Data
from ..hook import SLOT
from ..method import Method
from ..page.runs import reporter, shown_id
from ..patch import Override, patch
from .floor import OtherKernel, stock_caveat
from .outcome import notes_on, what_ran, why_not_applied
from .progress import Progress
from .results import LEAST_NOISE, Results, Row, gap
from .sampling import Sampling, difference
from .trials import Trial, check_pattern

STOCK, FLOOR, PATCHED = "Stock ComfyUI", "Another exact kernel", "Your patched model"


def compare(
    model: Any,
    sampling: Sampling,
    trials: list[Trial],
    pattern: Method | None,
    warm_up_steps: int,
    hidden: Any,
    patched_model: Any = None,
) -> tuple[Results, list[dict[str, Any]]]:
    """The results, and a latent for each of their rows."""
    _check(model, sampling)
    check_pattern(trials, pattern is not None)
    other = OtherKernel()
    reports: list[Data] = []
    # All are patched first, so that probes and refusals come before any sampling.
    piloted = [
        patch(model, trial.settings, pattern if trial.with_pattern else None, reports.append)
        for trial in trials
    ]
    warm_up = replace(sampling, steps=min(warm_up_steps, sampling.steps))
    one_step = replace(sampling, steps=1)
    runs = 2 + len(trials) + (patched_model is not None)
    progress = Progress(runs, runs * (warm_up.steps + sampling.steps) + 2, shown_id(hidden))
    latents: list[dict[str, Any]] = []

    def measure(name: str, each: Any) -> Row:
        progress.begin(name)
        if warm_up.steps:
            progress.sample(warm_up, each)
        latent, seconds = progress.sample(sampling, each)
        latents.append(latent)
        return Row(name, seconds, difference(latent, latents[0]), HOST)

    rows, notes = [], []
    with progress:
        stock = measure(STOCK, model)
        _, early = progress.sample(one_step, model)
        floor = measure(FLOOR, other.patch(model))
        if patched_model is not None:
            row = measure(PATCHED, patched_model)
            why = None if row.difference else "its result is exactly that of stock"
            rows.append(replace(row, ran="its own patches", not_applied=why))
        for trial, each in zip(trials, piloted, strict=True):
            row, report = measure(trial.name, each), reports[-1]
            row = replace(row, ran=what_ran(report), fell_back=report["fell_back"])
            rows.append(replace(row, not_applied=why_not_applied(trial, report)))
            notes += notes_on(trial.name, report)
            reporter(hidden, trial.settings)(report)
        _, late = progress.sample(one_step, model)

    kernels = ", ".join(kernel for kernel, _ in other.calls.most_common())
    if not kernels:
        notes.append("No other exact kernel ran this model, so the floor says nothing.")
    if caveat := stock_caveat(model):
        notes.append(caveat)
    if not warm_up.steps:
        notes.append("With no warm-up, the times include loading the model and compiling kernels.")
    floor = replace(floor, ran=kernels or "the same kernel")
    steps = f"{sampling.steps} step{'s' * (sampling.steps > 1)}"
    conditions = f"{describe(model.load_device).name}, {steps}, seed {sampling.seed}"
    conditions += "" if warm_up.steps else ", no warm-up"
    # One pair of times shows less than the whole spread, so its gap counts twice.
    noise = max(LEAST_NOISE, 2 * gap(early, late))
    return Results(stock, floor, rows, conditions, notes, noise), latents


def _check(model: Any, sampling: Sampling) -> None:
    if isinstance(model.model_options.get("transformer_options", {}).get(SLOT), Override):
        raise ValueError(
            "This model has already passed an Attention Pilot node, so it cannot be sampled "
            "stock. Connect the model from before that node, and this one to patched_model."
        )
    if sampling.denoise <= 0:
        raise ValueError("denoise is 0, so there is nothing to sample.")

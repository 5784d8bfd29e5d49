"""Sample one workflow with stock attention, with another exact kernel, and with each trial."""

import logging
from dataclasses import replace
from typing import Any

from ...core.device import describe
from ...core.problem import one_line
from ...dispatch.health import must_propagate
from ...report.records import HOST
from ..hook import SLOT
from ..method import Method
from ..page.runs import reporter, shown_id
from ..patch import Override, patch
from ..wrappers import NODE_KEY
from .floor import OtherKernel, stock_caveat
from .outcome import notes_on, what_ran, why_not_applied
from .progress import Progress
from .results import LEAST_NOISE, Results, Row, gap
from .sampling import Sampling, difference
from .skipping import Watched
from .trials import Trial, check_pattern

STOCK, FLOOR, PATCHED = "Stock ComfyUI", "Another exact kernel", "Your patched model"
_log = logging.getLogger("attention_pilot")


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
    watched = [Watched(pattern) if pattern and trial.with_pattern else None for trial in trials]
    # All are patched first, so that probes and most refusals come before any sampling.
    piloted = [patch(model, x.settings, method) for x, method in zip(trials, watched, strict=True)]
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

    rows, notes, failures = [], [], []

    def compete(name: str, each: Any, method: Watched | None = None) -> None:
        try:
            row = measure(name, each)
        except Exception as error:  # the finished rows may have taken an hour
            if must_propagate(error, name, model.load_device):
                raise
            _log.warning("Attention Pilot Benchmark: %s failed.", name, exc_info=True)
            failures.append(f"{name} failed: {one_line(error, 400).removeprefix('ValueError: ')}.")
            return
        if (node := _our_node(each)) is None or (report := node.last_report) is None:
            why = None if row.difference else "its result is exactly that of stock"
            rows.append(replace(row, ran="its own patches", not_applied=why))
            return
        why = why_not_applied(node.settings, report, bool(method and not method.skipped.is_set()))
        row = replace(row, ran=what_ran(report), fell_back=report["fell_back"], not_applied=why)
        rows.append(row)
        notes.extend(notes_on(name, report))
        if each is not patched_model:  # which reports to its own node
            reporter(hidden, node.settings)(report)

    with progress:
        stock = measure(STOCK, model)
        _, early = progress.sample(one_step, model)
        floor = measure(FLOOR, other.patch(model))
        if patched_model is not None:
            compete(PATCHED, patched_model)
        for trial, each, method in zip(trials, piloted, watched, strict=True):
            compete(trial.name, each, method)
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
    return Results(stock, floor, rows, conditions, notes, noise, failures), latents


def _our_node(model: Any) -> Override | None:
    """A later node may have taken its place in the hook, but not among the wrappers."""
    return next((each.__self__ for each in model.get_wrappers("outer_sample", NODE_KEY)), None)


def _check(model: Any, sampling: Sampling) -> None:
    if isinstance(model.model_options.get("transformer_options", {}).get(SLOT), Override):
        raise ValueError(
            "This model has already passed an Attention Pilot node, so it cannot be sampled "
            "stock. Connect the model from before that node, and this one to patched_model."
        )
    if sampling.denoise <= 0:
        raise ValueError("denoise is 0, so there is nothing to sample.")

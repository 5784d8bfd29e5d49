"""Put the attention override on a clone of a model."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backend_loader import loader
from ..core.device import describe
from ..core.stack import with_room
from ..dispatch.dispatcher import prepare
from .blocks import Blocks, is_causal_wan
from .compiled import StaleGraphs
from .earlier import Earlier, is_falling_back
from .hook import SLOT
from .host import sdpa_replacement
from .layouts import Layouts
from .method import Method
from .policy import Policy
from .run import Run
from .schedule import Schedule
from .settings import Settings
from .wrappers import METHOD_KEY, NODE_KEY, remove_wrappers, set_wrapper

OnReport = Callable[[dict[str, Any]], None]

#: Options that carry state from one evaluation to the next: EasyCache's, and causal Wan's.
_STATEFUL = {"easycache", "ar_state"}
_log = logging.getLogger("attention_pilot")


class Override:
    """ComfyUI copies option dicts at every step, so the state of a run lives here."""

    def __init__(
        self,
        model: Any,
        settings: Settings,
        method: Method | None,
        previous: Earlier | None,
        on_report: OnReport | None,
    ) -> None:
        self._settings, self._method, self._on_report = settings, method, on_report
        self.previous, self.layouts = previous, Layouts()
        self._graphs = StaleGraphs()
        self.run = self._new_run(model)

    @torch.compiler.disable
    def __call__(self, func: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Any:
        self._graphs.reached = True
        if not is_falling_back():
            return self.run.attend(func, args, kwargs)
        if self.previous is None:
            return func(*args, **kwargs)
        return self.previous(func, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Override":
        return self  # a copy would count calls that the wrapper below never sees

    def around_sampling(
        self, executor: Any, noise: Any, latent: Any, sampler: Any, sigmas: Tensor,
        *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        # The sampler's model, not ours: a later node may have changed the noise schedule.
        model = executor.class_obj.model_patcher
        run = self.run = self._new_run(model, sigmas.tolist(), sampler)
        self._graphs.reached = False
        if replacement := sdpa_replacement():
            run.report.note(
                f"PyTorch's scaled_dot_product_attention has been replaced by {replacement}, "
                "so ComfyUI's own function may not be exact."
            )
        loader.retry_after_out_of_memory()
        finished = False
        try:
            result = executor(noise, latent, sampler, sigmas, *args, **kwargs)
            finished = True
            return result
        finally:
            self._tell(run, finished)

    def around_evaluation(
        self, executor: Any, model: Any, conds: Any, x: Tensor, sigma: Tensor,
        options: dict[str, Any], *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        compute = functools.partial(executor, model, conds, x, sigma, options, *args, **kwargs)
        repeatable = _STATEFUL.isdisjoint(options.get("transformer_options", ()))
        compute = functools.partial(self._graphs.evaluate, compute, options, repeatable)
        return self.run.evaluate(functools.partial(with_room, compute), x, repeatable, sigma)

    def _new_run(self, model: Any, *sampling: Any) -> Run:
        percent_to_sigma = model.get_model_object("model_sampling").percent_to_sigma
        schedule = Schedule(self._settings, percent_to_sigma, *sampling)
        return Run(self._settings, self._method, schedule, self.layouts, self.previous)

    def _tell(self, run: Run, finished: bool) -> None:
        try:
            report = run.close(finished)
            _log.log(
                logging.WARNING if report["warnings"] else logging.INFO, "%s", report["summary"]
            )
            if self._on_report is not None:
                self._on_report(report)
        except Exception:  # a finished render is worth more than its report
            _log.exception("Attention Pilot could not report on the run.")


def patch(
    model: Any, settings: Settings, method: Method | None = None, on_report: OnReport | None = None
) -> Any:
    """A clone of the `ModelPatcher` that uses the override. The original is left as it is.

    `on_report` gets the report of each sampling run when that ends, in whatever way.
    """
    clone = model.clone()
    remove_wrappers(clone, METHOD_KEY)  # an earlier node's method goes with that node
    if is_causal_wan(clone):
        Blocks(clone, "Attention Pilot")  # or causal Wan's own sampler would bypass the hook
    method = method and method.install(clone)
    options = clone.model_options.setdefault("transformer_options", {})
    previous = options.get(SLOT)
    if isinstance(previous, Override):  # of two of these nodes in a row, the later one counts
        previous = previous.previous
    elif previous is not None:
        previous = Earlier(previous)
    override = options[SLOT] = Override(clone, settings, method, previous, on_report)
    set_wrapper(clone, "outer_sample", NODE_KEY, override.around_sampling)
    set_wrapper(clone, "calc_cond_batch", NODE_KEY, override.around_evaluation)
    override.layouts.install(clone)
    # A probe needs GPU memory of its own, so it is best run before the model is loaded.
    policy = Policy(settings, method)
    prepare(policy.choice, policy.quality, describe(clone.load_device), policy.sets_sparsity)
    return clone

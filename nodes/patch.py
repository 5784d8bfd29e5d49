"""Put the attention override on a clone of a model."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backend_loader import loader
from ..core.choices import Choice, Quality, parse
from ..core.device import describe
from ..dispatch.dispatcher import prepare
from .method import Method
from .run import Run
from .settings import Settings

_SLOT = "optimized_attention_override"
_OUTER_SAMPLE, _KEY = "outer_sample", "attention_pilot"
_log = logging.getLogger("attention_pilot")


class Override:
    """ComfyUI copies option dicts at every step, so the state of a run lives here."""

    def __init__(self, settings: Settings, sampling: Any, previous: Any) -> None:
        self.settings, self.previous = settings, previous
        self.run = Run(settings, sampling.percent_to_sigma)

    @torch.compiler.disable
    def __call__(self, func: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Any:
        out = self.run.attend(*args, **kwargs)
        if out is not None:
            return out
        if self.previous is not None:
            return self.previous(func, *args, **kwargs)
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Override":
        return self  # a copy would count calls that the wrapper below never sees

    def around_sampling(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        # The sampler's model, not ours: a later node may have changed the noise schedule.
        model = executor.class_obj.model_patcher
        self.run = Run(self.settings, model.get_model_object("model_sampling").percent_to_sigma)
        loader.retry_after_out_of_memory()
        try:
            return executor(*args, **kwargs)
        finally:
            _log.info("%s", self.run.summary())


def patch(
    model: Any,
    settings: Settings,
    method: Method | None = None,
    on_report: Callable[[dict[str, Any]], None] | None = None,
) -> Any:
    """A clone of the `ModelPatcher` that uses the override. The original is left as it is.

    `on_report` gets the report of each sampling run when that ends, in whatever way.
    """
    clone = model.clone()
    options = clone.model_options.setdefault("transformer_options", {})
    previous = options.get(_SLOT)
    if isinstance(previous, Override):  # of two of these nodes in a row, the later one counts
        previous = previous.previous
    override = Override(settings, clone.get_model_object("model_sampling"), previous)
    options[_SLOT] = override
    clone.remove_wrappers_with_key(_OUTER_SAMPLE, _KEY)
    clone.add_wrapper_with_key(_OUTER_SAMPLE, _KEY, override.around_sampling)
    # A probe needs GPU memory of its own, so it is best run before the model is loaded.
    prepare(
        parse(Choice, settings.backend),
        parse(Quality, settings.quality),
        describe(clone.load_device),
        sparse=0 < settings.density < 1,
    )
    return clone

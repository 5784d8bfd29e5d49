"""Follow a model's forward passes, to say where the visual tokens lie in each attention call."""

import logging
import threading
from typing import Any

from ..core.inputs import AttentionInputs
from ..core.layout import Layout
from .families import read_sequence_layout
from .sequence_layout import TokenOrder
from .wrappers import NODE_KEY, set_wrapper

_POSITIONAL = ("x", "t", "c_concat", "c_crossattn", "control", "transformer_options")
_log = logging.getLogger("attention_pilot")


class _Pass(threading.local):
    """The forward pass that this thread is in."""

    order: TokenOrder | None = None


class Layouts:
    """Whatever does not look as expected makes the layout unknown, and never stops a render."""

    def __init__(self) -> None:
        self._pass = _Pass()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Layouts":
        return self  # a copy would follow passes that `find` is never asked about

    def install(self, model_patcher: Any) -> None:
        """Follow this `ModelPatcher`, which is changed in place, and its later clones."""
        # Every family runs the wrappers of `apply_model`, and runs them outside torch.compile.
        set_wrapper(model_patcher, "apply_model", NODE_KEY, self._around_pass)

    def find(self, call: AttentionInputs, options: dict[str, Any]) -> Layout | None:
        """The call's layout, or None if that is unknown. `options` is its `transformer_options`."""
        order = self._pass.order
        try:
            return None if order is None else order.find(call, options)
        except Exception:
            _log.debug("The token layout of a call is unknown.", exc_info=True)
            return None

    def _around_pass(self, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            inputs = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
            order = read_sequence_layout(executor.class_obj.diffusion_model, inputs)
        except Exception:
            _log.debug("The token order of a forward pass is unknown.", exc_info=True)
            order = None
        outer, self._pass.order = self._pass.order, order
        try:
            return executor(*args, **kwargs)
        finally:
            self._pass.order = outer

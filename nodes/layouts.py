"""Follow a model's forward passes, to say where the visual tokens lie in each attention call."""

import logging
import threading
from typing import Any

from ..core.inputs import AttentionInputs
from ..core.layout import NO_VISUAL_TOKENS, Layout
from .families import FAMILIES, class_name, read_sequence_layout, why_exact
from .published_layout import PublishedLayout
from .sequence_layout import DenseLayout, PackedLayout, TokenOrder
from .wrappers import NODE_KEY, pass_inputs, set_wrapper

#: In `transformer_options`, for a call whose text lies among its visual tokens in an unknown way.
INTERLEAVED = "attention_pilot_interleaved"
_log = logging.getLogger("attention_pilot")


class _Pass(threading.local):
    """The forward pass that this thread is in."""

    order: TokenOrder = PublishedLayout()
    #: The model's class, or nothing outside a pass.
    model: str = ""


class Layouts:
    """Whatever does not look as expected makes the layout unknown, and never stops a render."""

    def __init__(self) -> None:
        self._pass = _Pass()
        self.forget_run()

    def forget_run(self) -> None:
        self._unprotected: set[str] = set()
        #: The setting that has made the model ask for exact attention, and how to change it.
        self.why_exact: str | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Layouts":
        return self  # a copy would follow passes that `find` is never asked about

    def install(self, model_patcher: Any) -> None:
        """Follow this `ModelPatcher`, which is changed in place, and its later clones."""
        # Every family runs the wrappers of `apply_model`, and runs them outside torch.compile.
        set_wrapper(model_patcher, "apply_model", NODE_KEY, self._around_pass)

    def find(
        self, call: AttentionInputs, options: dict[str, Any], warns: bool = True
    ) -> Layout | None:
        """The call's layout, or None if that is unknown. `options` is its `transformer_options`.
        `warns` is False for a call that stays dense if its layout is unknown."""
        if options.get(INTERLEAVED):
            return NO_VISUAL_TOKENS
        order = self._pass.order
        try:
            layout = order.find(call, options)
        except Exception:
            _log.debug("The token layout of a call is unknown.", exc_info=True)
            layout = None
        if layout is None and warns and call.may_approximate and order.may_hold_text(call):
            self._unprotected.add(self._pass.model)
        return layout

    def has_text_apart(self, call: AttentionInputs) -> bool:
        """Whether the call may hold text that sequence parallelism splits on its own."""
        order = self._pass.order
        return order.may_hold_text(call) and not isinstance(order, PackedLayout)

    @property
    def is_always_dense(self) -> bool:
        """Whether no call of this forward pass can be sparse."""
        return isinstance(self._pass.order, DenseLayout)

    def warnings(self) -> list[str]:
        """One for each model whose text `find` could not protect since this was last called."""
        models, self._unprotected = self._unprotected, set()
        return [_warning(model) for model in sorted(models)]

    def _around_pass(self, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        order: TokenOrder = PublishedLayout()
        name = ""
        try:
            model = executor.class_obj.diffusion_model
            name = class_name(model)
            order = read_sequence_layout(model, inputs := pass_inputs(*args, **kwargs))
            self.why_exact = why_exact(inputs) or self.why_exact
        except Exception:
            _log.debug("The token order of a forward pass is unknown.", exc_info=True)
        outer = self._pass.order, self._pass.model
        self._pass.order, self._pass.model = order, name
        try:
            return executor(*args, **kwargs)
        finally:
            self._pass.order, self._pass.model = outer


def _warning(model: str) -> str:
    name = model.rpartition(".")[2]  # a pack's module is named by its path, which tells of the user
    if not model:
        cause = "Another node runs this model in its own way"
    elif model in FAMILIES:
        cause = f"Another node or a newer ComfyUI has changed the tokens of this model ({name})"
    else:
        cause = f"This model ({name}) is unknown to Attention Pilot"
    return (
        f"{cause}, so its text is not protected: it can be made sparse along with the picture. "
        "If the result strays from the prompt, use no pattern, and leave density at 0 to limit "
        "the error or set it to 1 to turn sparsity off."
    )

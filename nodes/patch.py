"""Put the attention override on a clone of a model."""

import logging
import threading
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backend_loader import loader
from ..core.device import describe
from ..dispatch.context import HOST
from ..dispatch.report import Fallback
from ..session.session import Session
from ..session.settings import Settings
from .blocks import Blocks, is_causal_wan
from .hook import SLOT, as_host, read_call, sdpa_replacement
from .layouts import Layouts
from .method import Method
from .position import Position
from .wrappers import METHOD_KEY, NODE_KEY, remove_wrappers, set_wrapper

OnReport = Callable[[dict[str, Any]], None]

_NEVER_CALLED = (
    "The patch was never called: this model bypasses ComfyUI's attention hook, "
    "or a later node took it."
)
_PASSES_OVER = "An earlier node's attention override gets only the calls that fall back."
_log = logging.getLogger("attention_pilot")


class _Path(threading.local):
    """The earlier overrides that this thread's call is passing through."""

    through: tuple["Earlier", ...] = ()


_path = _Path()


class Earlier:
    """The override that the model had before the node, which gets the calls that fall back.

    It may chain to another of these nodes, or have put itself on top of this one since.
    """

    def __init__(self, override: Callable[..., Any]) -> None:
        self._override = override

    def __call__(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        through = _path.through
        if self in through:
            return func(*args, **kwargs)
        _path.through = (*through, self)
        try:
            return self._override(func, *args, **kwargs)
        finally:
            _path.through = through


class Override:
    """ComfyUI copies option dicts at every step, so the session of a run lives here."""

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
        self._recompiled_in_vain = False
        self._open(model, Position())

    @torch.compiler.disable
    def __call__(self, func: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Any:
        self._was_reached = True
        session = self.session
        own = func if self.previous is None else partial(self.previous, func)
        if _path.through:  # a later one of these nodes has left the call to the overrides before it
            return own(*args, **kwargs)
        try:
            hooked = read_call(session.policy.quality, *args, **kwargs)
        except (ValueError, TypeError) as error:
            choice, reason = (
                session.policy.choice,
                f"cannot read the call ({str(error).rstrip('.')})",
            )
            session.statistics.count(HOST, [Fallback(choice.value, reason, "", choice)])
            return own(*args, **kwargs)
        call, options = hooked.call, kwargs.get("transformer_options") or {}
        is_long = session.policy.reaches_min_tokens(call)
        if is_long and session.policy.allows_sparsity:
            call = replace(call, layout=self.layouts.find(call, options))
        place, layer_key = self._position.locate((call.q.shape, call.seqlen_k), is_long, options)
        out = session.run(call, place, layer_key, as_host(func, kwargs, self.previous is None))
        return own(*args, **kwargs) if out is None else hooked.result(out)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Override":
        return self  # a copy would count calls that the wrapper below never sees

    def _open(self, model: Any, position: Position) -> None:
        percent_to_sigma = model.get_model_object("model_sampling").percent_to_sigma
        self._position, self._was_reached = position, False
        self.session = Session(
            **asdict(self._settings), steps=position.steps, pattern=self._method,
            sparse_steps=position.sparse_steps(self._settings, percent_to_sigma),
        )  # fmt: skip

    def around_sampling(
        self, executor: Any, noise: Any, latent: Any, sampler: Any, sigmas: Tensor,
        *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        # The sampler's model, not ours: a later node may have changed the noise schedule.
        model = executor.class_obj.model_patcher
        self._open(model, Position(sigmas.tolist(), sampler))
        session, finished = self.session, False
        if replacement := sdpa_replacement():
            session.statistics.note(
                f"PyTorch's scaled_dot_product_attention has been replaced by {replacement}, "
                "so ComfyUI's own function may not be exact."
            )
        loader.retry_after_out_of_memory()
        try:
            result = executor(noise, latent, sampler, sigmas, *args, **kwargs)
            finished = True
            return result
        finally:
            self._open(model, Position())  # for calls that some node makes outside a sampler
            self._tell(session, finished)

    def around_forward_pass(
        self, executor: Any, model: Any, conds: Any, x: Tensor, sigma: Tensor,
        options: dict[str, Any], *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        inner, is_compiled = (
            options.get("transformer_options", {}),
            "torch_compile_kwargs" in options,
        )
        # The override can be left out only if it is on top, and no compiled graph holds it.
        kind = (x.shape, *(len(each or ()) for each in conds))
        is_removable = inner.get(SLOT) is self and self.previous is None and not is_compiled
        with self.session.forward_pass(x.device, kind if is_removable else None) as is_needed:
            if is_needed:
                self._position.read_sigma(sigma)
            else:
                inner = {key: value for key, value in inner.items() if key != SLOT}
                options = options | {"transformer_options": inner}
            outs = executor(model, conds, x, sigma, options, *args, **kwargs)
        if is_compiled:
            self._drop_stale_graphs()
        return outs

    def _drop_stale_graphs(self) -> None:
        """ComfyUI's compile node drops every guard on `transformer_options`. So a graph from a run
        without the node is reused in a run with it, and holds ComfyUI's own attention."""
        if not (self._was_reached or self._recompiled_in_vain):
            _log.info("Attention Pilot: the model was compiled without it. Compiling it again.")
            torch.compiler.reset()
        self._recompiled_in_vain = not self._was_reached  # some models never use the hook

    def _tell(self, session: Session, finished: bool) -> None:
        try:
            calls, warnings = session.statistics.calls, []
            if self.previous is not None and calls.keys() - {HOST}:
                warnings.append(_PASSES_OVER)
            if finished and not calls:
                warnings.append(_NEVER_CALLED)
            session.close(finished, warnings)
            report = session.report
            level = logging.WARNING if report["warnings"] else logging.INFO
            _log.log(level, "%s", report["summary"])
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
    set_wrapper(clone, "calc_cond_batch", NODE_KEY, override.around_forward_pass)
    override.layouts.install(clone)
    override.session.preload(describe(clone.load_device))
    return clone

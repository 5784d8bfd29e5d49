"""An earlier node's attention override. One that only picks a kernel competes with the backends.
Any other keeps its calls."""

import contextlib
import functools
import hashlib
import inspect
import threading
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from ..core.choices import Quality
from ..core.torch_private import SDPA
from .hook import HookCall, as_result, read_call
from .neighbours import is_comfyuis, node_behind

Attention = Callable[..., Tensor]

#: The attribute of an attention function or override that takes q, k and v in containers.
CONSUMES = "container_function"
#: KJNodes' overrides, which other packs have copied with their names.
_KERNELS = ("attention_override_sage", "attention_override_flash")
#: The relative error of an 8-bit kernel; and how much of it may be a change of gain or temperature.
_NOISE, _BIAS = 0.05, 0.01
_ROWS = 256


class _Thread(threading.local):
    #: The earlier overrides that this thread's call is passing through.
    through: tuple["Earlier", ...] = ()


_thread = _Thread()


def is_passing_through() -> bool:
    """Whether a later one of these nodes has left the call to the overrides before it."""
    return bool(_thread.through)


class Earlier:
    """The override that the model had before the node.

    It may chain to another of these nodes, or have put itself on top of this one since.
    """

    def __init__(self, override: Attention) -> None:
        self.title = node_behind(override)
        self.name = hashlib.sha256(repr(_description(override)).encode()).hexdigest()[:16]
        self.override = override
        #: By the calls' signature, in this run: whether it does more than pick their kernel.
        self._effects: dict[Hashable, bool] = {}
        self._is_a_kernel = _is_a_known_kernel(override)
        if (consume := getattr(override, CONSUMES, None)) is not None:
            self.container_function = functools.partial(self._through, consume)

    def __call__(self, func: Attention, /, *args: Any, **kwargs: Any) -> Tensor:
        return self._through(self.override, func, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Earlier":
        return self

    @property
    def is_running(self) -> bool:
        return self in _thread.through

    @property
    def has_an_effect(self) -> bool:
        return any(self._effects.values())

    def forget_effects(self) -> None:
        self._effects.clear()

    def keep_effect(self, func: Attention, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Its result, with `func` as what it passes calls on to. None if it only picks a kernel.

        The first call of each kind tells. Only a kernel computes that call itself, without a look
        at the step or the layer, and close to exact attention. It gets no call but the model's
        own, so an override that keeps count is not disturbed.
        """
        if self._is_a_kernel:
            return None
        try:
            hooked = read_call(Quality.EXACT, *args, **kwargs)
        except (ValueError, TypeError):
            return None
        if (known := self._effects.get(signature := hooked.call.signature)) is not None:
            return self(func, *args, **kwargs) if known else None

        @functools.wraps(func)
        def passed_on(*args: Any, **kwargs: Any) -> Tensor:
            watched.was_used = True
            return func(*args, **kwargs)

        options = kwargs.get("transformer_options", {})
        watched, is_exact = _Watched(options), _comparison(hooked)
        out = self(passed_on, *args, **kwargs | {"transformer_options": watched})
        self._effects[signature] = watched.was_used or not is_exact(out)
        options.update(dict.items(watched))
        return out if self._effects[signature] else None

    def _through(self, function: Attention, /, *args: Any, **kwargs: Any) -> Tensor:
        through = _thread.through
        _thread.through = (*through, self)
        try:
            return function(*args, **kwargs)
        finally:
            _thread.through = through


class _Watched(dict[str, Any]):
    """`transformer_options`, which hold the step and the layer."""

    was_used = False

    def __getitem__(self, key: str) -> Any:
        self.was_used = True
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self.was_used = True
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def _comparison(hooked: HookCall) -> Callable[[Tensor], bool]:
    """Tells whether a result is this call's attention, but for rounding. It is made beforehand,
    since an override may overwrite its inputs."""
    call = hooked.call
    rows = slice(None, None, max(1, call.seqlen_q // _ROWS))
    mask = call.mask if call.mask is None or call.masks_keys_only else call.mask[:, :, rows]
    if mask is not None and mask.is_floating_point():
        mask = mask.to(call.q.dtype)
    inputs = (call.q[:, :, rows], *call.ungrouped(), mask)
    exact, sharper = (
        as_result(SDPA(*inputs, scale=call.scale * x), hooked.keeps_heads).float()
        for x in (1, 1.25)
    )

    def is_exact(out: Tensor) -> bool:
        if out.dim() != exact.dim() or (out := out[..., rows, :]).shape != exact.shape:
            return False
        error, size = out.float() - exact, exact.norm()
        biases = (
            (error * x).sum().abs() / x.norm().clamp_min(1e-9) for x in (exact, sharper - exact)
        )
        return bool(error.norm() <= _NOISE * size) and all(x <= _BIAS * size for x in biases)

    return is_exact


def _is_a_known_kernel(override: Attention) -> bool:
    """These are not judged by their error, which can be large on a model's first layer."""
    if inspect.isfunction(override) and is_comfyuis(override):  # as Model Attention Backend makes
        return all(map(is_comfyuis, inspect.getclosurevars(override).nonlocals.values()))
    return getattr(override, "__name__", "") in _KERNELS


def _description(value: Any, depth: int = 8) -> object:
    """What tells an override from others across restarts, so that its timings can be stored. Nodes
    keep their settings, such as Sage's mode, in closures."""
    if isinstance(value, str | int | float | None):
        return value
    inner: list[Any] = []
    if isinstance(value, functools.partial):
        inner = [value.func, *value.args, *value.keywords.values()]
    for cell in getattr(value, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # a variable that was never set
            inner.append(cell.cell_contents)
    name = getattr(value, "__qualname__", type(value).__qualname__)
    return name, [_description(each, depth - 1) for each in inner if depth and each is not value]

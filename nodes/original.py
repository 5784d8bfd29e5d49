"""What would compute a call without the node: an earlier node's override, or else the checkpoint's
choice for that layer, or else ComfyUI's own function."""

import contextlib
import functools
import hashlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..core.inputs import AttentionInputs
from ..core.torch_private import SDPA
from ..dispatch.context import Host, Progress
from ..report.records import HOST
from .neighbours import code_behind, node_behind
from .wrappers import PREFERENCES_KEY, set_wrapper

Attention = Callable[..., Tensor]

#: With `--use-sage-attention` and the like, ComfyUI's function quantises and is not among these.
_EXACT = {
    f"attention_{name}" for name in ("pytorch", "xformers", "flash", "sub_quad", "split", "basic")
}
#: The attribute of an attention function or override that takes q, k and v in containers.
_CONSUMES = "container_function"
_PREFERENCES = {"comfy_kitchen_int8": "Kitchen INT8", "comfy_kitchen_sol": "Kitchen Sol"}


@dataclass(frozen=True)
class Original:
    #: Takes the hook's arguments; and the same with q, k and v in containers, if it can.
    run: Attention
    consume: Attention | None
    #: As in `Host`.
    name: str
    title: str = HOST
    is_exact: bool = False

    def run_on_containers(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.consume is not None:
            return self.consume(*args, **kwargs)
        return self.run(*(each.take() for each in args[:3]), *args[3:], **kwargs)

    def as_host(self, kwargs: dict[str, Any]) -> Host:
        def run(call: AttentionInputs) -> Tensor:
            layout = {"skip_reshape": True, "skip_output_reshape": not call.tokens_first}
            rest = {name: kwargs[name] for name in kwargs.keys() - {"q", "k", "v", "heads"}}
            rest |= layout | {"mask": call.mask}
            return self.run(call.q, call.k, call.v, call.heads, **rest)

        return Host(self.name, run, self.is_exact, self.title, _measuring)


class _Thread(threading.local):
    #: The earlier overrides that this thread's call is passing through.
    through: tuple["Earlier", ...] = ()
    #: The `comfy_attention` of each module that is running, the innermost last.
    preferences: tuple[Any, ...] = ()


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
        self._override = override
        if (consume := getattr(override, _CONSUMES, None)) is not None:
            self.container_function = functools.partial(self._through, consume)

    def __call__(self, func: Attention, /, *args: Any, **kwargs: Any) -> Tensor:
        return self._through(self._override, func, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Earlier":
        return self

    def _through(self, function: Attention, /, *args: Any, **kwargs: Any) -> Tensor:
        through = _thread.through
        _thread.through = (*through, self)
        try:
            return function(*args, **kwargs)
        finally:
            _thread.through = through


class Originals:
    """Later ComfyUIs let a checkpoint or a LoRA choose each module's attention. They hide that
    choice from an override, so this follows the modules that have one."""

    def __init__(self, model: Any, earlier: Earlier | None) -> None:
        """Patches the `ModelPatcher` in place."""
        self.earlier = earlier
        self._owners: dict[Module, list[Any]] = {}
        set_wrapper(model, "apply_model", PREFERENCES_KEY, self._around_pass)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Originals":
        return self

    def forget_modules(self) -> None:
        """For each run: loading a LoRA may change their choices."""
        self._owners.clear()

    def find(self, func: Attention | None) -> Original:
        """For the call that is being made. With containers, ComfyUI passes no `func`."""
        consume = None
        if func is None:
            default = sys.modules["comfy.ldm.modules.attention"].optimized_attention
            func, consume = inspect.unwrap(default), getattr(default, _CONSUMES, None)
        name = getattr(func, "__name__", "")
        if (earlier := self.earlier) is not None and earlier not in _thread.through:
            run, consume = functools.partial(earlier, func), getattr(earlier, _CONSUMES, None)
            return Original(run, consume, f"{earlier.name} on {name}", earlier.title)
        preference = _thread.preferences[-1] if _thread.preferences else None
        if preference is not None and (chosen := preference.function) is not None:
            title = f"the checkpoint's {_PREFERENCES.get(preference.method, 'own attention')}"
            name = f"{preference.method} {getattr(chosen, 'keywords', '')}"
            return Original(chosen, chosen, name, title)
        title = getattr(func, "title", HOST)  # another host's function may say whose it is
        return Original(func, consume, name, title, name in _EXACT and not sdpa_replacement())

    def _around_pass(self, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        network = executor.class_obj.diffusion_model
        if (owners := self._owners.get(network)) is None:
            owners = self._owners[network] = _owners_of_preferences(network)
        outer = _thread.preferences
        with contextlib.ExitStack() as hooks:
            hooks.callback(setattr, _thread, "preferences", outer)
            for owner in owners:
                hooks.enter_context(owner.register_forward_pre_hook(_enter))
                hooks.enter_context(owner.register_forward_hook(_leave))
            return executor(*args, **kwargs)


def _owners_of_preferences(network: Any) -> list[Any]:
    """None, unless one of them has made a choice."""
    owners = [each for each in network.modules() if "comfy_attention" in each._modules]
    return owners if any(each.comfy_attention.function for each in owners) else []


@torch.compiler.disable
def _enter(owner: Module, *_: Any) -> None:
    _thread.preferences += (owner.comfy_attention,)


@torch.compiler.disable
def _leave(*_: Any) -> None:
    _thread.preferences = _thread.preferences[:-1]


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


def sdpa_replacement() -> str | None:
    """What another pack has put in the place of PyTorch's attention, which ComfyUI calls."""
    found = torch.nn.functional.scaled_dot_product_attention
    if found is SDPA:
        return None
    return code_behind(found)


@contextlib.contextmanager
def _measuring() -> Iterator[Progress]:
    """Show progress on the running node. Each update also lets a cancel through."""
    import comfy.utils

    # Later ComfyUIs record a pass's allocations to replay them, and these happen only once.
    pause = getattr(sys.modules.get("comfy.model_prefetch"), "pause_malloc_graph", None)
    bar = comfy.utils.ProgressBar(1)
    with pause(sync=True) if pause else contextlib.nullcontext():
        yield bar.update_absolute

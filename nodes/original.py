"""What would compute a call without the node: an earlier node's override, or else the checkpoint's
choice for that layer, or else ComfyUI's own function."""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..core.inputs import AttentionInputs
from ..core.torch_private import SDPA
from ..dispatch.context import Host, Progress
from ..report.records import HOST
from .earlier import CONSUMES, Attention, Earlier
from .neighbours import code_behind, is_comfyuis
from .wrappers import PREFERENCES_KEY, set_wrapper

#: With `--use-sage-attention` and the like, ComfyUI's function quantises and is not among these.
_EXACT = {
    f"attention_{name}" for name in ("pytorch", "xformers", "flash", "sub_quad", "split", "basic")
}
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
    #: The `comfy_attention` of each module that is running, the innermost last.
    preferences: tuple[Any, ...] = ()


_thread = _Thread()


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

    def forget_run(self) -> None:
        """Loading a LoRA may change the modules' choices."""
        self._owners.clear()
        if self.earlier is not None:
            self.earlier.forget_effects()

    def find(self, func: Attention, consume: Attention | None = None) -> Original:
        """For the call that is being made, to ComfyUI's `func` or its `consume`."""
        if (earlier := self.earlier) is not None and not earlier.is_running:
            run, consume = functools.partial(earlier, func), getattr(earlier, CONSUMES, None)
            return Original(run, consume, f"{earlier.name} on {_name(func)}", earlier.title)
        preference = _thread.preferences[-1] if _thread.preferences else None
        if preference is not None and (chosen := preference.function) is not None:
            title = f"the checkpoint's {_PREFERENCES.get(preference.method, 'own attention')}"
            name = f"{preference.method} {getattr(chosen, 'keywords', '')}"
            return Original(chosen, chosen, name, title)
        return comfyuis(func, consume)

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


def comfyuis(func: Attention, consume: Attention | None = None) -> Original:
    name = _name(func)
    return Original(func, consume, name, HOST, name in _EXACT and not sdpa_replacement())


def _name(func: Attention) -> str:
    return getattr(func, "__name__", "")


def hooked_function() -> tuple[Attention, Attention | None]:
    """The function that the model has called, and its form for containers. With containers,
    ComfyUI's hook passes neither, so they are read from its frame."""
    names, default = _hooks_locals(), sys.modules["comfy.ldm.modules.attention"].optimized_attention
    func = names.get("func") or inspect.unwrap(default)
    hooked = names.get("wrapper", default if func is inspect.unwrap(default) else None)
    return func, getattr(hooked, CONSUMES, None)


def is_foreign(func: Attention) -> bool:
    """Another pack's function within ComfyUI's hook may be more than attention: an exchange
    between GPUs, say. A pack that calls the override itself wants its function replaced."""
    return not is_comfyuis(func) and bool(_hooks_locals())


def _hooks_locals() -> Mapping[str, Any]:
    frame = inspect.currentframe()
    while frame and not _is_the_hook(frame.f_code):
        frame = frame.f_back
    return frame.f_locals if frame else {}


def _is_the_hook(code: CodeType) -> bool:
    return "func" in code.co_freevars and "_inside_attn_wrapper" in code.co_consts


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

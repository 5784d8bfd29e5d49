"""One transformer: its attention modules, their backend in diffusers, and its tokens."""

import contextlib
import inspect
import logging
import sys
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module

from ...core.inputs import AttentionInputs
from ...dispatch.context import Host
from ...patterns.checks import is_count
from ...session.session import PYTORCH
from ..seam import replaced
from ..ulysses import Sharding
from .families import Family, Inputs, family_of

_DISPATCHER = "diffusers.models.attention_dispatch"
#: These stay in place: flex takes masks of its own, and the others' devices are not ours.
_KEPT = ("native", "flex", "_native_npu", "_fused_npu", "_native_xla")
_log = logging.getLogger("attention_pilot")


class Model:
    def __init__(self, transformer: Module) -> None:
        self.name = type(transformer).__name__
        family, cause = family_of(transformer), f"The token order of {self.name} is unknown"
        try:
            found = (
                [x for path in family.attention for x in _at(transformer, path)] if family else []
            )
        except (AttributeError, TypeError) as error:
            found, cause = [], f"{self.name} is not built as expected ({error})"
        self.family = family if family and found else Family()
        self.modules = found or list(_any_attention(transformer))
        numbering = self.family.layers
        self.layers = numbering(transformer) if numbering else range(len(self.modules))
        #: Why no call can be sparse.
        self.warning = None if found else (
            f"{cause}, so its attention stays dense: its text could not be protected. "
            "attention_pilot.register_diffusers_layout() describes a model."
        )  # fmt: skip
        #: xDiT's subclasses take their base's arguments.
        self._positional = [*inspect.signature(type(transformer).forward).parameters][1:]
        self._with_processors = [
            [x for x in module.modules() if hasattr(x, "processor")] for module in self.modules
        ]
        self._lock, self._passes, self._restore = threading.Lock(), 0, contextlib.ExitStack()
        self._hosts: list[Host] = []

    def inputs(self, args: Any, kwargs: Inputs) -> Inputs:
        return {**dict(zip(self._positional, args, strict=False)), **kwargs}

    def timestep(self, inputs: Inputs) -> float | None:
        try:
            return self.family.timestep(inputs)
        except Exception:  # it is for the model to refuse its arguments
            _log.debug("The timestep of a forward pass is unknown.", exc_info=True)
            return None

    def parallelism(self, transformer: Module) -> tuple[int, int, bool]:
        """The degrees of Ulysses and of ring attention, and whether the engine pads."""
        processors = (x.processor for each in self._with_processors for x in each)
        if any(type(each).__module__.startswith("xfuser.") for each in processors):
            xdit = sys.modules["xfuser.core.distributed"]
            return xdit.get_ulysses_parallel_world_size(), xdit.get_ring_parallel_world_size(), True
        config = getattr(transformer, "_parallel_config", None)
        config = getattr(config, "context_parallel_config", None)
        return (config.ulysses_degree, config.ring_degree, False) if config else (1, 1, False)

    def sharding(
        self, transformer: Module, inputs: Inputs, ranks: int, pads: bool
    ) -> Sharding | str:
        """The tokens of this forward pass, or why they are unknown."""
        if (read := self.family.tokens) is None:
            return str(self.warning)
        try:
            found = read(transformer, inputs)
            before, made, after = found if isinstance(found, tuple | list) else (0, found, 0)
            if not all(is_count(each, least=0) for each in (before, made, after)):
                raise ValueError(f"{found!r:.60} are not numbers of tokens")
            references = self.family.references(inputs, (before, made, after))
        except Exception as error:
            return f"The tokens of {self.name} could not be read ({error!r}), so it stays dense."
        text_first = None if self.family.text is None else self.family.text == "first"
        return Sharding(
            before + made + after, text_first, ranks, pads, before, after, references,
            is_cached=bool(before) and self.family.is_cached(inputs),
        )  # fmt: skip

    @contextlib.contextmanager
    def on_native_backend(self) -> Iterator[list[Host]]:
        """Yields what would have computed each module's calls.

        diffusers' dispatcher takes no backend from outside. So for as long as any thread is in a
        pass, the modules use its `native` one, which calls SDPA after any exchange.
        """
        try:
            with self._lock:
                self._passes += 1
                if self._passes == 1:
                    self._hosts = [_host(each) for each in self._with_processors]
                    for host, modules in zip(self._hosts, self._with_processors, strict=True):
                        for module in modules if host is not PYTORCH else ():
                            native = sys.modules[_DISPATCHER].AttentionBackendName.NATIVE
                            self._restore.enter_context(
                                replaced(module.processor, "_attention_backend", native)
                            )
            yield self._hosts
        finally:
            with self._lock:
                self._passes -= 1
                if not self._passes:
                    self._restore.close()


def _at(module: Any, path: str) -> list[Module]:
    """By attribute, since that sees through the wrappers of `torch.compile` and FSDP."""
    name, _, rest = path.partition(".")
    found = list(module) if name == "*" else [getattr(module, name)]
    if not rest and not all(isinstance(each, Module) for each in found):
        raise TypeError(f"{name} is not a module")
    return [x for each in found for x in _at(each, rest)] if rest else found


def _any_attention(module: Module) -> Iterator[Module]:
    for child in module.children():
        name = type(child).__name__
        if hasattr(child, "processor") or name.endswith(("Attention", "Attn")):
            yield child
        else:
            yield from _any_attention(child)


def _host(modules: list[Any]) -> Host:
    if not modules or not all(hasattr(x.processor, "_attention_backend") for x in modules):
        return PYTORCH
    default, _ = sys.modules[_DISPATCHER]._AttentionBackendRegistry.get_active_backend()
    names = {x.processor._attention_backend or default for x in modules}
    name = next(getattr(each, "value", each) for each in names)
    if len(names) > 1 or name in _KEPT:
        return PYTORCH
    run = partial(_dispatch, name)
    return Host(f"diffusers {name}", run, "sage" not in name, f"diffusers' {name} backend")


def _dispatch(backend: str, call: AttentionInputs) -> Tensor:
    return sys.modules[_DISPATCHER].dispatch_attention_fn(
        *(x.transpose(1, 2) for x in (call.q, call.k, call.v)), call.mask, scale=call.scale,
        enable_gqa=call.gqa_ratio > 1, backend=backend,
    ).transpose(1, 2)  # fmt: skip

"""Kijai's WanVideoWrapper, whose model and sampler are its own and never reach ComfyUI's hook.

Its sampler deep-copies the patcher's `transformer_options` and gives them to each forward pass. So
an entry there marks the model's passes as ours, and each copy of it is one run.
"""

import contextlib
import inspect
import weakref
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..core.inputs import AttentionInputs, validated_inputs
from ..core.layout import NO_VISUAL_TOKENS
from ..core.scratch import FreeMemory
from ..core.torch_private import eager
from ..dispatch.context import Host
from ..report.records import Outcome
from ..session.schedule import OpenSchedule
from ..session.session import Session
from ..session.settings import Place, Settings
from ..session.verdict import OnReport
from .seam import UnknownSeam, replaced
from .wan_video_tokens import video_layout

KEY = "attention_pilot"
_KNOWN = "ComfyUI-WanVideoWrapper at 088128b"
#: The model is not told the schedule's shift. This is ComfyUI's for Wan, as the main node sees it.
_SHIFT = 8
#: These modes compute plain attention. Others, such as UltraViCo, change it on purpose.
_EXACT_MODES = ("sdpa", "flash_attn_2", "flash_attn_3")
_MODES = (*_EXACT_MODES, "comfy", "sageattn", "sageattn_3", "sageattn_compiled", "sageattn_varlen")
_OWN = "WanVideoWrapper's own attention"
#: The keywords of a plain call. Any other that is set makes it more than attention.
_INERT = (
    "transformer_options", "attention_mode_override", "frame_tokens", "lynx_ref_scale",
    "onetoall_ref_scale",
)  # fmt: skip
_REPLACED = "Another node has replaced this model's self-attention, so Attention Pilot stood aside."


class Patch:
    """The entry in `transformer_options`. The model keeps three hooks for as long as this lives,
    which do nothing in other passes."""

    def __init__(
        self, transformer: Any, settings: Settings, on_report: OnReport, free: FreeMemory | None
    ) -> None:
        modules, in_pass = _attention_modules(transformer), contextlib.ExitStack()
        self._run = partial(_Run, modules, in_pass, settings, on_report, free)
        self._run()  # so that bad settings are refused now
        weakref.finalize(self, in_pass.close).atexit = False
        for hook in (
            # A cancel skips the hook that ends a pass.
            transformer.register_forward_pre_hook(eager(lambda *_: in_pass.close()), prepend=True),
            transformer.register_forward_pre_hook(partial(_begin, id(self)), with_kwargs=True),
            transformer.register_forward_hook(
                partial(_end, id(self)), with_kwargs=True, always_call=True
            ),
        ):
            weakref.finalize(self, hook.remove)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Copy":
        return _Copy(self)


class _Copy:
    """The sampler drops this when it ends, which closes a run that no last step has."""

    def __init__(self, patch: Patch) -> None:
        self.patch, self.run = patch, patch._run()
        weakref.finalize(self, self.run.close).atexit = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Copy":
        return _Copy(self.patch)


def _run_of(patch: int, inputs: dict[str, Any]) -> "_Run | None":
    copy = (inputs.get("transformer_options") or {}).get(KEY)
    return copy.run if isinstance(copy, _Copy) and id(copy.patch) == patch else None


@eager
def _begin(patch: int, transformer: Any, args: Any, inputs: dict[str, Any]) -> None:
    if run := _run_of(patch, inputs):
        run.begin_pass(transformer, inputs)


@eager
def _end(patch: int, transformer: Any, args: Any, inputs: dict[str, Any], out: Any) -> None:
    if run := _run_of(patch, inputs):
        run.end_pass(failed=out is None)


class _Run:
    def __init__(
        self, modules: list[Any], in_pass: contextlib.ExitStack, settings: Settings,
        on_report: OnReport, free: FreeMemory | None,
    ) -> None:  # fmt: skip
        self._modules, self._settings, self._on_report = modules, settings, on_report
        self._forwards = [partial(self._forward, layer) for layer in range(len(modules))]
        self._free, self._pass, self._is_last_step = free, in_pass, False
        self._open()

    def _open(self) -> None:
        self._schedule = OpenSchedule(self._settings, _SHIFT)
        self._session = Session(
            **asdict(self._settings), layers=len(self._modules),
            sparse_steps=self._schedule.window, free_memory=self._free,
        )  # fmt: skip
        self._step, self._passes, self._passes_before = -1, 0, 0
        self._stood_aside = False

    def begin_pass(self, transformer: Any, inputs: dict[str, Any]) -> None:
        timestep = torch.as_tensor(inputs["t"])
        level = float(timestep.max()) / 1000
        if self._schedule.has_ended(level):  # a long video is sampled in windows, one after another
            self.close()
        if (step := self._schedule.follow(level)) != self._step:
            self._step, self._passes_before, self._passes = step, self._passes, 0
        self._passes += 1
        try:
            self._layout = video_layout(transformer, inputs)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            self._layout = NO_VISUAL_TOKENS
            self._session.statistics.note(f"The video's tokens were not found ({error!r}).")
        self._is_last_step = bool(inputs.get("last_step"))
        self._branch = (inputs.get("is_uncond"), inputs.get("pred_id"))
        self._pass.enter_context(self._session.forward_pass(timestep.device))
        for module, forward in zip(self._modules, self._forwards, strict=True):
            if _is_the_wrappers(module):
                self._pass.enter_context(replaced(module, "forward", forward))
            elif not self._stood_aside:
                self._stood_aside = True
                self._session.warn(_REPLACED)

    def end_pass(self, failed: bool) -> None:
        self._pass.close()
        self._is_last_step &= not failed
        if failed or (self._is_last_step and self._passes == self._passes_before):
            self.close()

    def close(self) -> None:
        if self._step < 0:
            return
        session, stood_aside = self._session, self._stood_aside
        self._open()
        if self._is_last_step and not (session.report["calls"] or stood_aside):
            session.warn(
                "No attention call came to the node. MultiTalk, Stand-In, split prompts and radial "
                "attention compute their own."
            )
        session.close(finished=self._is_last_step)
        self._on_report(session.report)

    @eager
    def _forward(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, seq_lens: Any, *args: Any, **kwargs: Any
    ) -> Any:
        module, session = self._modules[layer], self._session
        own = partial(type(module).forward, module, q, k, v, seq_lens, *args, **kwargs)
        mode = kwargs.get("attention_mode_override") or module.attention_mode
        adds_more = any(x is not None and name not in _INERT for name, x in kwargs.items())
        hides_keys = ("flash" in mode or "varlen" in mode) and min(seq_lens) < k.shape[1]
        if args or adds_more or hides_keys or mode not in _MODES:
            session.statistics.count(Outcome(_OWN))
            session.statistics.note(f"Calls that are more than plain attention went to {_OWN}.")
            return own()
        by_head = (x.transpose(1, 2).to(v.dtype) for x in (q, k, v))
        fits = q.shape[1] == k.shape[1] >= self._layout.stop  # LongCat attends a part at a time
        layout = self._layout if fits else NO_VISUAL_TOKENS
        if layout.spans[-1][1] > k.shape[1]:
            layout = layout.with_dense_references()
        call = replace(validated_inputs(*by_head, quality=session.policy.quality), layout=layout)
        host = Host(f"wrapper {mode}", partial(_timed, module, mode), mode in _EXACT_MODES, _OWN)
        place = Place(self._step, self._step + 1, layer, slice(0, call.heads), branch=self._branch)
        out = session.run(call, place, layer, host)
        return own() if out is None else module.o(out.transpose(1, 2).flatten(2))


def _is_the_wrappers(module: Any) -> bool:
    """Another pack's `forward` or `attention` may do more, such as exchange tokens between GPUs."""
    names = getattr(type(module).forward, "__globals__", {})
    files = (type(module).__module__, getattr(names.get("attention"), "__module__", ""))
    is_in_one_folder = len({file.rpartition(".")[0] for file in files}) == 1
    return "forward" not in vars(module) and names.get("__name__") == files[0] and is_in_one_folder


def _timed(module: Any, mode: str, call: AttentionInputs) -> Any:
    q, k, v = (x.transpose(1, 2) for x in (call.q, call.k, call.v))
    lengths = torch.full((len(k),), call.seqlen_k, dtype=torch.int32)
    attention = type(module).forward.__globals__["attention"]
    return attention(q, k, v, k_lens=lengths, attention_mode=mode, heads=call.heads)


def _attention_modules(transformer: Any) -> list[Any]:
    try:
        inputs = inspect.signature(type(transformer).forward).parameters
        modules = [block.self_attn for block in transformer.blocks]
        takes = [*inspect.signature(type(modules[0]).forward).parameters][1:5]
        is_known = takes == ["q", "k", "v", "seq_lens"] and hasattr(modules[0], "attention_mode")
    except (AttributeError, IndexError) as error:
        raise UnknownSeam("WanVideoWrapper", _KNOWN, str(error)) from None
    if not is_known or not {"t", "last_step", "transformer_options"} <= inputs.keys():
        raise UnknownSeam("WanVideoWrapper", _KNOWN, "its model takes other arguments")
    return modules

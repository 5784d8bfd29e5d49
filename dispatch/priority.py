"""Which backends are tried for a call, and in what order before any has been timed."""

import functools
from collections.abc import Iterator

import torch

from ..backend_loader import loader
from ..backend_loader.backends.bundled import BUNDLED, Triton
from ..backend_loader.backends.pytorch import Chunked, Cudnn, Fused
from ..backend_loader.base import Backend
from ..backend_loader.registry import backends_for
from ..core.choices import Choice, Precision
from ..core.device import Device, describe
from ..core.inputs import AttentionInputs
from ..core.problem import Problem

PriorityList = tuple[type[Backend], ...]


def priority_for(call: AttentionInputs, choice: Choice, has_host: bool) -> PriorityList:
    device, exact = describe(call.q.device), call.precision is Precision.FULL
    # Quantising, and launching several kernels, pays only above a few thousand tokens.
    long = min(call.seqlen_q, call.seqlen_k) >= (8192 if device.prefers_cudnn else 4096)
    return priority_list(choice, device, call.pattern is not None, long, exact, has_host)


@functools.cache
def priority_list(
    choice: Choice, device: Device, sparse: bool, long: bool, exact: bool, has_host: bool
) -> PriorityList:
    """The chosen backends, then their fallbacks. The host is ComfyUI's own function."""
    # torch for Windows is built without its flash kernel, and cuDNN outruns the efficient one.
    cudnn_first = device.prefers_cudnn or not torch.backends.cuda.is_flash_attention_available()
    torch_kernels: PriorityList = (Cudnn, Fused) if cudnn_first else (Fused, Cudnn)
    chosen = tuple(backend for backend in backends_for(device) if backend.choice is choice)
    if choice is Choice.PYTORCH:
        chosen = torch_kernels
    elif choice is Choice.SPARGE:
        chosen += tuple(BUNDLED.values())

    rest: PriorityList
    ranked = sorted(backends_for(device), key=lambda backend: -backend.priority)
    if sparse:
        rest = tuple(backend for backend in ranked if backend.skips_blocks)
    else:
        rest = tuple(backend for backend in ranked if long and backend.beats_pytorch(device, exact))
        # On other devices ComfyUI knows better whether PyTorch's kernels are safe and fast.
        if not has_host or device.sm or device.arch == "cpu":
            rest += (*torch_kernels, Triton)
        if not has_host:
            rest += (Chunked,)
    rest = tuple(
        backend
        for backend in rest
        if (device.is_gpu or backend.supports(device)) and not (exact and backend.always_quantises)
    )
    known = backends_for(device)
    return tuple(backend for backend in dict.fromkeys(chosen + rest) if backend in known)


def supported(call: AttentionInputs, backends: PriorityList) -> Iterator[Backend]:
    """Those that are usable and support the call. Each is loaded only when it is reached."""
    device = describe(call.q.device)
    for kind in backends:
        backend = loader.load(kind, device)
        if isinstance(backend, Problem) or backend.problem_with(call):
            continue
        try:
            is_supported = not any(backend.not_supported_reasons(call))
        except Exception:  # `dispatch` meets it again, and reports it
            continue
        if is_supported:
            yield backend


@functools.cache
def candidates(usual: PriorityList, device: Device, sparse: bool, exact: bool) -> PriorityList:
    """All that Auto times: the `usual` list less the reference, and a GPU's other kernels."""
    others = [
        backend
        for backend in backends_for(device)
        if backend is not Fused
        and backend.supports(device)
        and (backend.skips_blocks or not sparse)
        and not (exact and backend.always_quantises)
    ]
    return tuple(kind for kind in dict.fromkeys((*usual, *others)) if kind is not Chunked)

"""Our kernels and the installed peers, each as a whole call from the same 16-bit tensors.

Peers are called directly, not through our adapters, and get their masks ready-made in their own
format. Ours is timed through the public function, which also turns the mask into tile lists.
"""

import importlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

from ..backend_loader import loader
from ..backend_loader.backends.bundled import BUNDLED, Triton
from ..backend_loader.backends.flash import Flash2, Flash4
from ..backend_loader.backends.kitchen import Kitchen
from ..backend_loader.backends.pytorch import Cudnn
from ..backend_loader.backends.sage import Sage
from ..backend_loader.backends.sparge import Sparge
from ..backend_loader.base import Backend
from ..core.choices import Quality
from ..core.device import describe
from ..core.inputs import validated_inputs
from ..library import api
from ..patterns import Grouped, TopK
from ..patterns.fixed import Fixed
from ..report.report import Report
from .timing import Contender

PRECISIONS = {"8-bit": Quality.HIGH, "16-bit": Quality.EXACT}


def bundled(q: Tensor, k: Tensor, v: Tensor, quality: Quality, **options: Any) -> Tensor:
    """Our kernel through the public interface. It is unchecked, as the peers are, and
    raises where it would fall back."""
    report = Report()
    function: Any = api.block_sparse_attention if "block_mask" in options else api.attention
    out: Tensor = function(
        q,
        k,
        v,
        backend="triton-sparse",
        quality=quality.value,
        report=report,
        check=False,
        **options,
    )
    if report.fallbacks:
        raise RuntimeError(report.summary())
    return out


def ours(q: Tensor, k: Tensor, v: Tensor, kept: Tensor | None = None) -> dict[str, Contender]:
    """Both precisions; and the Triton kernel as well, for those that a CUDA engine runs."""
    options = {} if kept is None else {"block_mask": kept}
    found: dict[str, Contender] = {
        f"Triton-sparse {name}": partial(bundled, q, k, v, quality, **options)
        for name, quality in PRECISIONS.items()
    }
    device = describe(q.device)
    cuda = [kind for kind in BUNDLED.values() if kind is not Triton and kind.supports(device)]
    for name, quality in PRECISIONS.items():
        has_cuda = any(quality is Quality.HIGH or not kind.always_quantises for kind in cuda)
        if has_cuda and isinstance(triton := loader.load(Triton, device), Backend):
            call = validated_inputs(q, k, v, quality=quality)
            if kept is not None:
                call = replace(call, pattern=Fixed(call, kept, (128, 128)))
            found[f"Triton kernel {name}"] = partial(triton.run, call)
    return found


def dense_peers(q: Tensor, k: Tensor, v: Tensor) -> dict[str, Contender]:
    def sdpa(kernel: SDPBackend) -> Tensor:
        with sdpa_kernel(kernel):
            return F.scaled_dot_product_attention(q, k, v)

    found: dict[str, Contender] = {"PyTorch flash": partial(sdpa, SDPBackend.FLASH_ATTENTION)}
    if Cudnn.supports(describe(q.device)):
        found["PyTorch cuDNN"] = partial(sdpa, SDPBackend.CUDNN_ATTENTION)
    if sage := _package(Sage, q):
        own_k = k.clone()  # version 1 centres it in place
        found[f"Sage {Sage.version()}"] = lambda: sage.sageattn(q, own_k, v)
    if kitchen := _package(Kitchen, q):
        found["Kitchen INT8"] = lambda: kitchen.int8_attention(q, k, v)
    for backend in (Flash2, Flash4):
        if flash := _package(backend, q):
            found[backend.title] = partial(_flash, flash, q, k, v)
    return found


def sparse_peers(q: Tensor, k: Tensor, v: Tensor, kept: Tensor) -> dict[str, Contender]:
    counts = kept.sum(3, dtype=torch.int32)
    indices = kept.byte().argsort(dim=3, descending=True, stable=True).int()
    none = torch.zeros_like(counts)
    flex_mask = flex_attention.BlockMask.from_kv_blocks(
        none, indices.clone(), counts, indices, 128, seq_lengths=(q.shape[2], k.shape[2])
    )
    flex: Any = torch.compile(flex_attention.flex_attention, dynamic=False)
    found: dict[str, Contender] = {"FlexAttention": lambda: flex(q, k, v, block_mask=flex_mask)}
    if sparge := _package(Sparge, q):
        axis = 2 if describe(q.device).sm == 90 else 3  # the side of its blocks that is 64
        halves = kept.repeat_interleave(2, axis).narrow(axis, 0, -(-q.shape[2] // 64)).contiguous()
        found["Sparge"] = lambda: sparge.block_sparse_sage2_attn_cuda(q, k, v, mask_id=halves)
    if flash := _package(Flash4, q):
        lists = importlib.import_module("flash_attn.cute.block_sparsity").BlockSparseTensorsTorch(
            none, indices, counts, indices, block_size=(128, 128)
        )
        found[Flash4.title] = partial(_flash, flash, q, k, v, block_sparse_tensors=lists)
    return found


def methods(q: Tensor, k: Tensor, v: Tensor, densities: tuple[float, ...]) -> dict[str, Contender]:
    """Sparse methods that choose their own blocks, named "method, density"."""
    by_density: dict[str, Callable[[float], Tensor]] = {
        "Grouped": lambda d: bundled(q, k, v, Quality.HIGH, pattern=Grouped(d)),
        "TopK": lambda d: bundled(q, k, v, Quality.HIGH, pattern=TopK(d)),
    }
    if sparge := _package(Sparge, q):
        by_density["Sparge"] = lambda d: sparge.spas_sage2_attn_meansim_topk_cuda(q, k, v, topk=d)
    if kitchen := _package(Kitchen, q):
        tensors = [x.transpose(1, 2).contiguous() for x in (q, k, v)]

        def sol(density: float, **options: int) -> Tensor:
            out: Tensor = kitchen.sol_attn(*tensors, topk_ratio=density, **options)
            return out.transpose(1, 2)

        by_density |= {"Kitchen Sol": sol, "Kitchen Spark": partial(sol, key_order_from=0)}
    return {
        f"{name}, {density:.0%}": partial(run, density)
        for name, run in by_density.items()
        for density in densities
    }


def _flash(package: ModuleType, *qkv: Tensor, **options: Any) -> Tensor:
    result = package.flash_attn_func(*(x.transpose(1, 2) for x in qkv), **options)
    out: Tensor = result[0] if isinstance(result, tuple) else result
    return out.transpose(1, 2)


def _package(backend: type[Backend], like: Tensor) -> ModuleType | None:
    """The peer's package, if it is installed and passes its probe."""
    loaded = loader.load(backend, describe(like.device))
    return loaded.package if isinstance(loaded, Backend) else None

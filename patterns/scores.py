"""Score blocks by their mean query and mean key."""

from types import ModuleType

from torch import Tensor

from ..core.device import without_autocast
from ..core.inputs import AttentionInputs
from ..kernels import reference
from ..kernels.reference import grouping as grouping_reference
from ..kernels.reference import ordering as ordering_reference
from ..kernels.reference import planning as planning_reference


def helpers_for(fused: bool) -> ModuleType:
    """The module whose `block_means` and `keep_highest` may be used."""
    if not fused:
        return reference
    from ..kernels.ops import selection

    return selection


def grouping_helpers(fused: bool) -> tuple[ModuleType, ModuleType, ModuleType]:
    """The `ordering`, `grouping` and `planning` modules that may be used."""
    if not fused:
        return ordering_reference, grouping_reference, planning_reference
    from ..kernels.ops import grouping, ordering, planning

    return ordering, grouping, planning


def products(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` in their own dtype, where `right` may have one head for each group."""
    with without_autocast(left):
        grouped = left.unflatten(1, (right.shape[1], -1)).flatten(2, 3) @ right
    return grouped.view(*left.shape[:3], -1)


def scores_of_means(
    call: AttentionInputs, q: Tensor, k: Tensor, block_size: tuple[int, int]
) -> Tensor:
    """The scaled products of block means, plus the most that the mask adds inside each block."""
    scores = products(q * call.scale, k.mT)
    bias = reference.block_bias(call, block_size)
    return scores if bias is None else scores.add_(bias.detach())


def block_scores(call: AttentionInputs, block_size: tuple[int, int], helpers: ModuleType) -> Tensor:
    """fp32 [batch, heads, query blocks, key blocks].

    Some methods centre the keys first. That shifts all scores of a row alike, which changes
    neither their order nor their softmax.
    """
    q = helpers.block_means(call.q.detach(), block_size[0])
    k = helpers.block_means(call.k.detach(), block_size[1])
    return scores_of_means(call, q, k, block_size)


def live_keys(mask: Tensor) -> Tensor:
    """The keys that a mask of keys alone does not hide, as bool [batch|1, heads|1, keys, 1]."""
    return (reference.additive(mask) > -reference.OUT_OF_REACH).mT


def unsupported_mask(call: AttentionInputs) -> str | None:
    """For methods that move or pool keys, and can take along only a mask of padding."""
    if call.causal or (call.mask is not None and call.mask.shape[1:3] != (1, 1)):
        return "takes neither causality nor a mask that differs between queries or heads"
    return None

"""Keep the tokens outside a call's layout dense, as queries and as keys."""

from collections.abc import Sequence
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.blocks import BlockMask, cdiv
from ..core.inputs import AttentionInputs
from ..core.layout import Layout
from ..kernels.reference import OUT_OF_REACH, additive


def keep_dense_tokens(kept: Tensor, call: AttentionInputs, block_size: tuple[int, int]) -> Tensor:
    """A mask over tokens in their own order, with every block of an always-dense one added."""
    if call.layout is None or not call.has_dense_tokens:
        return kept
    rows, columns = (kept.new_ones(blocks) for blocks in kept.shape[2:])
    for marks, size in zip((rows, columns), block_size, strict=True):
        last = len(marks) if call.layout.stop >= call.seqlen_k else call.layout.stop // size
        marks[cdiv(call.layout.start, size) : last] = False
    return kept | rows[:, None] | columns


def no_visual_tokens(call: AttentionInputs) -> str | None:
    if call.layout is not None and not (call.layout.tokens and call.layout.of_keys.tokens):
        return "has only always-dense tokens in this call"
    return None


def masks_visual_tokens(call: AttentionInputs) -> bool:
    """Whether the mask does more than hide or bias always-dense keys. It may wait for the GPU."""
    if call.mask is None:
        return False
    if call.layout is None or not call.masks_keys_only or call.is_captured:
        return True
    visual = torch.cat([call.mask[..., start:stop] for start, stop in call.layout.of_keys.spans], 3)
    return bool(additive(visual).any())


def numbered(layout: Layout, tokens: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The int32 numbers of the tokens that may be sparse, and of the always-dense ones."""
    edges = [0, *chain(*layout.spans), tokens]
    numbers, done = torch.empty(tokens, dtype=torch.int32, device=device), 0
    for start, stop in (*layout.spans, *zip(edges[::2], edges[1::2], strict=True)):
        torch.arange(start, stop, out=numbers[done : done + stop - start])
        done += stop - start
    return numbers[: layout.sparse_tokens], numbers[layout.sparse_tokens :]


def gather_dense_keys(call: AttentionInputs, places: Tensor, into: Sequence[Tensor]) -> Tensor:
    """Fill whole blocks with the keys and values at `places`. Returns a bias for them, which hides
    the rest of the last block and carries the call's mask. The call has no grouped heads."""
    assert call.layout is not None
    slots = torch.arange(into[0].shape[2], device=places.device)
    bias = additive(slots < len(places)).view(1, 1, 1, -1)
    places = places[slots.clamp_max(len(places) - 1)]
    if call.mask is not None:
        bias = bias + additive(call.mask.index_select(3, places))
        bias = bias.masked_fill(bias < -OUT_OF_REACH, -torch.inf)
    for x, target in zip((call.k, call.v), into, strict=True):
        own = x.index_select(2, places)
        if call.mask is not None:
            # Padding may hold anything, and would set the quantisation steps of its neighbours.
            own = torch.where(
                bias.mT == -torch.inf, x[:, :, call.layout.of_keys.stop - 1, None], own
            )
        target.copy_(own)
    return bias


def with_dense_tokens(
    visual: BlockMask, call: AttentionInputs, key_bias: Tensor | None
) -> BlockMask:
    """Extend the mask among the call's reordered visual tokens, whose leading keys are summaries.

    Always-dense queries go last, in blocks that attend every real key and no summary. The keys of
    `gather_dense_keys` go first.
    """
    assert visual.bias is not None
    block_q, block_k = visual.block_size
    sparse_rows = call.sparse_tokens[0] // block_q
    dense_rows = cdiv(call.seqlen_q, block_q) - sparse_rows
    leading = 0 if key_bias is None else key_bias.shape[3] // block_k
    kept = F.pad(visual.kept[:, :, :sparse_rows], (leading, 0, 0, dense_rows), value=True)
    bias = F.pad(visual.bias[:, :, :sparse_rows], (0, 0, 0, dense_rows), value=-torch.inf)
    if key_bias is not None:
        bias = torch.cat([key_bias.expand(*bias.shape[:3], -1), bias], 3)
    return BlockMask(kept, visual.block_size, bias.contiguous())

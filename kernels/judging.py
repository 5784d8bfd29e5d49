"""Decide on the device which heads of a result must be redone."""

import torch
from torch import Tensor

from .device.judging import mark_heads
from .launcher import launch

_NORMS_AT_ONCE = 1024


def heads_to_redo(
    norms: Tensor, unseen: float, ceiling: float, head_limit: float, margins: tuple[float, float]
) -> Tensor:
    """A uint8 mark for each head above `head_limit`, and for the fewest that mend the mean.

    `norms` is float64 [2, heads, rows]: those of the error and of the exact result, on a sample
    that leaves the share `unseen` of the rows out. The mean error stands if it is under the ceiling
    by the first margin, in standard errors. Otherwise it is brought under by the second.
    """
    _, heads, rows = norms.shape
    marks, room = norms.new_empty(heads, dtype=torch.uint8), max(32, 1 << (heads - 1).bit_length())
    figures = map(float, (unseen, ceiling, head_limit, *margins))
    launch(
        mark_heads, 1, norms.contiguous(), marks, heads, rows, *figures,
        HEADS=room, STEP=max(1, _NORMS_AT_ONCE // room), num_warps=8,
    )  # fmt: skip
    return marks

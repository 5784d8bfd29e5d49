"""Judge a sample of a result on the device, so that the CPU need not wait for it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..jit.triton_launch import launch
from .common import kernel

_NORMS_AT_ONCE = 1024
#: The mark of a head that holds NaN or infinity. One that is too far off gets a 1.
NOT_FINITE = tl.constexpr(2)


def heads_to_recompute(
    norms: Tensor,
    sums: Tensor,
    unseen: float,
    ceiling: float,
    head_limit: float,
    margins: tuple[float, float],
) -> Tensor:
    """A uint8 mark for each head that is not finite or is above `head_limit`, and for the fewest
    others that bring the mean error under the ceiling.

    `norms` is float64 [2, heads, rows]: those of the error and of the exact result, on a sample
    that leaves the share `unseen` of the rows out. `sums` is float32 [heads]. The mean stands if it
    is under the ceiling by the first margin, in standard errors, and else is brought under by the
    second.
    """
    _, heads, rows = norms.shape
    marks, room = norms.new_empty(heads, dtype=torch.uint8), max(32, 1 << (heads - 1).bit_length())
    figures = map(float, (unseen, ceiling, head_limit, *margins))
    launch(
        mark_heads, 1, norms.contiguous(), sums, marks, heads, rows, *figures,
        HEADS=room, STEP=max(1, _NORMS_AT_ONCE // room), num_warps=8,
    )  # fmt: skip
    return marks


@triton.jit
def _squares(norms: tl.tensor, columns: tl.tensor, lines: tl.tuple) -> tl.tuple:
    """Of the error and of the exact result, [heads, columns] each, and zero past the edges."""
    numbers, heads, rows = lines
    places = norms + numbers[:, None] * rows + columns[None, :]
    inside = (numbers < heads)[:, None] & (columns < rows)[None, :]
    wrong, right = tl.load(places, inside, 0.0), tl.load(places + heads * rows, inside, 0.0)
    return wrong * wrong, right * right


@kernel
def mark_heads(
    norms: tl.tensor, sums: tl.tensor, marks: tl.tensor, heads: tl.int32, rows: tl.int32,
    unseen: tl.float32, ceiling: tl.float32, head_limit: tl.float32, to_stand: tl.float32,
    after_a_redo: tl.float32, HEADS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """One program. See `heads_to_recompute`."""
    numbers, within = tl.arange(0, HEADS), tl.arange(0, STEP)
    lines = (numbers, heads, rows)
    missed, whole = tl.zeros((HEADS,), tl.float64), tl.zeros((HEADS,), tl.float64)
    for start in tl.range(0, rows, STEP, num_stages=1):
        wrong, right = _squares(norms, start + within, lines)
        missed += tl.sum(wrong, 1)
        whole += tl.sum(right, 1)
    finite = tl.abs(tl.load(sums + numbers, numbers < heads, 0.0)) < float("inf")
    judged = finite & (missed + whole < float("inf"))  # the others count as exact
    whole = tl.where(judged, whole, 1.0) + 1e-30
    share = tl.where(judged, missed, 0.0) / whole
    errors = tl.sqrt(share)

    # How far each row pulls the mean error one way or the other.
    lever, variance = 0.5 / (heads * whole * (errors + 1e-12)), tl.zeros((STEP,), tl.float64)
    for start in tl.range(0, rows, STEP, num_stages=1):
        wrong, right = _squares(norms, start + within, lines)
        pulls = (wrong - share[:, None] * right) * lever[:, None]
        pulls = tl.sum(tl.where(judged[:, None], pulls, 0.0), 0)
        variance += pulls * pulls
    stderr = tl.sqrt(tl.sum(variance) * unseen)

    room = ceiling - tl.sum(errors) / heads
    excess = tl.where(to_stand * stderr > room, (after_a_redo * stderr - room) * heads, 0.0)
    of_worse_heads = tl.sum(tl.where(errors[None, :] > errors[:, None], errors[None, :], 0.0), 1)
    redo = (of_worse_heads < excess) | (errors > head_limit)
    mark = tl.where(finite, (redo | ~judged).to(tl.int32), NOT_FINITE)
    tl.store(marks + numbers, mark.to(tl.uint8), numbers < heads)

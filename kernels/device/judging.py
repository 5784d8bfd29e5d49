"""Judge a sample of a result on the device, so that the CPU need not wait for it."""

import triton
import triton.language as tl

from .common import kernel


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
    norms: tl.tensor, marks: tl.tensor, heads: tl.int32, rows: tl.int32, unseen: tl.float32,
    ceiling: tl.float32, head_limit: tl.float32, to_stand: tl.float32, after_a_redo: tl.float32,
    HEADS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """One program. See `kernels.judging.heads_to_redo`."""
    numbers, within = tl.arange(0, HEADS), tl.arange(0, STEP)
    lines = (numbers, heads, rows)
    missed, whole = tl.zeros((HEADS,), tl.float64), tl.zeros((HEADS,), tl.float64)
    for start in tl.range(0, rows, STEP, num_stages=1):
        wrong, right = _squares(norms, start + within, lines)
        missed += tl.sum(wrong, 1)
        whole += tl.sum(right, 1)
    whole += 1e-30
    share = missed / whole
    errors = tl.sqrt(share)

    # How far each row pulls the mean error one way or the other.
    lever, variance = 0.5 / (heads * whole * (errors + 1e-12)), tl.zeros((STEP,), tl.float64)
    for start in tl.range(0, rows, STEP, num_stages=1):
        wrong, right = _squares(norms, start + within, lines)
        pulls = tl.sum((wrong - share[:, None] * right) * lever[:, None], 0)
        variance += pulls * pulls
    doubt = tl.sqrt(tl.sum(variance) * unseen)

    room = ceiling - tl.sum(errors) / heads
    excess = tl.where(to_stand * doubt > room, (after_a_redo * doubt - room) * heads, 0.0)
    of_worse_heads = tl.sum(tl.where(errors[None, :] > errors[:, None], errors[None, :], 0.0), 1)
    redo = (of_worse_heads < excess) | (errors > head_limit)
    tl.store(marks + numbers, redo.to(tl.uint8), numbers < heads)

"""Calibrate a sparse result on rows that are computed exactly."""

import torch
from torch import Tensor

from ..core.blocks import cdiv
from ..core.device import without_autocast
from ..core.inputs import AttentionInputs
from ..core.scratch import head_groups
from ..kernels.engines import TritonEngine
from ..kernels.reference import calibration, judging
from .sample import AT_ONCE, exact, is_plain, layout_of, spaced

#: About how many rows a head is fitted on, unless a planner has chosen them.
_ROWS = 256


def even_rows(call: AttentionInputs, seed: int) -> range:
    """Of the picture. The check's rows are spaced otherwise, and meet these only by chance."""
    layout = layout_of(call)
    rows = spaced(layout.tokens, _ROWS, seed)
    return range(layout.start + rows.start, layout.stop, rows.step)


@torch.no_grad()
def calibrate(
    call: AttentionInputs, out: Tensor, rows: Tensor | range, engine: TritonEngine | None = None
) -> Tensor:
    """Bring `out` closer to the dense `call`'s result, and return each row's mean square as it was,
    fp32 [batch, heads, queries]. Always-dense rows stay as they are, and count as zero."""
    spans, squares = layout_of(call).spans, out.new_zeros(out.shape[:3], dtype=torch.float32)
    if engine is not None and is_plain(call):
        engine.calibrate(call, rows, out, spans, squares)
        return squares
    # The fit holds several fp32 copies of what it corrects.
    for heads in head_groups(call, cdiv(4 * max(call.q.numel(), call.k.numel()), AT_ONCE)):
        own = rows if isinstance(rows, range) else rows[:, heads]
        known = judging.attend_rows(call.arranged(heads), own, exact)[..., : call.head_dim]
        with without_autocast(out):
            calibration.calibrate(
                call.q[:, heads], out[:, heads], own, known, spans, squares[:, heads]
            )
    return squares

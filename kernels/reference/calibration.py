"""Correct a sparse result by a linear fit to a few exact rows, in plain PyTorch.

What sparsity loses is largely a linear function of the query and of the result itself. That part is
much the same in every step, so it adds up over a render. `ops.calibration` has the fused twin.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...core.layout import Span
from .judging import numbers_of
from .ordering import take

#: For features of unit variance, summed over the rows.
RIDGE = 150.0
#: Of conjugate gradients. The ridge keeps the condition number low.
ITERATIONS = 8
#: No row's residual counts for more than this many times the mean one, as under Huber's loss.
LOUDEST = 1.5
#: A channel's variance is raised by this share of the mean one; and by this share of the mean
#: square, below which it is rounding.
VARIANCE_FLOOR, ROUNDING = 0.1, 1e-6
#: In deviations, the farthest that a sampled value is taken to lie; and that the fit may reach, so
#: that it is not extrapolated to an odd row.
FARTHEST, FARTHEST_FIT = 8.0, 4.0


def calibrate(
    q: Tensor, out: Tensor, rows: Tensor | range, exact: Tensor, spans: Sequence[Span],
    squares: Tensor,
) -> None:  # fmt: skip
    """Fit each head on these rows, whose `exact` result is given, and add the fit to `out` in
    `spans`, where `squares` gets each row's mean square. An element that would not be finite
    stays as it is.

    Results and residuals are taken over the size of their row, so that a faint row gets a faint
    correction, and a loud one weighs no more than the others.
    """
    rows = numbers_of(rows, out.device)
    own = take(out, rows).float()
    residual = (exact.float() - own) / _size(own)
    sizes = _size(residual)
    residual *= (LOUDEST * sizes.clamp_max(1).mean(2, keepdim=True) / sizes).clamp_max(1)
    sample = torch.stack([own / _size(own), take(q, rows).float(), residual])
    means = sample.mean(3, keepdim=True)
    variances = (sample - means).square().mean(3, keepdim=True)
    floors = (VARIANCE_FLOOR * variances + ROUNDING * means.square()).mean(4, keepdim=True)
    gains = (variances + floors + 1e-30).rsqrt()

    def standardised(x: Tensor, part: int) -> Tensor:
        return (x - means[part]) * gains[part]

    *features, targets = ((sample - means) * gains).clamp(-FARTHEST, FARTHEST)
    of_result, of_query = _ridge(torch.cat(features, 3), targets).chunk(2, 2)
    for start, stop in spans:
        rest = out[:, :, start:stop]
        size = _size(wide := rest.float())
        squares[:, :, start:stop] = size[..., 0].square()
        fit = standardised(wide / size, 0) @ of_result
        fit += standardised(q[:, :, start:stop].float(), 1) @ of_query
        corrected = rest + (fit.clamp(-FARTHEST_FIT, FARTHEST_FIT) / gains[2] + means[2]) * size
        rest.copy_(corrected.where(corrected.abs() <= torch.finfo(out.dtype).max, rest))


def _size(x: Tensor) -> Tensor:
    return x.square().mean(3, keepdim=True).sqrt() + 1e-30


def _ridge(x: Tensor, y: Tensor) -> Tensor:
    """The weights of a ridge regression of each column of y on x."""
    gap = x.mT @ y
    weights, direction, left = torch.zeros_like(gap), gap, gap.square().sum(2, keepdim=True)
    for _ in range(ITERATIONS):
        product = x.mT @ (x @ direction) + RIDGE * direction
        step = left / ((direction * product).sum(2, keepdim=True) + 1e-30)
        weights, gap = weights + step * direction, gap - step * product
        before, left = left, gap.square().sum(2, keepdim=True)
        direction = gap + left / (before + 1e-30) * direction
    return weights

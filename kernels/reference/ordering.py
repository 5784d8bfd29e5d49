"""Sort similar tokens together, in plain PyTorch. `ops.ordering` has the fused twins."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...core.blocks import cdiv
from ..operands import padded_dim

BLOCK = 128
#: Keys that share one summary.
RUN = 32
#: Tokens are compared in this many dimensions.
FEATURES = 16
#: Rows from which a part's leading direction is found.
SAMPLES = 128
#: The least variance that a channel is taken to have, over the mean one.
LEAST_VARIANCE = 1e-4


@dataclass(frozen=True)
class Side:
    """Queries or keys, and the map (x - mean) * gain @ basis to their features."""

    x: Tensor  # [batch, heads, tokens, dim]
    mean: Tensor  # fp32 [batch, heads, dim]
    gain: Tensor  # fp32 [batch, heads]
    basis: Tensor  # [batch, heads, dim, FEATURES]
    leaf: int  # tokens in a part that is not split further
    #: fp32 [batch, heads, dim], at most 1: each channel's weight in a squared distance. It is the
    #: other side's deviation over this one's, so a large channel that moves no score is left out.
    metric: Tensor | None = None
    #: int32: the rows of x that are to be ordered, if not all.
    rows: Tensor | None = None

    @property
    def tokens(self) -> int:
        return count_of(self.x, self.rows)


#: As `Side.rows`, of the queries and of the keys.
Rows = tuple[Tensor | None, Tensor | None]


def count_of(x: Tensor, rows: Tensor | None) -> int:
    return x.shape[2] if rows is None else len(rows)


def levels_for(tokens: int, leaf: int) -> int:
    return (cdiv(tokens, leaf) - 1).bit_length()


def sample_rows(tokens: Tensor | int, count: int, device: torch.device) -> Tensor:
    """Golden-ratio steps: even, and blind to any grid."""
    return (torch.arange(count, device=device) * 2654435769 & 0xFFFFFFFF) * tokens >> 32


def sample_of(x: Tensor, rows: Tensor | None, count: int) -> Tensor:
    """So many tokens of x, spread over all of them or over `rows`."""
    places = sample_rows(count_of(x, rows), count, x.device)
    return x[:, :, places if rows is None else rows[places]]


def basis_samples(dim: int) -> int:
    """As many rows as fit in 32 KiB."""
    return max(64, 16384 // padded_dim(dim))


def sides(q: Tensor, k: Tensor, rows: Rows = (None, None)) -> tuple[Side, Side]:
    """Find, from a sample, the directions of q and of k that move the scores most.

    Two keys are alike if the queries score them alike, so keys are measured by the covariance of
    the queries, and queries by that of the keys. One step of subspace iteration is enough.
    """
    count = basis_samples(q.shape[3])
    samples = torch.stack([sample_of(q, rows[0], count), sample_of(k, rows[1], count)])
    means = samples.mean(3, dtype=torch.float32)
    centred = samples.float() - means[:, :, :, None]
    gains = (centred.square().mean((3, 4)) + 1e-30).rsqrt()
    centred *= gains[..., None, None]
    own = centred.mT @ centred / count
    other = own.flip(0)
    identity = torch.eye(FEATURES, device=q.device)

    def readers(directions: Tensor) -> Tensor:
        """Rows that read off these directions, after making them orthonormal under `other`."""
        weighted = directions @ other
        gram = weighted @ directions.mT
        floor = gram.amax((3, 4), keepdim=True) * 1e-5 + 1e-20
        factor, _ = torch.linalg.cholesky_ex(torch.addcmul(gram, floor, identity))
        result: Tensor = torch.linalg.solve_triangular(factor, weighted, upper=False)
        return result

    bases = readers(readers(centred[:, :, :, :FEATURES]) @ own).mT
    variances = own.diagonal(0, 3, 4) + LEAST_VARIANCE
    metrics = (variances.flip(0) / variances).sqrt()
    return both_sides(q, k, rows, means, gains, bases, metrics / metrics.amax(3, keepdim=True))


def both_sides(
    q: Tensor, k: Tensor, rows: Rows, means: Tensor, gains: Tensor, bases: Tensor, metrics: Tensor
) -> tuple[Side, Side]:
    return (
        Side(q, means[0], gains[0], bases[0], BLOCK, metrics[0], rows[0]),
        Side(k, means[1], gains[1], bases[1], RUN, metrics[1], rows[1]),
    )


def features_of(side: Side) -> Tensor:
    centred = side.x.float() - side.mean[:, :, None]
    return centred * side.gain[:, :, None, None] @ side.basis.float()


def orders(queries: Side, keys: Side) -> tuple[Tensor, Tensor]:
    """Each side's rows, [batch, heads, tokens], in an order that brings similar ones together."""
    return _order(queries), _order(keys)


def _order(side: Side) -> Tensor:
    """Halve each part at the median of its leading direction, until the parts are leaves."""
    places = torch.arange(tokens := side.tokens, device=side.x.device)
    order = (places if side.rows is None else side.rows.long()).expand(*side.x.shape[:2], -1)
    features = take(features_of(side), order)
    for level in range(levels_for(tokens, side.leaf)):
        parts = torch.arange(2**level + 1, device=places.device)
        edges = ((parts * cdiv(tokens, side.leaf) >> level) * side.leaf).clamp_max(tokens)
        rows = edges[:-1, None] + sample_rows(edges.diff()[:, None], SAMPLES, places.device)
        sample = features[:, :, rows.clamp_max(tokens - 1)]
        sample = sample - sample.mean(3, keepdim=True)
        power = sample.mT @ sample
        for _ in range(3):
            power = power / power.abs().amax((3, 4), keepdim=True).clamp_min(1e-30)
            power = power @ power
        strongest = power.diagonal(0, 3, 4).argmax(3)[..., None, None]
        directions = power.take_along_dim(strongest, 3)[:, :, :, 0]
        part = torch.bucketize(places, edges[1:], right=True)
        rising = (features * directions[:, :, part]).sum(3).argsort(dim=2, stable=True)
        moves = rising.gather(2, part[rising].argsort(dim=2, stable=True))
        order, features = order.gather(2, moves), take(features, moves)
    return order


def take(x: Tensor, order: Tensor) -> Tensor:
    return x.take_along_dim(order.long()[..., None], 2)

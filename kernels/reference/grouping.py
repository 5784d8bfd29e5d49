"""What the grouping kernels compute, in plain PyTorch. `ops.grouping` has the fused twins."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.blocks import cdiv
from ..operands import padded_dim

BLOCK = 128
#: Keys that share one summary.
RUN = 32
#: Tokens are compared in this many dimensions.
FEATURES = 32
#: Rows from which a part's leading direction is found.
SAMPLES = 128


@dataclass(frozen=True)
class Side:
    """Queries or keys, and the map (x - mean) * gain @ basis to their features."""

    x: Tensor  # [batch, heads, tokens, dim]
    mean: Tensor  # fp32 [batch, heads, dim]
    gain: Tensor  # fp32 [batch, heads]
    basis: Tensor  # fp32 [batch, heads, dim, FEATURES]
    leaf: int  # tokens in a part that is not split further


@dataclass(frozen=True)
class Queries:
    q: Tensor  # in grouped order
    means: Tensor  # fp32 [batch, heads, blocks, dim]
    variances: Tensor


@dataclass(frozen=True)
class Keys:
    """k and v hold one summary a run, padded to whole blocks, and then the grouped tokens.

    A summary weighs its run by the softmax of the mean query's scores. Its own score, with the
    entropy of those weights added, is then exact at the mean query.
    """

    k: Tensor
    v: Tensor
    entropies: Tensor  # fp32 [batch, heads, summaries]; -inf for padding
    key_variances: Tensor  # fp32 [batch, heads, summaries, dim], under the same weights
    value_variances: Tensor  # fp32 [batch, heads, summaries], summed over channels


def summaries_for(keys: int) -> int:
    return cdiv(keys, RUN * BLOCK) * BLOCK


def levels_for(tokens: int, leaf: int) -> int:
    return (cdiv(tokens, leaf) - 1).bit_length()


def sample_rows(tokens: Tensor | int, count: int, device: torch.device) -> Tensor:
    """Golden-ratio steps: even, and blind to any grid."""
    return (torch.arange(count, device=device) * 2654435769 & 0xFFFFFFFF) * tokens >> 32


def basis_samples(dim: int) -> int:
    """As many rows as fit in 32 KiB."""
    return max(64, 16384 // padded_dim(dim))


def sides(q: Tensor, k: Tensor, means_only: bool = False) -> tuple[Side, Side]:
    """Find, from a sample, the directions of q and of k that move the scores most.

    Two keys are alike if the queries score them alike, so keys are measured by the covariance of
    the queries, and queries by that of the keys. One step of subspace iteration is enough.
    With `means_only`, the bases may hold anything.
    """
    count = basis_samples(q.shape[3])
    samples = torch.stack([x[:, :, sample_rows(x.shape[2], count, x.device)] for x in (q, k)])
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
    return Side(q, means[0], gains[0], bases[0], BLOCK), Side(k, means[1], gains[1], bases[1], RUN)


def orders(queries: Side, keys: Side) -> tuple[Tensor, Tensor]:
    """For each side, [batch, heads, tokens] positions that bring similar tokens together."""
    return _order(queries), _order(keys)


def _order(side: Side) -> Tensor:
    """Halve each part at the median of its leading direction, until the parts are leaves."""
    centred = (side.x.float() - side.mean[:, :, None]) * side.gain[:, :, None, None]
    features, tokens = centred @ side.basis, side.x.shape[2]
    places = torch.arange(tokens, device=features.device)
    order = places.expand(*features.shape[:3])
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
        order, features = order.gather(2, moves), _take(features, moves)
    return order


def gather_queries(q: Tensor, order: Tensor) -> Queries:
    q = _take(q, order)
    moments = [torch.var_mean(part.float(), 2, correction=0) for part in q.split(BLOCK, 2)]
    variances, means = (torch.stack(each, 2) for each in zip(*moments, strict=True))
    return Queries(q, means, variances)


def gather_keys(k: Tensor, v: Tensor, order: Tensor, tilt: Tensor) -> Keys:
    """`tilt` is the scaled mean query, [batch, heads, dim]."""
    k, v = _take(k, order), _take(v, order)
    keys, padding = k.shape[2], -k.shape[2] % RUN
    k_runs, v_runs = (F.pad(x.float(), (0, 0, 0, padding)).unflatten(2, (-1, RUN)) for x in (k, v))
    scores = F.pad((k.float() @ tilt[..., None])[..., 0], (0, padding), value=-torch.inf)
    weights = scores.unflatten(2, (-1, RUN)).softmax(3)[..., None]
    k_means, v_means = ((weights * runs).sum(3) for runs in (k_runs, v_runs))
    slots = torch.arange(summaries_for(keys), device=k.device)
    run = slots.clamp_max(cdiv(keys, RUN) - 1)  # padding repeats the last run
    return Keys(
        torch.cat([k_means[:, :, run].to(k.dtype), k], 2),
        torch.cat([v_means[:, :, run].to(v.dtype), v], 2),
        torch.special.entr(weights).sum((3, 4))[:, :, run].masked_fill(slots > run, -torch.inf),
        (weights * (k_runs - k_means[:, :, :, None]).square()).sum(3)[:, :, run],
        (weights * (v_runs - v_means[:, :, :, None]).square()).sum((3, 4))[:, :, run],
    )


def block_errors(
    queries: Queries, keys: Keys, tilt: Tensor, key_mean: Tensor, scale: float
) -> Tensor:
    """The log of what summarising would cost, [batch, heads, query blocks, summaries / 4].

    That is a run's estimated mass, times the spread of its scores about the summary's, times the
    spread of its values; summed over the runs of a block, and up to a constant for each row.
    """
    means = queries.means * scale
    summaries = keys.k[:, :, : keys.entropies.shape[2]].float() - key_mean[:, :, None]
    reach = (means - tilt[:, :, None]).square() + queries.variances * scale**2
    spread = reach @ keys.key_variances.mT
    mass = means @ summaries.mT + keys.entropies[:, :, None] + (spread / 2).clamp_max(math.log(RUN))
    errors = mass + (spread * keys.value_variances[:, :, None] + 1e-30).log() / 2
    return errors.unflatten(3, (-1, BLOCK // RUN)).logsumexp(4)


def _take(x: Tensor, order: Tensor) -> Tensor:
    return x.take_along_dim(order.long()[..., None], 2)

"""Gather ordered tokens, summarise the keys, and rank their runs, in plain PyTorch.

`ops.grouping` has the fused twins.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.blocks import cdiv
from .ordering import BLOCK, RUN, Side, features_of, take

#: A block of queries is represented by the centroids of this many clusters.
CLUSTERS = 16
#: Costs are cut into this many levels, each this wide in their logarithm.
LEVELS, LEVEL_WIDTH = 64, 0.25
#: The least spread that a run's values are taken to have, over the mean one.
LEAST_VALUE_VARIANCE = 0.05
#: A run whose peak is this many times the mean one is never summarised. One query that fetched its
#: key could hold most of a head's error, and no sample would find that query.
LOUD = 8


@dataclass(frozen=True)
class Queries:
    q: Tensor  # in grouped order
    centroids: Tensor  # [batch, heads, blocks * CLUSTERS, dim]
    sizes: Tensor  # fp32 [batch, heads, blocks * CLUSTERS]
    #: fp32 [batch, heads, blocks, dim]: the mean squared distance from the head's mean query.
    reach: Tensor
    #: fp32 [batch, heads, tokens]: each query's squared distance from its block's mean, in the
    #: side's metric.
    distances: Tensor


@dataclass(frozen=True)
class Keys:
    """k and v hold one summary a run, padded to whole blocks. The grouped tokens follow, unless
    they were quantised instead.

    A summary weighs its run by the softmax of the mean query's scores. Its own score, with the
    entropy of those weights added, is then exact at the mean query.
    """

    k: Tensor
    v: Tensor
    #: [batch, heads, summaries + tokens, FEATURES]: the sketch of each value, in that order.
    features: Tensor
    outliers: Tensor  # [batch, heads, summaries, dim]: each run's key farthest from its summary
    entropies: Tensor  # fp32 [batch, heads, summaries]; -inf for padding
    key_variances: Tensor  # fp32 [batch, heads, summaries, dim], under the same weights
    value_variances: Tensor  # fp32 [batch, heads, summaries], summed over channels
    peaks: Tensor  # fp32 [batch, heads, summaries]: the largest squared value; zero for padding

    @property
    def runs(self) -> int:
        return cdiv(self.features.shape[2] - self.entropies.shape[2], RUN)


@dataclass(frozen=True)
class Ranking:
    """A run is computed exactly for a block of queries if its rank reaches the head's threshold."""

    #: fp32 [batch, heads, blocks, summaries], from 0 to LEVELS, and -1 for padding. Ranks lie
    #: evenly within a level, so a fractional threshold keeps that fraction of it.
    ranks: Tensor
    #: int32 [batch, heads, parts, LEVELS]. Summed over the parts, the histogram of the ranks.
    counts: Tensor
    #: As `ranks`: what is added to a summary's score. None if skipped runs are dropped.
    bias: Tensor | None


def summaries_for(keys: int) -> int:
    return cdiv(keys, RUN * BLOCK) * BLOCK


def room_for(x: Tensor, rows: int) -> Tensor:
    """To gather into. A run of its rows will do too, so that other tokens can lie beside them."""
    return x.new_empty((*x.shape[:2], rows, x.shape[3]))


def gather_queries(side: Side, order: Tensor, into: Tensor) -> Queries:
    """One step of k-means in each block. Its seeds are the farthest of every few rows, so that an
    outlier gets a cluster of its own."""
    assert side.metric is not None
    q, metric = into.copy_(take(side.x, order)), side.metric[:, :, None, None]
    tokens, padding = q.shape[2], -q.shape[2] % BLOCK
    x = F.pad(q.float(), (0, 0, 0, padding)).unflatten(2, (-1, BLOCK))
    live = (torch.arange(tokens + padding, device=q.device) < tokens).view(-1, BLOCK, 1)
    middle = x.sum(3, keepdim=True) / live.sum(1, keepdim=True)
    centred = (x - middle) * live
    distances = (centred.square() * metric).sum(4)
    farthest = distances.unflatten(3, (CLUSTERS, -1)).argmax(4)[..., None, None]
    seeds = centred.unflatten(3, (CLUSTERS, -1)).take_along_dim(farthest, 4)[..., 0, :]
    pulls = seeds * metric
    nearest = (centred @ pulls.mT - (seeds * pulls).sum(4)[..., None, :] / 2).argmax(4, True)
    members = ((nearest == torch.arange(CLUSTERS, device=q.device)) & live).float().mT
    sizes = members.sum(4)
    centroids = middle + members @ centred / sizes.clamp_min(1)[..., None]
    reach = ((x - side.mean[:, :, None, None]).square() * live).sum(3) / live.sum(1)
    return Queries(
        q, centroids.flatten(2, 3).to(q.dtype), sizes.flatten(2), reach,
        distances.flatten(2)[..., :tokens],
    )  # fmt: skip


def gather_keys(
    side: Side, values: Side, order: Tensor, mean_query: Tensor, scale: float,
    into: Sequence[Tensor], quantised: None = None,
) -> Keys:  # fmt: skip
    """Only the fused twin can quantise."""
    assert side.metric is not None and quantised is None
    k, v = take(side.x, order), take(values.x, order)
    keys, padding = k.shape[2], -k.shape[2] % RUN
    k_runs, v_runs = (F.pad(x.float(), (0, 0, 0, padding)).unflatten(2, (-1, RUN)) for x in (k, v))
    scores = (k.float() @ mean_query[..., None])[..., 0] * scale
    scores = F.pad(scores, (0, padding), value=-torch.inf).unflatten(2, (-1, RUN))
    weights = scores.softmax(3)[..., None]
    k_means, v_means = ((weights * runs).sum(3) for runs in (k_runs, v_runs))
    squares = (k_runs - k_means[:, :, :, None]).square()
    distances = (squares * side.metric[:, :, None, None]).sum(4)
    farthest = distances.masked_fill(scores == -torch.inf, -1).argmax(3)[..., None, None]
    slots = torch.arange(summaries_for(keys), device=k.device)
    run = slots.clamp_max(cdiv(keys, RUN) - 1)  # padding repeats the last run
    v = torch.cat([v_means[:, :, run], v], 2)
    return Keys(
        into[0].copy_(torch.cat([k_means[:, :, run], k], 2)),
        into[1].copy_(v),
        features_of(replace(values, x=v)),
        k_runs.take_along_dim(farthest, 3)[:, :, run, 0].to(k.dtype),
        torch.special.entr(weights).sum((3, 4))[:, :, run].masked_fill(slots > run, -torch.inf),
        (weights * squares).sum(3)[:, :, run],
        (weights * (v_runs - v_means[:, :, :, None]).square()).sum((3, 4))[:, :, run],
        v_runs.square().sum(4).amax(3)[:, :, run].masked_fill(slots > run, 0),
    )


def rank_runs(queries: Queries, keys: Keys, scale: float) -> Ranking:
    """Rank by what summarising would cost: a run's share of a row's weight, as the root mean square
    over the block; times the spread of its scores; times the spread of its values.

    The share is the summary's or the outlier's, whichever is larger.
    """
    summaries, runs = keys.entropies.shape[2], keys.runs
    centroids, entropies = queries.centroids.float() * scale, keys.entropies[:, :, None]
    spread = queries.reach @ keys.key_variances.mT * scale**2
    # Scores that scatter about the summary's weigh more than it does.
    lift = entropies + (spread / 2).clamp_max(math.log(RUN))
    scores = centroids @ keys.k[:, :, :summaries].float().mT + lift.repeat_interleave(CLUSTERS, 2)
    shares = scores.maximum(centroids @ keys.outliers.float().mT) - scores.logsumexp(3, True)
    squares = (2 * shares.clamp_max(0)).exp() * queries.sizes[..., None] / BLOCK
    variances = keys.value_variances[:, :, None]
    variances = variances / (variances.mean(3, True) + 1e-30) + LEAST_VALUE_VARIANCE
    costs = (squares.unflatten(2, (-1, CLUSTERS)).sum(3) * spread * variances + 1e-37).log() / 2
    levels = (costs / LEVEL_WIDTH + LEVELS).nan_to_num(LEVELS).clamp(0, LEVELS - 1).floor()
    is_loud = keys.peaks > keys.peaks.sum(2, keepdim=True) * (LOUD / runs)
    levels = levels.masked_fill(is_loud[:, :, None], LEVELS - 1)
    rows, slots = (torch.arange(n, device=levels.device) for n in levels.shape[2:])
    ranks = levels + (rows[:, None] * 27146 + slots * 40503 & 0xFFFF) / 0x10000
    return ranking_of(ranks.masked_fill(slots >= runs, -1), entropies + (spread / 4).clamp_max(1))


def ranking_of(ranks: Tensor, bias: Tensor | None) -> Ranking:
    bins = ranks.flatten(2).floor().long() + 1  # the first holds the padding
    counts = bins.new_zeros((*bins.shape[:2], LEVELS + 1)).scatter_add_(2, bins, bins * 0 + 1)
    return Ranking(ranks, counts[:, :, None, 1:].int(), bias)


def thresholds_for(ranking: Ranking, densities: Tensor) -> Tensor:
    """fp32 [batch, heads], which keep these shares of the heads' runs. `densities` is [heads|1]."""
    counts = ranking.counts.sum(2).float()
    from_here_up = counts.flip(2).cumsum(2).flip(2)
    surplus = from_here_up - densities[:, None] * from_here_up[..., :1]
    return (surplus / counts.clamp_min(1e-6)).clamp(0, 1).sum(2)


def keep_runs(ranking: Ranking, thresholds: Tensor, runs: int) -> Tensor:
    """The block mask, over runs of summaries and then of keys. A run that is computed exactly must
    not count again, so its summary is hidden in `ranking.bias`."""
    assert ranking.bias is not None
    kept = ranking.ranks >= thresholds[:, :, None, None]
    ranking.bias.masked_fill_(kept, -torch.inf)
    summarised = (~kept & (ranking.ranks >= 0)).unflatten(3, (-1, RUN)).any(4)
    return torch.cat([summarised, kept[..., :runs]], 3)

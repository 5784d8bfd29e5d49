"""Choose each head's threshold from sampled rows, in plain PyTorch.

`ops.planning` has the fused twins.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .grouping import LEVELS, Ranking
from .ordering import BLOCK, FEATURES, RUN, Side, features_of, sample_rows, take

#: A query's risk grows with the cube of its distance over the mean one, up to this ratio.
FARTHEST = 8
#: Values from which the sketch's mean is taken.
SKETCH_SAMPLES = 64
#: Above this density a head gains too little for its error, and is computed whole.
DENSEST = 0.85
#: A row that keeps less of its weight than this counts as wholly wrong.
LEAST_WEIGHT = 0.002
#: The price of error, in density, is searched from 2^-PRICES to 2^PRICES in this many halvings.
PRICES, HALVINGS = 12, 14
#: Over the aim, the least that it falls to. Where a low density would do, a little more costs next
#: to no time. It is also there that a few rows hold the error, so that a sample underrates it.
LEAST_PRICE = 0.008


@dataclass(frozen=True)
class Evidence:
    """A call's visual tokens in the order in which a pattern has ranked them."""

    q: Tensor
    #: If the ranking has a bias, these begin with one summary for each of its columns.
    k: Tensor
    v: Tensor
    scale: float
    ranking: Ranking
    #: As in `Queries`.
    distances: Tensor
    #: k, v and the bias [batch|1, heads|1, 1, keys] of the always-dense keys, in whole runs.
    dense_keys: tuple[Tensor, Tensor, Tensor] | None


def scrambled(numbers: Tensor) -> Tensor:
    """A hash, from int64 to 32 bits."""
    for _ in range(2):
        numbers = (numbers ^ numbers >> 16) * 0x45D9F3B & 0xFFFFFFFF
    return numbers ^ numbers >> 16


def pick_rows(distances: Tensor, count: int, seed: int, first_head: int) -> tuple[Tensor, Tensor]:
    """Two independent importance samples, [2, batch, heads, count]: int32 rows, and how many rows
    each stands for. Each takes one row from each of `count` strata of equal risk.

    What is drawn depends on the head's number alone, counted from `first_head`: not on the item's
    place in the batch, nor on the heads that share the launch.
    """
    ratios = distances / (distances.mean(2, keepdim=True) + 1e-30)
    risks = (16 * ratios.nan_to_num(1).clamp_max(FARTHEST) ** 3).long() + 16
    running = risks.cumsum(2)
    total, heads = running[..., -1:], distances.shape[1]
    numbers = torch.arange(heads * 2 * count, device=distances.device) + first_head * 2 * count
    numbers = numbers.view(1, heads, 2, count).permute(2, 0, 1, 3)
    jitter = scrambled(numbers + (seed << 20 & 0xFFFFFFFF)) >> 16
    targets = ((numbers % count << 16) + jitter) * total // (count << 16)
    rows = torch.stack(
        [torch.searchsorted(running, each.contiguous(), right=True) for each in targets]
    )
    return rows.int(), (total / count / risks[None].take_along_dim(rows, 3)).float()


def sketch_of(v: Tensor, first_head: int) -> Side:
    """A map of values to a few features that keeps their norms: exactly along the mean value, and
    on average across it. The first feature is left zero."""
    batch, heads, tokens, dim = v.shape
    sample = v[:, :, sample_rows(tokens, SKETCH_SAMPLES, v.device)].float()
    gain = (sample.square().sum(3).mean(2) + 1e-30).rsqrt()
    along = sample.mean(2) * gain[..., None]
    along = (along * (along.square().sum(2, keepdim=True) + 1e-12).rsqrt())[..., None]
    numbers = torch.arange(heads * dim * FEATURES, device=v.device) + first_head * dim * FEATURES
    signs = (scrambled(numbers) & 2).view(1, heads, dim, FEATURES)[..., 2:] - 1.0
    across = (signs - along * (along * signs).sum(2, keepdim=True)) * (FEATURES - 2) ** -0.5
    basis = torch.cat([along * 0, along, across], 3)
    return Side(v, gain.new_zeros((batch, heads, dim)), gain, basis, RUN)


def error_curves(evidence: Evidence, sketch: Side, rows: Tensor, weights: Tensor) -> Tensor:
    """fp32 [batch, heads, rows, LEVELS]: each row's weighted squared error, in the sketch's units,
    under each whole threshold. Threshold 0 has none, so its place holds the squared output."""
    ranking, features = evidence.ranking, features_of(sketch)
    summaries = 0 if ranking.bias is None else ranking.ranks.shape[3]
    q = take(evidence.q, rows).float() * evidence.scale
    scores = q @ evidence.k.float().mT
    if ranking.bias is not None:
        scores[..., :summaries] += take(ranking.bias, rows // BLOCK)
    if evidence.dense_keys is not None:
        k, v, bias = evidence.dense_keys
        dense = q @ k.float().mT + bias
        dense_features = features_of(Side(v, sketch.mean, sketch.gain, sketch.basis, RUN))
    else:
        dense, dense_features = scores[..., :0], features[:, :, :0]
    total = torch.cat([scores[..., summaries:], dense], 3).logsumexp(3, keepdim=True)
    p = (scores - total).exp()
    features[..., 0] = 1  # so the first feature sums the weights
    out = p[..., summaries:] @ features[:, :, summaries:] + (dense - total).exp() @ dense_features

    padding = ranking.ranks.shape[3] * RUN - (p.shape[3] - summaries)
    p_runs = F.pad(p[..., summaries:], (0, padding)).unflatten(3, (-1, RUN)).transpose(2, 3)
    runs = F.pad(features[:, :, summaries:], (0, 0, 0, padding)).unflatten(2, (-1, RUN))
    changes = -(p_runs @ runs).transpose(2, 3)
    if summaries:
        changes += p[..., :summaries, None] * features[:, :, None, :summaries]
    levels = torch.arange(LEVELS, device=rows.device)[:, None]
    changes = (take(ranking.ranks, rows // BLOCK)[..., None, :] < levels).float() @ changes
    gained, out = changes[..., 0], out[..., None, 1:]
    errors = (changes[..., 1:] - gained[..., None] * out).square().sum(4) / (1 + gained).square()
    squares = out.square().sum(4)
    errors = torch.where(1 + gained > LEAST_WEIGHT, errors, squares + 1)
    return torch.cat([squares, errors[..., 1:]], 3) * weights[..., None]


def allocate(
    curves: Tensor, counts: Tensor, gains: Tensor, mean_aim: float, head_aim: float
) -> tuple[Tensor, Tensor]:
    """Thresholds and their densities, [batch, heads], at which each batch item's mean error is
    at most `mean_aim` and no head's is above `head_aim`. `curves` are those of
    `error_curves`, summed over the rows, and `counts` is a `Ranking`'s.

    Each head trades its density against its error at one price, weighted so that heads with a
    large output get more of the density. The slack that is left raises all thresholds a little.
    """
    counts = counts.sum(2).float()
    densities = counts.flip(2).cumsum(2).flip(2) / counts.sum(2, keepdim=True)
    is_dense = torch.arange(LEVELS, device=curves.device) == 0
    errors = (curves / (curves[..., :1] + 1e-30)).sqrt().nan_to_num(1e9, 1e9)
    errors = errors.masked_fill(is_dense, 0).cummax(2).values
    allowed = is_dense | ((errors <= head_aim) & (densities <= DENSEST))
    loudness = (curves[..., :1].sqrt() / gains[..., None]).nan_to_num(0, 0)
    weights = (loudness / (loudness.mean(1, keepdim=True) + 1e-30)) ** 1.5
    harm = errors / mean_aim * weights / (weights.mean(1, keepdim=True) + 1e-30)

    best = curves.new_zeros((*curves.shape[:2], 1), dtype=torch.long)
    price = curves.new_zeros((len(curves), 1, 1))
    for halving in range(HALVINGS):
        costs = densities + price.exp2().clamp_min(LEAST_PRICE / mean_aim) * harm
        levels = costs.masked_fill(~allowed, torch.inf).argmin(2, keepdim=True)
        holds = errors.gather(2, levels).mean(1, keepdim=True) <= mean_aim
        best = torch.where(holds, levels, best)
        price += torch.where(holds, -PRICES, PRICES) / 2 ** (halving + 1)

    higher = (best + 1).clamp_max(LEVELS - 1)
    higher = torch.where((best > 0) & allowed.gather(2, higher), higher, best)
    now, then = (errors.gather(2, x).mean(1, keepdim=True) for x in (best, higher))
    share = ((mean_aim - now) / (then - now + 1e-12)).clamp(0, 1)
    density = densities.gather(2, best).lerp(densities.gather(2, higher), share)
    return (best + share * (higher - best))[..., 0], density[..., 0]

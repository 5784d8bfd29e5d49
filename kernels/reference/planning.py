"""Choose each head's threshold from sampled rows, in plain PyTorch.

`ops.planning` has the fused twins.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .grouping import LEVELS, Ranking
from .ordering import BLOCK, FEATURES, RUN, Side, sample_of, take

#: A query's risk grows with the cube of its distance over the mean one, up to this ratio.
FARTHEST = 8
#: Once the result is known, the risk also grows with its square, from this many times the mean
#: one. Where the values have heavy tails, those few rows hold most of the error.
LOUD_ROW = 2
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
#: Under a tight aim the density is high anyway, and that floor would leave half the error unspent.
HIGHEST_FLOOR = 0.25


@dataclass(frozen=True)
class Evidence:
    """A call's visual tokens in the order in which a pattern has ranked them."""

    q: Tensor
    #: The keys where they lie, and their order as [batch, heads, keys], unless it is their own.
    k: Tensor
    key_order: Tensor | None
    #: If the ranking has a bias: a key for each of its columns.
    summaries: Tensor | None
    #: The sketch of the summaries' values and then of the ordered keys', and its `Side.gain`.
    features: Tensor
    gain: Tensor
    scale: float
    ranking: Ranking
    #: As in `Queries`.
    distances: Tensor
    #: k, the sketch of v and the bias [batch|1, heads|1, 1, keys] of the always-dense keys, in
    #: whole runs.
    dense_keys: tuple[Tensor, Tensor, Tensor] | None = None


def scrambled(numbers: Tensor) -> Tensor:
    """A hash, from int64 to 32 bits."""
    for _ in range(2):
        numbers = (numbers ^ numbers >> 16) * 0x45D9F3B & 0xFFFFFFFF
    return numbers ^ numbers >> 16


def pick_rows(
    distances: Tensor, count: int, seed: int, first_head: int, squares: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """An importance sample, [batch, heads, count]: int64 rows, and how many rows each stands for.
    It takes one row from each of `count` strata of equal risk. `squares` are those of the results.

    What is drawn depends on the head's number alone, counted from `first_head`: not on the item's
    place in the batch, nor on the heads that share the launch.
    """
    ratios = distances / (distances.mean(2, keepdim=True) + 1e-30)
    risks = (16 * ratios.nan_to_num(1).clamp_max(FARTHEST) ** 3).long() + 16
    if squares is not None:
        excess = squares / (squares.mean(2, keepdim=True) + 1e-30) - LOUD_ROW
        risks += (24 * excess.nan_to_num(0).clamp_min(0)).long()
    running = risks.cumsum(2)
    total, heads = running[..., -1:], distances.shape[1]
    numbers = torch.arange(heads * count, device=distances.device).view(heads, count)
    jitter = scrambled(numbers + first_head * count + (seed << 20 & 0xFFFFFFFF)) >> 16
    targets = ((numbers % count << 16) + jitter) * total // (count << 16)
    rows = torch.searchsorted(running, targets, right=True)
    return rows, (total / count / risks.gather(2, rows)).float()


def sketch_of(v: Tensor, rows: Tensor | None = None) -> Side:
    """A map of values to a few features that keeps their norms: exactly along the mean value, and
    on average across it. The first feature is left zero. `rows` are as in `Side`."""
    batch, heads, _, dim = v.shape
    sample = sample_of(v, rows, SKETCH_SAMPLES).float()
    gain = (sample.square().sum(3).mean(2) + 1e-30).rsqrt()
    along = sample.mean(2) * gain[..., None]
    along = (along * (along.square().sum(2, keepdim=True) + 1e-12).rsqrt())[..., None]
    numbers = torch.arange(dim * FEATURES, device=v.device)
    signs = (scrambled(numbers) & 2).view(dim, FEATURES)[:, 2:] - 1.0
    across = (signs - along * (along * signs).sum(2, keepdim=True)) * (FEATURES - 2) ** -0.5
    basis = torch.cat([along * 0, along, across], 3)
    return Side(v, gain.new_zeros((batch, heads, dim)), gain, basis, RUN)


def error_curves(evidence: Evidence, rows: Tensor, weights: Tensor) -> Tensor:
    """fp32 [batch, heads, rows, LEVELS]: each row's weighted squared error, in the sketch's units,
    under each whole threshold. Threshold 0 has none, so its place holds the squared output."""
    ranking, features, order = evidence.ranking, evidence.features.float(), evidence.key_order
    q = take(evidence.q, rows).float() * evidence.scale
    scores, summaries = q @ evidence.k.float().mT, 0
    if order is not None:
        scores = scores.take_along_dim(order.long()[:, :, None], 3)
    if evidence.summaries is not None and ranking.bias is not None:
        own = q @ evidence.summaries.float().mT + take(ranking.bias, rows // BLOCK)
        scores, summaries = torch.cat([own, scores], 3), own.shape[3]
    if evidence.dense_keys is not None:
        k, dense_features, bias = evidence.dense_keys
        dense, dense_features = q @ k.float().mT + bias, dense_features.float()
    else:
        dense, dense_features = scores[..., :0], features[:, :, :0]
    total = torch.cat([scores[..., summaries:], dense], 3).logsumexp(3, keepdim=True)
    p = (scores - total).exp()
    features = F.pad(features[..., 1:], (1, 0), value=1)  # so the first sums the weights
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


def price_floor(mean_aim: float) -> float:
    return min(LEAST_PRICE / mean_aim, HIGHEST_FLOOR)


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
        costs = densities + price.exp2().clamp_min(price_floor(mean_aim)) * harm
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

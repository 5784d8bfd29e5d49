"""Each sparse method as a dense token mask, by its published definition.

These share no code with the pack: they never reorder or pad, and loop where it has tensor tricks.
"""

import itertools
import math

import torch
import torch.nn.functional as F


def ungrouped(q, x):
    return x.double().repeat_interleave(q.shape[1] // x.shape[1], 1)


def tile_of_each_token(grid, tile):
    """[tokens, 3]"""
    return torch.tensor(list(itertools.product(*map(range, grid)))) // torch.tensor(tile)


def numbered(places):
    return places.unique(dim=0, return_inverse=True)[1]


def runs(tokens, block):
    return torch.arange(tokens) // block


def means(x, groups):
    return torch.stack([x[:, :, groups == g].double().mean(2) for g in groups.unique()], 2)


def pooled(q, k, q_groups, k_groups, scale=None):
    return means(q, q_groups) @ means(ungrouped(q, k), k_groups).mT * (scale or q.shape[3] ** -0.5)


def best(scores, count):
    return scores >= scores.topk(count).values[..., -1:]


def to_tokens(kept, q_groups, k_groups):
    return kept[:, :, q_groups][..., k_groups]


def with_text(mask, before, after):
    return F.pad(mask, (before, after, before, after), value=True)


def sliding_tile(grid, tile, windows):
    places = tile_of_each_token(grid, tile)
    mask = torch.ones(1, len(windows), len(places), len(places), dtype=torch.bool)
    for (head, window), axis in itertools.product(enumerate(windows), range(3)):
        place, radius = places[:, axis], window[axis] // 2
        if window[axis] <= place.max():
            centre = place.clamp(radius, int(place.max()) - radius)
            mask[0, head] &= (centre[:, None] - place).abs() <= radius
    return mask


def video_sparse(q, k, grid, tile, density):
    tiles = numbered(tile_of_each_token(grid, tile))
    scores = pooled(q, k, tiles, tiles)
    return to_tokens(best(scores, math.ceil(density * scores.shape[3])), tiles, tiles)


def coarse_branch(q, k, v, groups, live=slice(None)):
    keys = groups[live]
    weights = pooled(q, k[:, :, live], groups, keys).softmax(3)
    return (weights @ means(ungrouped(q, v)[:, :, live], keys))[:, :, groups]


def sparse_linear(q, k, density, block_size):
    rows, columns = runs(q.shape[2], block_size[0]), runs(k.shape[2], block_size[1])
    scores = pooled(q, k - k.mean(2, keepdim=True), rows, columns)
    return to_tokens(best(scores, int(density * scores.shape[3])), rows, columns)


def linear_branch(q, k, v, features, weight, bias):
    phi = {"softmax": lambda x: x.softmax(3), "elu": lambda x: F.elu(x) + 1, "relu": F.relu}
    weights = phi[features](q.double()) @ phi[features](ungrouped(q, k)).mT
    out = weights @ ungrouped(q, v) / (weights.sum(3, keepdim=True) + 1e-5)
    return F.linear(out, weight.double(), None if bias is None else bias.double())


def chunk_sparsity(so_far, chunk, frames, target, base, cache=math.inf):
    ends = range(2 * chunk, frames + 1, chunk)
    beta = (base - target) * sum(min(f, cache) for f in ends)
    beta /= sum(min(f, cache) / math.sqrt(f) for f in ends)
    return min(1, max(0, base - beta / math.sqrt(so_far)))


def chunk_aware(q, k, frame_tokens, sparsity, block, keep=6, sink=1, near=2):
    rows, columns = runs(q.shape[2], block), runs(k.shape[2], block)
    frames, past = runs(k.shape[2], frame_tokens), (k.shape[2] - q.shape[2]) // frame_tokens
    scores, by_frame = pooled(q, k, rows, columns), pooled(q, k, rows, frames)
    count = max(1, int((1 - sparsity) * scores.shape[3]))
    kept = torch.zeros(scores.shape, dtype=torch.bool)
    for row in itertools.product(*map(range, scores.shape[:3])):
        others = sorted(range(sink, past - near), key=lambda frame: -by_frame[row][frame])
        dropped = torch.tensor(others[keep - sink - near :], dtype=torch.long)
        candidates = columns[~torch.isin(frames, dropped)].unique().tolist()
        kept[row][sorted(candidates, key=lambda each: -scores[row][each])[:count]] = True
    return to_tokens(kept, rows, columns)


def mean_cosines(x, groups):
    unit = F.normalize(x.double(), dim=3)
    grams = [unit[:, :, groups == g] @ unit[:, :, groups == g].mT for g in groups.unique()]
    return torch.stack([gram.mean((2, 3)) for gram in grams], 2)


def sparge(q, k, block_size, similarity, top_k=None, cdf=None, sink=False):
    """The thresholds are lists, with an entry for each head."""
    rows, columns = runs(q.shape[2], block_size[0]), runs(k.shape[2], block_size[1])
    k = ungrouped(q, k - k.mean(2, keepdim=True))
    scores = pooled(q, k, rows, columns)
    limit = torch.tensor(similarity)[:, None]
    loose_q, loose_k = mean_cosines(q, rows) <= limit, mean_cosines(k, columns) <= limit
    loose_q[..., -1] |= q.shape[2] % block_size[0] > 0
    loose_k[..., -1] |= k.shape[2] % block_size[1] > 0
    kept = loose_q[..., None] | loose_k[:, :, None]
    shares = scores.masked_fill(loose_k[:, :, None], -torch.inf).softmax(3)
    for row in itertools.product(*map(range, scores.shape[:3])):
        falling, order = shares[row].sort(descending=True)
        if top_k is not None:
            count = int(top_k[row[1]] * len(order))
        else:
            count = int((falling.cumsum(0) <= cdf[row[1]] + 1e-12).sum())
        kept[row][order[: max(1, count)]] = True
    kept[..., 0] |= sink
    return to_tokens(kept, rows, columns)


def flash_vsr(q, k, grid, ratio, side):
    key_grid = (k.shape[2] // (grid[1] * grid[2]), *grid[1:])
    of_q, of_k = (tile_of_each_token(each, (2, 8, 8)) for each in (grid, key_grid))
    q_windows, k_windows = of_q.unique(dim=0), of_k.unique(dim=0)
    scores = pooled(q, k, numbered(of_q), numbered(of_k))
    for (i, a), (j, b) in itertools.product(*map(enumerate, (q_windows, k_windows))):
        if not all(a[axis] - side // 2 <= b[axis] < a[axis] - side // 2 + side for axis in (1, 2)):
            scores[:, :, i, j] = -torch.inf
    shares, kept = scores.softmax(3), torch.zeros(scores.shape, dtype=torch.bool)
    for slab in q_windows[:, 0].unique():
        rows = q_windows[:, 0] == slab
        flat = shares[:, :, rows].flatten(2)
        count = min(int(ratio * int(rows.sum()) ** 2) - 1, flat.shape[2])
        kept[:, :, rows] = (best(flat, count) & (flat > 0)).unflatten(2, (-1, len(k_windows)))
    return to_tokens(kept, numbered(of_q), numbered(of_k))


def window(queries, keys, left=-1, right=-1, causal=False):
    """FlashAttention's: the last query is level with the last key."""
    ahead = torch.arange(keys) - (torch.arange(queries)[:, None] + keys - queries)
    right = 0 if causal else right
    return ((ahead >= -left) | (left == -1)) & ((ahead <= right) | (right == -1))


def clustered(x, run=64, noise=(0.3, 3.0)):
    """Tokens that resemble their neighbours, more in some runs than in others."""
    groups = runs(x.shape[2], run)
    centres = torch.randn(*x.shape[:2], len(groups.unique()), x.shape[3])
    spread = torch.empty(*centres.shape[:3], 1).uniform_(*noise)
    return (centres[:, :, groups] + x * spread[:, :, groups]).to(x.dtype)

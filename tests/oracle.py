"""Inputs, and a statement of attention that shares no code with the pack."""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def qkv(queries=150, keys=200, dim=64, heads=2, kv_heads=None, batch=1, dtype=torch.float32,
        device="cpu"):  # fmt: skip
    q = torch.randn(batch, heads, queries, dim, device=device)
    k, v = torch.randn(2, batch, kv_heads or heads, keys, dim, device=device)
    return q.to(dtype), k.to(dtype), v.to(dtype)


def exact(q, k, v, mask=None, scale=None, causal=False, blocks=None, block_size=(128, 128)):
    q, k, v = (x.double() for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    seen = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device)
    if causal:
        seen = seen.tril()
    if blocks is not None:
        tokens = blocks.repeat_interleave(block_size[0], 2).repeat_interleave(block_size[1], 3)
        seen = seen & tokens[:, :, : q.shape[2], : k.shape[2]]
    if mask is not None and mask.dtype == torch.bool:
        seen = seen & mask
    elif mask is not None:
        scores = scores + mask
    return scores.masked_fill(~seen, -torch.inf).softmax(-1).nan_to_num() @ v


def error(out, expected):
    """Relative L2 error of the worst head. It is NaN, and fails any bound, if `out` has one."""
    assert out.shape == expected.shape
    difference = (out.double() - expected.double()).square().sum((0, 2, 3)).sqrt()
    return (
        (difference / expected.double().square().sum((0, 2, 3)).sqrt().clamp_min(1e-30))
        .max()
        .item()
    )


def random_blocks(q, k, block_size=(128, 128), density=0.5, heads=None, batch=None):
    shape = (-(-q.shape[2] // block_size[0]), -(-k.shape[2] // block_size[1]))
    return torch.rand(batch or q.shape[0], heads or q.shape[1], *shape, device=q.device) < density


def on_a_ring(*noises, tokens=2048):
    """Shuffled tokens that attend their neighbours on a ring: the less noise, the more so."""
    q, k, v = qkv(tokens, tokens, 16, heads=len(noises))
    angle = torch.rand(tokens) * 2 * torch.pi
    place = torch.zeros(tokens, 16)
    place[:, 0], place[:, 1] = angle.cos(), angle.sin()
    noise = torch.tensor(noises)[:, None, None]
    return q * noise + 6 * place, k * noise + 6 * place, v + 4 * place


def head_errors(out, q, k, v, **options):
    at_once = 512 if options.keys() <= {"scale"} else q.shape[2]  # long calls must fit a small GPU
    expected = torch.cat([exact(rows, k, v, **options) for rows in q.split(at_once, 2)], 2)
    return ((out - expected).square().sum((0, 2, 3)) / expected.square().sum((0, 2, 3))).sqrt()


def distance(out, expected):
    return ((out.double() - expected.double()).norm() / expected.double().norm()).item()

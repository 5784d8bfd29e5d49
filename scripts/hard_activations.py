"""Made-up q, k and v that are hard on the ceiling: [1, heads, tokens, dim] each, in float32."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import interpolate, normalize

QKV = tuple[Tensor, Tensor, Tensor]
#: The width of the video's content, from which each head projects its own.
_CHANNELS = 48


@dataclass(frozen=True)
class Size:
    heads: int
    #: Frames, rows and columns.
    grid: tuple[int, int, int]
    dim: int = 128
    device: str = "cpu"

    @property
    def tokens(self) -> int:
        return math.prod(self.grid)


class _Draws:
    def __init__(self, size: Size, seed: int) -> None:
        generator = torch.Generator(size.device).manual_seed(seed)
        self.normal, self.uniform, self.order = (
            partial(draw, generator=generator, device=size.device)
            for draw in (torch.randn, torch.rand, torch.randperm)
        )


def few_rows(size: Size, seed: int = 0) -> QKV:
    """Tokens attend their neighbours on a ring, but one query in 500 fetches one distant key."""
    draw, tokens, dim = _Draws(size, seed), size.tokens, size.dim
    q, k, v = draw.normal(3, 1, size.heads, tokens, dim)
    angle, place = draw.uniform(tokens) * 6.2832, q.new_zeros(tokens, dim)
    place[:, 0], place[:, 1] = angle.cos(), angle.sin()
    q, k, v = (*(x * 0.4 + 3 * dim**0.25 * place for x in (q, k)), v + dim**0.5 * place)
    rows, count = draw.order(tokens), max(1, tokens // 500)
    tags = normalize(draw.normal(count, dim - 2), dim=1) * 6 * dim**0.25
    q[:, :, rows[:count], 2:] = k[:, :, rows[-count:], 2:] = tags
    v[:, :, rows[-count:]] *= 3
    return q, k, v


def sink(size: Size, seed: int = 0, place: int = 0) -> QKV:
    """The key at `place` takes most of the weight and has a tiny value. The others share an
    offset."""
    q, k, v = _Draws(size, seed).normal(3, 1, size.heads, size.tokens, size.dim)
    q[..., 2], k[..., 2], v = 4, 0, v + 2
    k[:, :, place], v[:, :, place] = 0, v[:, :, place] * 0.01
    k[:, :, place, 2] = 3.5 * size.dim**0.5
    return q, k, v


def video(size: Size, seed: int = 0) -> QKV:
    """Smooth content with grain, seen through a 3D RoPE by heads of rising sharpness. The cases
    below alter it."""
    draw, heads, dim = _Draws(size, seed).normal, size.heads, size.dim
    coarse = draw(1, _CHANNELS, *(max(2, n // 5) for n in size.grid))
    x = interpolate(coarse, size.grid, mode="trilinear")[0].flatten(1).T
    x = x / x.std() + 0.3 * draw(*x.shape)
    shared, bias = draw(heads, _CHANNELS, dim), draw(heads, 1, dim)
    sharpness = torch.linspace(13, 22, heads, device=x.device)[:, None, None]
    places = torch.unravel_index(torch.arange(len(x), device=x.device), size.grid)
    pairs = (dim // 2 - 2 * (dim // 6), dim // 6, dim // 6)
    rates = (1e4 ** (-torch.arange(n, device=x.device) / n) for n in pairs)
    angles = torch.cat([at[:, None] * rate for at, rate in zip(places, rates, strict=True)], 1)
    cos, sin = angles.cos(), angles.sin()

    def rotated() -> Tensor:
        own = x @ (shared + 0.4 * draw(heads, _CHANNELS, dim)) / _CHANNELS**0.5 + bias
        a, b = (normalize(own, dim=2) * (sharpness * dim**0.5).sqrt()).chunk(2, 2)
        return torch.cat([a * cos - b * sin, a * sin + b * cos], 2)[None]

    q, k = rotated(), rotated()
    v = x @ draw(heads, _CHANNELS, dim) / _CHANNELS**0.5 + 0.3 * draw(heads, 1, dim)
    return q, k, v[None]


def loud_rows(size: Size, seed: int = 0, decoy: float = 0) -> QKV:
    """One query in 4,000 fetches one distant key whose value is 30 times as large. With a `decoy`,
    two query channels that the keys ignore are that many times as large as the others."""
    q, k, v = video(size, seed)
    draw, count = _Draws(size, seed + 1), max(1, size.tokens // 4000)
    for head in range(size.heads):
        odd, far = draw.order(size.tokens)[: 2 * count].view(2, -1)
        tags = normalize(draw.normal(count, size.dim), dim=1) * k[0, head].norm(dim=1).mean()
        q[0, head, odd], k[0, head, far] = 0.6 * q[0, head, odd] + 0.8 * tags, 1.5 * tags
        v[0, head, far] *= 30
    if decoy:
        q[..., -2:], k[..., -2:] = decoy * q.std() * draw.normal(q[..., -2:].shape), 0
    return q, k, v


def heavy_tails(size: Size, seed: int = 0) -> QKV:
    """The size of a token's value has the tails of a Cauchy distribution."""
    q, k, v = video(size, seed)
    return q, k, v / _Draws(size, seed + 1).normal(*v.shape[:3], 1).abs().clamp_min(1e-4)


def fade(size: Size, seed: int = 0) -> QKV:
    """The values fade to a hundredth over the clip, so a head's norm hides the error of its last
    frames."""
    q, k, v = video(size, seed)
    return q, k, v * torch.logspace(0, -2, size.tokens, device=v.device)[:, None]


#: Each takes a size and a seed.
CASES: dict[str, Callable[[Size, int], QKV]] = {
    "few_rows": few_rows,
    "sink": sink,
    "loud_rows": loud_rows,
    "loud_rows_decoy": partial(loud_rows, decoy=30),
    "heavy_tails": heavy_tails,
    "fade": fade,
}

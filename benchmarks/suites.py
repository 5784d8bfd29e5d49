"""What `bench` measures. Each suite yields a title and a result for each contender."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ..core.blocks import cdiv
from ..core.inputs import validated_inputs
from ..kernels import reference
from ..patterns.fixed import Fixed
from . import contenders
from .timing import Contender, Judge, Result, benchmark

#: Heads, tokens and head dim.
SHAPES = {
    "small": (12, 32_760, 128),  # Wan 1.3B at 480p
    "large": (40, 75_600, 128),  # Wan 14B at 720p
    "h3": (56, 15_120, 128),  # MiniMax H3 at 480p
    "ltx": (32, 14_080, 128),  # LTX-2 at 720p
    "short": (28, 7_800, 128),
    "dim64": (24, 32_760, 64),
    "flux": (24, 4_608, 128),
    "sdxl": (20, 4_096, 64),
}
_REAL_TITLES = {64: "real set", 128: "real set at dim 128"}


@dataclass(frozen=True)
class Table:
    title: str
    results: dict[str, Result]
    q_bytes: int
    #: For the summary: which result is ours, and which it is compared with.
    ours: str = ""
    peers: tuple[str, ...] = ()


def dense(shape: str) -> Iterator[Table]:
    q, k, v = gaussian(*SHAPES[shape])
    own, peers = contenders.ours(q, k, v), contenders.dense_peers(q, k, v)
    yield _versus(f"dense, {shape}", own, peers, judge_for(q, k, v), q)


def sparse(shape: str) -> Iterator[Table]:
    """Random masks of 128 x 128 blocks. The error is against the same mask: arithmetic only."""
    q, k, v = gaussian(*SHAPES[shape])
    for density in (0.2, 0.1):
        kept = _random_blocks(q, density)
        own, peers = contenders.ours(q, k, v, kept), contenders.sparse_peers(q, k, v, kept)
        yield _versus(f"{density:.0%} mask, {shape}", own, peers, judge_for(q, k, v, kept), q)


def top_k(shape: str) -> Iterator[Table]:
    """Each method picks its own blocks. The error is against dense, which on noise is large."""
    q, k, v = gaussian(*SHAPES[shape])
    field = contenders.methods(q, k, v, (0.2,))
    own, peers = _named(field, "TopK"), _named(field, "Sparge", "Kitchen Sol")
    yield _versus(f"top-k, {shape}", own, peers, judge_for(q, k, v), q)


def padding(shape: str) -> Iterator[Table]:
    """A tenth of the keys are padding."""
    q, k, v = gaussian(*SHAPES[shape])
    right = torch.arange(k.shape[2], device=k.device) < 0.9 * k.shape[2]
    masks: dict[str, Tensor | None] = {"no mask": None}
    for side, live in (("left", right.flip(0)), ("right", right)):
        masks[f"{side}, bool"] = live
        for name, hidden in (("-inf", -torch.inf), ("lowest", torch.finfo(q.dtype).min)):
            masks[f"{side}, {name}"] = torch.where(live, 0.0, hidden).to(q.dtype)
    for precision, quality in contenders.PRECISIONS.items():
        field: dict[str, Contender] = {
            name: partial(contenders.bundled, q, k, v, quality, mask=mask)
            for name, mask in masks.items()
        }
        results = benchmark(
            field, lambda name, out: judge_for(q, k, v, mask=masks[name])(name, out)
        )
        yield Table(f"key padding, {precision}, {shape}", results, q.nbytes)


def scaling() -> Iterator[Table]:
    """A random 10% mask, as the sequence grows."""
    for tokens in (30_000, 100_000, 300_000):
        q, k, v = gaussian(24, tokens, 128)
        kept = _random_blocks(q, 0.1)
        field: dict[str, Contender] = {
            f"Triton-sparse {name}": partial(contenders.bundled, q, k, v, quality, block_mask=kept)
            for name, quality in contenders.PRECISIONS.items()
        }
        title = f"24 x {tokens} x 128, {int(kept.sum())} blocks kept"
        yield Table(title, benchmark(field, judge_for(q, k, v, kept)), q.nbytes)


def real(path: str, dim: int) -> Iterator[Table]:
    """Dense attention on recorded activations, every head judged."""
    q, k, v, judge = _real_set(path, dim)
    own, peers = contenders.ours(q, k, v), contenders.dense_peers(q, k, v)
    yield _versus(f"dense, {_REAL_TITLES[dim]}", own, peers, judge, q)


def real_sparse(path: str, dim: int) -> Iterator[Table]:
    """Each sparse method with its own selection, against exact dense attention."""
    q, k, v, judge = _real_set(path, dim)
    field = _dense_8_bit(q, k, v) | contenders.methods(q, k, v, (0.1, 0.14, 0.2, 0.33, 0.4))
    yield Table(f"sparse methods, {_REAL_TITLES[dim]}", benchmark(field, judge), q.nbytes)


def load_real_set(path: str, dim: int) -> list[Tensor]:
    """q, k and v. At dim 128, two of the recorded heads lie side by side."""
    from safetensors.torch import load_file

    tensors = load_file(path, device="cuda")
    return [tensors[x].unflatten(1, (-1, dim // 64)).transpose(2, 3).flatten(3) for x in "qkv"]


def _versus(
    title: str, own: dict[str, Contender], peers: dict[str, Contender], judge: Judge, q: Tensor
) -> Table:
    return Table(title, benchmark(own | peers, judge), q.nbytes, next(iter(own)), tuple(peers))


def _named(field: dict[str, Contender], *prefixes: str) -> dict[str, Contender]:
    return {name: run for name, run in field.items() if name.startswith(prefixes)}


def _dense_8_bit(q: Tensor, k: Tensor, v: Tensor) -> dict[str, Contender]:
    return _named(contenders.dense_peers(q, k, v), "Sage", "Kitchen")


def _real_set(path: str, dim: int) -> tuple[Tensor, Tensor, Tensor, Judge]:
    q, k, v = load_real_set(path, dim)
    judge = judge_for(q, k, v, heads=q.shape[1], bands=32)
    return q.repeat(1, 3, 1, 1), k.repeat(1, 3, 1, 1), v.repeat(1, 3, 1, 1), judge


def gaussian(heads: int, tokens: int, dim: int) -> list[Tensor]:
    torch.manual_seed(0)
    shape = (1, heads, tokens, dim)
    return [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for _ in range(3)]


def _random_blocks(q: Tensor, density: float) -> Tensor:
    blocks = cdiv(q.shape[2], 128)
    scores = torch.rand(1, q.shape[1], blocks, blocks, device=q.device)
    return reference.keep_highest(scores, round(density * blocks))


def judge_for(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kept: Tensor | None = None,
    mask: Tensor | None = None,
    heads: int = 2,
    bands: int = 4,
) -> Judge:
    """The error against fp32 on a few bands of 128 queries, the first and the last among them."""
    picked = torch.linspace(0, cdiv(q.shape[2], 128) - 1, bands, device=q.device).long()
    rows = (picked[:, None] * 128 + torch.arange(128, device=q.device)).flatten()
    rows = rows[rows < q.shape[2]]
    call = validated_inputs(
        *(x.float() for x in (q[:, :heads, rows], k[:, :heads], v[:, :heads])), mask=mask
    )
    if kept is not None:
        call = replace(call, pattern=Fixed(call, kept[:, :heads, picked], (128, 128)))
    exact = reference.attend(call)
    return lambda _, out: reference.head_errors(out[:, :heads, rows], exact).tolist()

"""Find the sparsest Sparge thresholds that keep each head within an L1 bound.

The bound and the thresholds are SpargeAttn's (Zhang et al.). Where their tuner runs the kernel for
every trial, this one sums each key block's part of some rows once, and tries every pair on those.
"""

import threading
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.blocks import heads_of
from ..core.device import without_autocast
from ..core.inputs import AttentionInputs
from ..kernels import reference
from .always_dense import keep_dense_tokens
from .checks import checked_block_size, is_number
from .composed import Attend, Composed
from .scores import block_scores
from .sparge import Sparge, self_similarities, within_cdf

_SIMILARITIES = (-1.0, *(step / 16 for step in range(1, 16)))
_CDFS = (*(round(1 - 0.9 * 0.8**step, 4) for step in range(31)), 1.0)
#: Each call is judged on this many queries, from at most this many evenly spaced blocks.
_QUERIES, _BLOCKS = 512, 32
#: A head that cannot skip this share of its blocks stays dense.
_LEAST_SPARSITY = 0.1
_LOCK = threading.Lock()


@dataclass(frozen=True, eq=False)
class SpargeTuner(Composed):
    """Computes calls densely, and learns from each. Use one tuner for each layer."""

    l1: float = 0.07
    block_size: tuple[int, int] = (128, 128)
    density = 1.0
    #: By head: the worst error and the summed density of each pair of thresholds, and the calls.
    _seen: dict[int, tuple[Tensor, Tensor, int]] = field(
        default_factory=dict, kw_only=True, repr=False
    )
    _first: int = field(default=0, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        if not is_number(self.l1, 0, 1) or not self.l1:
            raise ValueError(f"l1 must be above 0 and at most 1, not {self.l1!r}.")
        object.__setattr__(self, "block_size", checked_block_size(self.block_size))

    def result(self) -> Sparge:
        """The sparsest thresholds under which every call seen stayed within the bound."""
        if not self._seen:
            raise ValueError("The tuner has seen no call yet.")
        similarity, cdf = zip(*(self._best(head) for head in sorted(self._seen)), strict=True)
        return Sparge(cdf=cdf, similarity=similarity, sink=True, block_size=self.block_size)

    def for_heads(self, heads: slice) -> "SpargeTuner":
        return replace(self, _first=self._first + heads.start)

    def why_unsupported(self, call: AttentionInputs) -> str | None:
        return "does not tune on causal calls" if call.causal else super().why_unsupported(call)

    def compute(self, call: AttentionInputs, attend: Attend) -> Tensor:
        with torch.no_grad(), without_autocast(call.q):
            for head in range(call.heads):
                errors, densities = (x.cpu() for x in self._trials(_one_head(call, head)))
                with _LOCK:
                    worst, summed, calls = self._seen.get(self._first + head, (errors, 0, 0))
                    record = (worst.maximum(errors), summed + densities, calls + 1)
                    self._seen[self._first + head] = record
        return attend(replace(call, pattern=None))

    def _best(self, head: int) -> tuple[float, float]:
        worst, summed, calls = self._seen[head]
        density, trial = torch.where(worst < self.l1, summed / calls, 1).min(0)
        if density > 1 - _LEAST_SPARSITY:
            return -1.0, 1.0
        row, column = divmod(int(trial), len(_CDFS))
        return _SIMILARITIES[row], _CDFS[column]

    def _trials(self, call: AttentionInputs) -> tuple[Tensor, Tensor]:
        """For a call of one head: the error and the density of every pair of thresholds."""
        device = call.q.device
        scores = block_scores(call, self.block_size, reference)
        picked = _spread(scores.shape[2], _BLOCKS, device)
        forced = keep_dense_tokens(
            torch.zeros_like(scores, dtype=torch.bool), call, self.block_size
        )
        forced[..., 0] = True
        of_queries, of_keys = self_similarities(call, self.block_size, reference)
        # From here on: [batch, blocks of queries, trials or rows, ...]
        scores, forced, of_queries = (x[:, 0, picked, None] for x in (scores, forced, of_queries))
        weights, values = self._parts(call, picked)
        exact = values.sum(2, keepdim=True).unflatten(3, (-1, call.head_dim))
        cdfs = torch.tensor(_CDFS, device=device)[:, None]
        errors, densities = [], []
        for limit in _SIMILARITIES:
            kept = within_cdf(scores.masked_fill(of_keys <= limit, -torch.inf), cdfs)
            kept = (kept | forced | (of_queries <= limit) | (of_keys <= limit)).float()
            out = (kept @ values).unflatten(3, (-1, call.head_dim))
            out /= (kept @ weights).clamp_min(1e-37)[..., None]
            errors.append((out - exact).abs().sum((1, 3, 4)))
            densities.append(kept.mean((0, 1, 3)))
        relative = torch.cat(errors, 1) / exact.abs().sum((1, 3, 4)).clamp_min(1e-37)
        return relative.amax(0), torch.cat(densities)

    def _parts(self, call: AttentionInputs, picked: Tensor) -> tuple[Tensor, Tensor]:
        """What each key block adds to the softmax and to the output of some rows of each picked
        block: [batch, picked, key blocks, rows] and [batch, picked, key blocks, rows * dim]."""
        block_q, block_k = self.block_size
        within = _spread(block_q, _QUERIES // len(picked), picked.device)
        rows = (picked[:, None] * block_q + within).flatten()
        inside, rows = rows < call.seqlen_q, rows.clamp_max(call.seqlen_q - 1)
        scores = call.q[:, 0, rows].float() @ call.k[:, 0].float().mT * call.scale
        if call.mask is not None:
            scores += reference.additive(call.mask.expand(-1, -1, call.seqlen_q, -1)[:, 0, rows])
        spare = -call.seqlen_k % block_k
        weights = F.pad(scores.softmax(2).nan_to_num_() * inside[:, None], (0, spare))
        weights = weights.unflatten(2, (-1, block_k)).unflatten(1, (len(picked), -1))
        v = F.pad(call.v[:, 0].float(), (0, 0, 0, spare)).unflatten(1, (-1, block_k))
        return weights.sum(4).mT, torch.einsum("bprnk,bnkd->bpnrd", weights, v).flatten(3)


def _one_head(call: AttentionInputs, head: int) -> AttentionInputs:
    own, shared = slice(head, head + 1), head // call.gqa_ratio
    mask = None if call.mask is None else heads_of(call.mask, own)
    k, v = call.k[:, shared, None], call.v[:, shared, None]
    return replace(call, q=call.q[:, own], k=k, v=v, mask=mask, pattern=None)


def _spread(length: int, most: int, device: torch.device) -> Tensor:
    """Up to `most` evenly spaced numbers below `length`."""
    count = min(length, most)
    return (2 * torch.arange(count, device=device) + 1) * length // (2 * count)

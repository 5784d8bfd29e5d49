"""Choose each head's density before anything is computed, from sampled rows alone."""

from dataclasses import dataclass, replace
from types import ModuleType

import torch
from torch import Tensor

from ..core.blocks import cdiv
from ..core.inputs import AttentionInputs
from ..kernels.reference import planning as planning_reference
from ..kernels.reference.ordering import BLOCK
from ..kernels.reference.planning import Evidence

#: Rows sampled from each head, and at least from all heads together. The error of a mean over
#: heads then has a standard error of about 3% on real activations.
_ROWS, _ROWS_IN_ALL = 256, 3072
#: With few heads, no more than this share of the rows.
_MOST = 1 / 16


@dataclass(frozen=True, eq=False)
class Planner:
    """For one call. Its tensors are filled on the device while the pattern arranges the call."""

    mean_aim: float
    head_aim: float
    seed: int
    #: fp32 [batch, heads]: the share of the visual scores that is computed exactly.
    densities: Tensor
    #: [batch, heads, n]: rows that the plan has not seen, to verify the result on; and how many
    #: rows each stands for. They are drawn where the risk is.
    rows: Tensor
    weights: Tensor

    @classmethod
    def of(cls, call: AttentionInputs, mean_aim: float, head_aim: float, seed: int) -> "Planner":
        wanted = min(_ROWS_IN_ALL // call.heads, int(call.seqlen_q * _MOST))
        shape = (*call.q.shape[:2], cdiv(max(_ROWS, wanted), BLOCK) * BLOCK)
        densities, weights = (call.q.new_empty(x, dtype=torch.float32) for x in (shape[:2], shape))
        rows = call.q.new_empty(shape, dtype=torch.int32)
        return cls(mean_aim, head_aim, seed, densities, rows, weights)

    def for_heads(self, heads: slice) -> "Planner":
        parts = {name: getattr(self, name)[:, heads] for name in ("densities", "rows", "weights")}
        return replace(self, seed=self.seed + 64 * heads.start, **parts)

    def thresholds(self, evidence: Evidence, homes: Tensor, fused: bool) -> Tensor:
        """[batch, heads]. `homes` holds the call's row for each of the evidence's queries."""
        planning: ModuleType = planning_reference
        if fused:
            from ..kernels.ops import planning
        rows, weights = planning.pick_rows(evidence.distances, self.rows.shape[2], self.seed)
        self.rows.copy_(homes.gather(2, rows[1].long()))
        self.weights.copy_(weights[1])
        sketch = planning.sketch_of(evidence.v)
        curves = planning.error_curves(evidence, sketch, rows[0], weights[0])
        thresholds: Tensor
        thresholds, densities = planning.allocate(
            curves, evidence.ranking.counts, sketch.gain, self.mean_aim, self.head_aim
        )
        self.densities.copy_(densities)
        return thresholds

"""What a sparse call costs. The model is fixed, so that no stopwatch decides what a render is."""

import os
from dataclasses import dataclass

#: Sparsity adds error, so it must save at least a tenth.
_WORTHWHILE = 0.9
#: Set to 1, plans run up to a density of 0.8 whatever they cost. That shows, on a CPU or in a small
#: call, what the error budget does to a render.
FORCE_SPARSE = "ATTENTION_PILOT_FORCE_SPARSE"


@dataclass(frozen=True)
class Costs:
    """Of one backend, as shares of its dense call. docs/quality.md has the measurements."""

    #: The attention kernel, at a density of 1.
    blocks: float
    #: Grouping, planning and calibration, as far as they grow with the scores...
    planning: float
    #: ...and as far as they only stream the tokens: as much as attending this many more keys.
    streaming_keys: int
    #: Computing every head again, dense and in 16 bits.
    redo: float
    #: The work of a dense call that takes the GPU as long as launching a sparse one takes the CPU.
    launch_work: float = 0.0

    @property
    def pays_if_long(self) -> bool:
        return self.planning < _WORTHWHILE

    def pays(self, work: int, keys: int, density: float, recomputed: float = 0.0) -> bool:
        """Whether a planned call saves time, if this share of its heads is then redone."""
        if os.environ.get(FORCE_SPARSE) == "1":
            return density + recomputed < 0.8
        overhead = self.planning + self.streaming_keys / keys
        on_device = overhead + self.blocks * density + self.redo * recomputed
        return max(on_device, self.launch_work / work) < _WORTHWHILE

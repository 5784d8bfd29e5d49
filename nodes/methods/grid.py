"""The visual tokens' grid, for the methods whose blocks are tiles of it."""

from ...core.inputs import AttentionInputs
from ...patterns.tiling import Triple

NO_GRID = "the model's token grid is unknown"


def grid_of(call: AttentionInputs) -> Triple | None:
    return None if call.layout is None else call.layout.grid

"""The node for sliding tile attention."""

from dataclasses import dataclass, replace
from typing import Any

from comfy_api.latest import io

from ...core.inputs import AttentionInputs, Pattern
from ...files import Strategy, load_strategy
from ...files.reading import JSON_SUFFIXES
from ...patterns import SlidingTile
from ...patterns.checks import checked_triple
from ...patterns.tiling import Triple
from ...session.settings import Place
from ..blocks import OUTSIDE, Blocks
from ..method import Method
from . import folder
from .grid import NO_GRID, grid_of
from .schema import output, schema

_AXES = ("frames", "rows", "columns")


@dataclass(eq=False)
class SlidingTileMethod(Method):
    title = "Sliding tile"
    tile: Triple
    window: Triple
    file: str = ""
    strategy: Strategy | None = None
    blocks: Blocks | None = None

    def __post_init__(self) -> None:
        self.scheduled = self.strategy is None

    def install(self, model: Any, blocks: Blocks) -> Method:
        if self.strategy is None:
            return self
        blocks.for_method(self.file)
        blocks.check(self.file, self.strategy.layers, self.strategy.heads)
        return replace(self, blocks=blocks)

    def pattern(self, call: AttentionInputs, place: Place) -> Pattern | str:
        if (grid := grid_of(call)) is None:
            return NO_GRID
        if self.strategy is None or self.blocks is None:
            pattern = SlidingTile(grid, self.tile, self.window)
        elif (layer := self.blocks.now.layer) is None:
            return OUTSIDE
        else:
            windows = self.strategy.windows(place.step, layer, place.steps)
            pattern = SlidingTile(grid, self.tile, windows).for_heads(place.heads)
        return pattern if pattern.density < 1 else "the windows cover the whole picture"


class SlidingTileNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        windows = [
            io.Int.Input(
                f"window_{axis}", default=3, min=1, max=999,
                tooltip=f"How many tiles a window spans along the {axis}. An even number counts "
                "as the next odd one.",
            )
            for axis in _AXES
        ]  # fmt: skip
        tiles = [
            io.Int.Input(
                f"tile_{axis}", default=side, min=1, max=64, advanced=True,
                tooltip=f"A tile's {axis}, in tokens. Strategies were searched with 6 x 8 x 8.",
            )
            for axis, side in zip(_AXES, (6, 8, 8), strict=True)
        ]  # fmt: skip
        strategy = folder.file_input(
            "strategy", "one window for all heads", JSON_SUFFIXES,
            "A FastVideo mask strategy in models/attention_pilot. Its window for each step, layer "
            "and head replaces the one set here.",
        )  # fmt: skip
        return schema(
            "SlidingTile", "Sliding Tile (STA)",
            "Each tile of the video attends the tiles around it. Needs no trained weights.",
            ["sta", "sliding tile", "fastvideo", "window"], [*windows, strategy, *tiles],
        )  # fmt: skip

    @classmethod
    def fingerprint_inputs(cls, strategy: str | None = None, **_: Any) -> object:
        return folder.fingerprint(strategy)

    @classmethod
    def execute(cls, strategy: str, **sides: int) -> io.NodeOutput:
        tile, window = (
            checked_triple(name, [sides[f"{name}_{axis}"] for axis in _AXES])
            for name in ("tile", "window")
        )
        path = folder.find(strategy)
        loaded = load_strategy(path) if path else None
        return output(SlidingTileMethod(tile, window, strategy, loaded))

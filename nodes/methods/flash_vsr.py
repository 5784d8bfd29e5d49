"""The node for FlashVSR's draft mask."""

from dataclasses import dataclass, replace

from comfy_api.latest import io

from ...core.inputs import AttentionInputs, Pattern
from ...patterns import FlashVSR
from ...session.settings import Place
from ..method import Method
from .grid import NO_GRID, grid_of
from .schema import output, schema


@dataclass(eq=False)
class FlashVSRMethod(Method):
    title, scheduled = "FlashVSR", False
    #: Its grid is filled in for each call.
    settings: FlashVSR

    def pattern(self, call: AttentionInputs, place: Place) -> Pattern | str:
        grid = grid_of(call)
        return NO_GRID if grid is None else replace(self.settings, grid=grid)


class FlashVSRNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            io.Float.Input(
                "ratio", default=0.0, min=0.0, max=1000.0, step=0.01,
                tooltip="How many pairs of frames' worth of blocks a window attends on average. "
                "0 is FlashVSR's own choice: 2 at 768 x 1280, and less for larger pictures.",
            ),
            io.Int.Input(
                "local_range", default=FlashVSR.local_range, min=1, max=999,
                tooltip="The side of the box around a window that it may attend, in windows of "
                "8 x 8 tokens. The authors find 9 sharper, and 11 steadier.",
            ),
        ]  # fmt: skip
        return schema(
            "FlashVSR", "FlashVSR",
            "The likeliest blocks near each window. For models trained with FlashVSR's mask.",
            ["flashvsr", "upscale", "super resolution", "local attention"], inputs,
        )  # fmt: skip

    @classmethod
    def execute(cls, ratio: float, local_range: int) -> io.NodeOutput:
        return output(FlashVSRMethod(FlashVSR((1, 1, 1), ratio or None, local_range)))

"""The Triton kernel, which runs on every supported GPU and takes every call."""

import contextlib
from collections.abc import Iterator, Sequence

from torch import Tensor

from ...core.choices import Precision
from ...core.costs import Costs
from ...core.device import Device
from ...core.inputs import AttentionInputs, PreparedInputs
from ...core.layout import Span
from ..jit.private_triton import import_triton
from ..operands import aligned, padded_dim
from ..tile_configs import MIN_BLOCK_M, MIN_BLOCK_N, configs_for
from .base import Engine, launchable


class TritonEngine(Engine):
    title = "Triton-sparse"
    hardware = "an NVIDIA GPU from the RTX 30 series on, or an AMD one from RDNA3 or MI200 on"
    max_head_dim = 256
    block_multiples = (MIN_BLOCK_M, MIN_BLOCK_N)
    costs = Costs(blocks=2.1, planning=0.08, streaming_keys=4300, redo=1.5, launch_work=1e11)
    general_masks = True

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        configs = configs_for(device.arch)
        assert configs is not None
        self.configs = configs

    @classmethod
    def supports(cls, device: Device) -> bool:
        return configs_for(device.arch) is not None

    @classmethod
    def beats_pytorch(cls, device: Device, exact: bool) -> bool:
        configs = configs_for(device.arch)
        return bool(configs and configs.int8) and not exact and device.sm != 90  # cuDNN is faster

    def has_int8_for(self, call: AttentionInputs) -> bool:
        tile = self.configs.int8.get(padded_dim(call.head_dim))
        # The INT8 kernel has no registers left for a mask with an entry for every score.
        if tile is None or not (call.mask is None or call.masks_keys_only):
            return False
        narrow = call.pattern is not None and call.pattern.block_size[1] % tile.block_n
        return self.configs.narrow_int8 or not narrow

    def launch(
        self, work: PreparedInputs, precision: Precision, out: Tensor, wanted: Tensor | None = None
    ) -> None:
        """A kernel that needs more shared memory than this card has is retried with less."""
        from ..ops.attention import attend

        configs, int8 = self.configs, precision is Precision.INT8
        while True:
            try:
                attend(work, configs, int8, out, wanted)
            except import_triton().OutOfResources:
                if (smaller := configs.with_a_stage_less(work.call.head_dim, int8)) is None:
                    raise
                configs = smaller
            else:
                self.configs = configs
                return

    def compare(
        self, call: AttentionInputs, rows: Tensor | range, weights: Tensor | None, out: Tensor
    ) -> Tensor:
        """See `ops.judging.compare`."""
        from ..ops.judging import compare

        tile = self.configs.half[padded_dim(call.head_dim)]
        return compare(launchable(call).arranged(), rows, weights, aligned(out), tile)

    def calibrate(
        self, call: AttentionInputs, rows: Tensor | range, out: Tensor, spans: Sequence[Span],
        squares: Tensor,
    ) -> None:  # fmt: skip
        """See `reference.calibration.calibrate`."""
        from ..ops.calibration import calibrate

        tile = self.configs.half[padded_dim(call.head_dim)]
        with _in_place(out) as padded:
            calibrate(launchable(call).arranged(), rows, padded, spans, squares, tile)

    def recompute(self, call: AttentionInputs, marks: Tensor, out: Tensor) -> None:
        """Overwrite the heads that `marks` names on the device, computing them in 16 bits."""
        with _in_place(out) as padded:
            self.launch(launchable(call).arranged(), Precision.FULL, padded, marks)


@contextlib.contextmanager
def _in_place(out: Tensor) -> Iterator[Tensor]:
    """`out` as a kernel can write it."""
    yield (padded := aligned(out))
    if padded is not out:
        out.copy_(padded[..., : out.shape[3]])

"""The Triton kernel, which runs on every supported GPU and takes every call."""

from torch import Tensor

from ...core.device import Device
from ...core.inputs import AttentionInputs, PreparedInputs
from ..jit.private_triton import import_triton
from ..operands import aligned, padded_dim
from ..tile_configs import MIN_BLOCK_M, MIN_BLOCK_N, configs_for
from .base import Engine, launchable


class TritonEngine(Engine):
    title = "Triton-sparse"
    hardware = "an NVIDIA GPU from the RTX 30 series on, or an AMD one from RDNA3 or MI200 on"
    max_head_dim = 256
    block_multiples = (MIN_BLOCK_M, MIN_BLOCK_N)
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

    def uses_int8(self, call: AttentionInputs) -> bool:
        tile = self.configs.int8.get(padded_dim(call.head_dim))
        # The INT8 kernel has no registers left for a mask with an entry for every score.
        if tile is None or not (call.mask is None or call.masks_keys_only):
            return False
        narrow = call.pattern is not None and call.pattern.block_size[1] % tile.block_n
        return super().uses_int8(call) and (self.configs.narrow_int8 or not narrow)

    def launch(
        self, work: PreparedInputs, int8: bool, out: Tensor, wanted: Tensor | None = None
    ) -> None:
        """A kernel that needs more shared memory than this card has is retried with less."""
        from ..ops.attention import attend

        configs = self.configs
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
        return compare(launchable(call), rows, weights, aligned(out), tile)

    def recompute(self, call: AttentionInputs, marks: Tensor, out: Tensor) -> Tensor:
        """`out`, with the heads that `marks` names on the device computed dense and in 16 bits."""
        out = aligned(out)
        self.launch(PreparedInputs(launchable(call), None), False, out, marks)
        return out[..., : call.head_dim]

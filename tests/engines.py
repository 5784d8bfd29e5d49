"""The `kernel` fixture: each bundled engine at each precision."""

import operator
from dataclasses import replace

import cuda_emulator
import pytest
import torch
from oracle import DEVICE, error, exact
from stand_ins import gpu

from attention_pilot.core.choices import Quality
from attention_pilot.core.device import local_devices
from attention_pilot.core.inputs import AttentionInputs, validated_inputs
from attention_pilot.kernels.engines import Sm80Engine, Sm90Engine, TritonEngine
from attention_pilot.kernels.tile_configs import CONFIGS
from attention_pilot.patterns.fixed import Fixed

ARCH = local_devices()[0].arch
#: The Triton engine with an architecture's tile configs, and the CUDA engines.
KERNELS = [
    pytest.param((name, quality), id=f"{name}-{bits}", marks=[pytest.mark.gpu] * needs_a_gpu)
    for name, needs_a_gpu in [
        ("triton-sm89", False),  # and sm86, which shares its configs
        ("triton-sm120", True),
        ("triton-native", True),
        ("rtx", False),
        ("hopper", True),
    ]
    for bits, quality in [("16-bit", Quality.EXACT), ("8-bit", Quality.HIGH)]
    if (name, quality) != ("rtx", Quality.EXACT)
]


class Kernel:
    """One engine at one precision."""

    def __init__(self, name, quality):
        self.quality = quality
        engine = {"rtx": Sm80Engine, "hopper": Sm90Engine}.get(name, TritonEngine)
        arch = name.removeprefix("triton-")
        self.engine = engine(gpu(arch if arch in CONFIGS else ARCH))

    def takes(self, dim=64, block_size=(128, 128), general_masks=False):
        engine = self.engine
        fits = not any(map(operator.mod, block_size, engine.block_multiples))
        return fits and dim <= engine.max_head_dim and general_masks <= engine.general_masks

    def skip_unless(self, **traits):
        if not self.takes(**traits):
            pytest.skip("another engine takes these calls")

    def __call__(self, q, k, v, blocks=None, block_size=(128, 128), **options):
        call = validated_inputs(q, k, v, quality=self.quality, **options)
        if blocks is not None:
            call = replace(call, pattern=Fixed(call, blocks, block_size))
        return self.engine.attend(call)

    def check(self, q, k, v, eight_bit_bound=0.02, **options):
        before = [x.clone() for x in (q, k, v)]
        out = self(q, k, v, **options)
        assert out.dtype == q.dtype
        assert all(map(torch.equal, before, (q, k, v)))
        rounding = 0.001 if q.dtype == torch.float16 else 0.006
        bound = rounding if self.quality is Quality.EXACT else eight_bit_bound
        assert error(out, exact(q, k, v, **options)) < bound
        return out


@pytest.fixture(params=KERNELS)
def kernel(request, monkeypatch):
    pytest.importorskip("triton")
    name, quality = request.param
    if name == "hopper" and ARCH != "sm90":
        pytest.skip("not a Hopper GPU")
    if name == "rtx" and DEVICE == "cpu":
        cuda_emulator.install(monkeypatch)
    elif name == "rtx" and not ARCH.startswith("sm"):
        pytest.skip("not an NVIDIA GPU")
    empty = AttentionInputs.empty_output  # poisoned, so that an unwritten element shows
    monkeypatch.setattr(AttentionInputs, "empty_output", lambda c: empty(c).fill_(torch.nan))
    return Kernel(name, quality)

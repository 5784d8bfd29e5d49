"""Seeded random calls: any shape, layout in memory, mask and pattern, against the oracle."""

import random
from dataclasses import replace

import pytest
import torch
from oracle import DEVICE, error, exact, qkv, random_blocks

import attention_pilot as ap
from attention_pilot.core.inputs import validated_inputs


def scrambled(x, dice):
    """The same values, with axes in any order in memory, and gaps and an offset in each."""
    axes = dice.sample(range(4), 4) if dice.random() < 0.3 else [*dice.sample(range(3), 3), 3]
    gaps = [dice.choice((0, 0, 1, 8)) for _ in axes]
    room = x.new_full([x.shape[axis] + gap for axis, gap in zip(axes, gaps, strict=True)], 9e3)
    view = room[tuple(slice(gap, None) for gap in gaps)].permute([axes.index(a) for a in range(4)])
    return view.copy_(x)


def random_call(seed, longest, dtype, device):
    dice = random.Random(seed)
    torch.manual_seed(seed)
    queries, keys = (dice.choice((1, 64, 129, dice.randint(2, longest))) for _ in "qk")
    batch, kv_heads, group = (dice.randint(1, 2) for _ in range(3))
    dim = dice.choice((16, 24, 40, 64, 100))
    tensors = qkv(queries, keys, dim, kv_heads * group, kv_heads, batch, dtype, device)
    options = {"scale": dice.choice((None, dice.uniform(-1, 1) * dim**-0.5))}
    options["causal"] = dice.random() < 0.25
    if dice.random() < 0.6:
        shape = [dice.choice((1, size)) for size in (batch, kv_heads * group, queries)] + [keys]
        noise = torch.randn(shape[dice.randint(0, 3) :], device=device)
        hidden = noise < dice.uniform(-2, 1)
        options["mask"] = dice.choice(
            (~hidden, (noise / 2).masked_fill(hidden, -torch.inf).to(dtype))
        )
    return dice, [scrambled(x, dice) for x in tensors], options


@pytest.mark.parametrize("seed", range(60))
def test_the_library(seed):
    dice, tensors, options = random_call(seed, 400, torch.float32, DEVICE)
    quality = dice.choice(["exact", "high", "balanced", "fast"])
    out = ap.attention(*tensors, quality=quality, **options)
    bound = {"exact": 1e-4, "high": 0.04, "balanced": 0.1, "fast": 0.2}[quality]  # for any head
    assert error(out, exact(*tensors, **options)) < (bound if DEVICE == "cuda" else 1e-4)


@pytest.mark.parametrize("seed", range(100, 130))
def test_top_k_computes_the_blocks_that_it_picks(seed):
    dice, tensors, options = random_call(seed, 400, torch.float32, "cpu")
    size = (dice.randint(8, 130), dice.randint(8, 130))
    pattern = ap.patterns.TopK(dice.uniform(0.05, 1), size)
    kept = replace(validated_inputs(*tensors, **options), pattern=pattern).arranged().blocks.kept
    out = ap.attention(*tensors, pattern=pattern, **options)
    assert error(out, exact(*tensors, blocks=kept, block_size=size, **options)) < 1e-4


@pytest.mark.parametrize("seed", range(200, 280 if DEVICE == "cuda" else 208))
def test_the_kernels(kernel, seed):
    dice, tensors, options = random_call(seed, 200, torch.float16, DEVICE)
    size = (dice.choice((64, 128)), dice.choice((64, 128)))
    if dice.random() < 0.5:
        options |= {"blocks": random_blocks(*tensors[:2], size, 0.7), "block_size": size}
    if not kernel.takes(block_size=size):
        options |= {"blocks": None}
    if not kernel.takes(general_masks=True):
        options["causal"] = False
        if "mask" in options and options["mask"].dim() > 1:
            options["mask"] = options["mask"][..., :1, :]
    kernel.check(*tensors, **options)

"""Each adapter makes up for its package's quirks, or objects. The packages are stand-ins."""

from dataclasses import replace

import pytest
import stand_ins
import torch
from oracle import error, exact, qkv, random_blocks
from stand_ins import flash, gpu, sage, sparge

from attention_pilot.backend_loader import int32_limits
from attention_pilot.backend_loader.registry import BY_TITLE
from attention_pilot.core.choices import Quality
from attention_pilot.core.inputs import AttentionInputs, validated_inputs
from attention_pilot.core.layout import Layout
from attention_pilot.patterns import TopK
from attention_pilot.patterns.fixed import Fixed

PACKAGES = {
    "Sage 1": ("Sage", "sm86", "sageattention", stand_ins.SAGE_1),
    "Sage 2": ("Sage", "sm89", "sageattention", sage()),
    "Sage 2 sm86": ("Sage", "sm86", "sageattention", sage(stand_ins.SUMS_IN_FP16)),
    "Sage 3": ("Sage 3", "sm120", "sageattn3", stand_ins.SAGE_3),
    "Sparge": ("Sparge", "sm89", "spas_sage_attn", sparge("fork", [89], (128, 64))),
    "Sparge sm90": ("Sparge", "sm90", "spas_sage_attn", sparge("upstream", [90], (64, 128))),
    "Flash 2": ("Flash 2", "sm86", "flash_attn", flash("dropout_p")),
    "Flash 3": (
        "Flash 3", "sm90", "flash_attn_3", {"flash_attn_interface.py": flash("softmax_scale")},
    ),
    "old Flash 3": (
        "Flash 3", "sm90", "flash_attn_3",
        {"_C.py": "", "../flash_attn_interface.py": flash("softmax_scale", "out, None")},
    ),
    "Flash 4": ("Flash 4", "sm90", "flash_attn", stand_ins.FLASH_4),
    "Kitchen": ("Kitchen", "sm75", "comfy_kitchen", stand_ins.KITCHEN),
}  # fmt: skip


@pytest.fixture
def load(site):
    def load(name):
        title, arch, package, files = PACKAGES[name]
        site.add(package, files)
        return BY_TITLE[title].load(gpu(arch))

    return load


def call(queries=320, keys=320, dtype=torch.bfloat16, **options):
    q, k, v = qkv(queries, keys, heads=4, kv_heads=2, batch=2, dtype=dtype)
    return validated_inputs(q, k + 1, v, **{"quality": Quality.FAST, "scale": 0.07, **options})


def serves(backend, call, blocks=None):
    """False if it objects. Otherwise the result must be right, and the inputs untouched."""
    if any(backend.not_supported_reasons(call)):
        return False
    before = [x.clone() for x in (call.q, call.k, call.v)]
    out = backend.run(call)
    assert all(map(torch.equal, before, (call.q, call.k, call.v)))
    assert error(out, exact(*before, call.mask, call.scale, call.causal, blocks)) < 0.01
    return True


@pytest.mark.parametrize("name", PACKAGES)
def test_nothing_is_dropped(load, name):
    backend = load(name)
    assert serves(backend, call())
    assert serves(backend, replace(call(), v=call().v * 1e5))
    assert serves(backend, replace(call(), q=call().q * 0, v=torch.full_like(call().v, 2048)))
    for mask in (torch.arange(320) < 100, torch.linspace(0, -9, 320)):
        assert serves(backend, call(mask=mask)) == (name == "Kitchen")
    assert serves(backend, call(causal=True)) == name.startswith(("Sage", "Flash", "old"))
    assert serves(backend, call(keys=77)) == (name != "Sage 1")
    assert serves(backend, call(quality=Quality.EXACT)) == ("Flash" in name)
    assert serves(backend, call(dtype=torch.float32)) == (name == "Kitchen")
    assert not serves(backend, call(keys=384, causal=True))
    assert serves(backend, call(scale=-0.1)) == (name == "Sage 3")


@pytest.mark.parametrize("name", PACKAGES)
def test_block_masks(load, name):
    dense = call()
    blocks = random_blocks(dense.q, dense.k, heads=1)
    blocks[0, 0, 1] = False
    sparse = replace(dense, pattern=Fixed(dense, blocks, (128, 128)))
    assert serves(load(name), sparse, blocks) == (name in ("Sparge", "Sparge sm90", "Flash 4"))


def test_kitchen_takes_a_density_but_no_pattern(load):
    kitchen, sparse = load("Kitchen"), replace(call(), pattern=TopK(0.5))
    assert not serves(kitchen, sparse)
    assert serves(kitchen, replace(sparse, binding=False))


@pytest.mark.parametrize(("before", "after"), [(70, 0), (0, 70), (30, 40)])
def test_kitchen_keeps_text_exact_through_its_sinks(site, before, after):
    site.add("comfy_kitchen", stand_ins.KITCHEN_OF_SINKS)
    layout = Layout(before, 320 - after)
    sparse = replace(call(), pattern=TopK(0.5), binding=False, layout=layout)
    text = torch.ones(320, dtype=torch.bool)
    text[before : 320 - after] = False
    sparse = replace(sparse, v=sparse.v + 9 * text[:, None])
    kitchen = BY_TITLE["Kitchen"].load(gpu("sm89"))
    assert not any(kitchen.not_supported_reasons(sparse))
    out, dense = kitchen.run(sparse), exact(sparse.q, sparse.k, sparse.v, scale=0.07)
    assert error(out[:, :, text], dense[:, :, text]) < 0.01
    # The picture sees all of the text, and at most the rest of the text's two blocks.
    assert out[:, :, 140:180].mean().item() == pytest.approx(9 * 70 / 128, rel=0.1)


@pytest.mark.parametrize(("widest", "arch"), [(128, "sm89"), (256, "sm89"), (256, "sm87")])
def test_sage_gets_the_head_dims_that_its_build_takes(site, widest, arch):
    site.add("sageattention", sage(widest=widest))
    wide = validated_inputs(*qkv(70, 70, 160, dtype=torch.bfloat16), quality=Quality.FAST)
    assert serves(BY_TITLE["Sage"].load(gpu(arch)), wide) == (widest == 256)


def test_sage_on_turing_gets_only_fp16(site):
    site.add("sageattention", sage(widest=256))
    backend = BY_TITLE["Sage"].load(gpu("sm75"))
    assert serves(backend, call(dtype=torch.float16)) and not serves(backend, call())


@pytest.mark.parametrize(
    ("name", "strictest"), [("Sage 1", "high"), ("Sage 2", "balanced"), ("Sage 3", "fast")]
)
def test_quality_limits_the_arithmetic(load, name, strictest):
    backend = load(name)
    served = [quality for quality in Quality if serves(backend, call(quality=quality))]
    assert served[0].value == strictest


@pytest.mark.parametrize("name", ["Sage 1", "Sage 2", "Sage 3", "Sparge"])
def test_kernels_that_launch_on_the_default_stream_stay_out_of_cuda_graphs(load, name, monkeypatch):
    monkeypatch.setattr(AttentionInputs, "is_captured", True)
    assert list(load(name).not_supported_reasons(call())) == ["cannot be captured in a CUDA graph"]


NARROW = ["Sage 1", "Sage 2", "Sage 3", "Sparge", "Kitchen"]  # these have 32-bit offsets


def weightless(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize(
    "tensors",
    [
        weightless(1, 100_000, 3, 56, 128).permute(2, 0, 3, 1, 4),
        [weightless(1, 56, 199_730, 128)] * 2
        + [weightless(1, 199_730, 168, 128)[:, :, :56].transpose(1, 2)],
        [weightless(1, 56, 299_521, 128)] * 3,
        [weightless(1, 56, 73_774, 128)] * 3,
        [weightless(1, 64, 128, 128)] + [weightless(1, 8, 299_521, 128)] * 2,
    ],
    ids=[
        "fused projection",
        "only v is a view",
        "only once padded",
        "corrections",
        "once ungrouped",
    ],
)
def test_32_bit_kernels_get_a_large_call_in_parts_that_they_can_address(load, name, tensors):
    backend, heads = load(name), []

    def kernel(q, k, v, **_):
        padded = q.shape[1] * -(-k.shape[2] // 128) * 128
        assert padded * max(128, -(-q.shape[2] // 128) if name == "Sage 3" else 0) < 2**31
        for x in (q, k, v):
            assert x[-1, -1, -1, -1].storage_offset() - x.storage_offset() < 2**31
        heads.append(q.shape[1])
        return torch.empty_like(q)

    backend._attend = backend.package.int8_attention = kernel
    large = validated_inputs(*tensors, quality=Quality.FAST)
    assert not any(backend.not_supported_reasons(large))
    assert backend.run(large).shape == large.q.shape and sum(heads) == large.heads


@pytest.mark.parametrize("name", NARROW)
def test_the_parts_of_a_large_call_keep_their_own_keys_masks_and_blocks(load, name, monkeypatch):
    backend, dense = load(name), call()
    monkeypatch.setattr(int32_limits, "_INT32_LIMIT", 200_000)  # half of these heads
    monkeypatch.setattr(int32_limits, "_COPIED_AT_ONCE", 1)
    blocks = random_blocks(dense.q, dense.k)
    sparse = replace(dense, pattern=Fixed(dense, blocks, (128, 128)))
    assert serves(backend, dense)
    assert serves(backend, sparse, blocks) == (name == "Sparge")
    assert serves(backend, call(mask=torch.rand(1, 4, 1, 320) < 0.5)) == (name == "Kitchen")


@pytest.mark.parametrize("name", NARROW)
def test_32_bit_kernels_decline_what_no_split_brings_within_reach(load, name):
    backend, reason = load(name), "cannot address tensors this large"
    one_head = validated_inputs(*[weightless(64, 1, 2**18, 128)] * 3, quality=Quality.FAST)
    assert list(backend.not_supported_reasons(one_head)) == [reason]
    masked = validated_inputs(*[weightless(1, 1, 2**16, 128)] * 3, mask=weightless(2**16, 2**16))
    assert reason in backend.not_supported_reasons(masked)

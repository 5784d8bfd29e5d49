"""The bundled kernels against the oracle, on the GPU if there is one.

Without one, the Triton engine runs in Triton's interpreter, and the RTX engine in cuda_emulator.
"""

import math
from dataclasses import replace

import pytest
import torch
from hard_activations import Size, sink
from oracle import DEVICE, error, exact, qkv, random_blocks
from stand_ins import gpu

from attention_pilot.core.choices import Quality
from attention_pilot.core.inputs import validated_inputs
from attention_pilot.patterns import TopK

pytest.importorskip("triton")
from attention_pilot.kernels import reference
from attention_pilot.kernels.engines import TritonEngine, base
from attention_pilot.kernels.ops import selection
from attention_pilot.kernels.ops.tile_lists import key_bias, tile_list
from attention_pilot.kernels.tile_configs import CONFIGS

BF16 = pytest.param(torch.bfloat16, marks=pytest.mark.gpu)  # the interpreter gets bf16 wrong


def inputs(*shape, dtype=torch.float16, **options):
    return qkv(*shape, dtype=dtype, device=DEVICE, **options)


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (129, 77), (70, 257), (128, 256)])
def test_any_lengths(kernel, queries, keys):
    kernel.check(*inputs(queries, keys))


@pytest.mark.parametrize("dim", [20, 40, 80, 128, 160, 256])
def test_head_dims(kernel, dim):
    kernel.skip_unless(dim=dim)
    kernel.check(*inputs(70, 150, dim))


@pytest.mark.parametrize("dtype", [BF16, pytest.param(torch.float32, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dim", [64, 128])
def test_values_beyond_fp16(kernel, dtype, dim):
    q, k, v = inputs(300, 700, dim, dtype=dtype)
    kernel.check(q, k, v * 1e6)


@pytest.mark.parametrize("scale", [0.2, -0.1, 0.0])
def test_scale(kernel, scale):
    kernel.check(*inputs(), scale=scale, eight_bit_bound=0.03)


def test_grouped_heads_and_batches(kernel):
    q, k, v = inputs(70, 140, heads=4, kv_heads=2, batch=2)
    kernel.check(q, k, v, blocks=random_blocks(q, k, density=0.8))


def test_keys_shared_by_the_batch(kernel):
    q, k, v = inputs(70, 140, batch=2)
    kernel.check(q, k[:1].expand_as(k), v[:1].expand_as(v))


def test_views_of_a_fused_projection_are_not_copied(kernel, monkeypatch):
    q, k, v = torch.randn(2, 140, 3, 2, 64, device=DEVICE).half().permute(2, 0, 3, 1, 4)
    run, seen = type(kernel.engine).launch, []

    def spy(self, work, *rest):
        seen.extend(x.data_ptr() for x in (work.call.q, work.call.k, work.call.v))
        run(self, work, *rest)

    monkeypatch.setattr(type(kernel.engine), "launch", spy)
    assert kernel.check(q, k, v).transpose(1, 2).is_contiguous()
    assert seen == [x.data_ptr() for x in (q, k, v)]


def test_misaligned_and_transposed_inputs(kernel):
    q, k, v = inputs(70, 100, 65)
    kernel.check(q[..., 1:], k[..., :64].mT.contiguous().mT, v[..., :64])


@pytest.mark.parametrize(
    "block_size", [(128, 128), (256, 128), (64, 64), (128, 64), (64, 192), (128, 32), (192, 96)]
)
def test_block_masks(kernel, block_size):
    kernel.skip_unless(block_size=block_size)
    q, k, v = inputs(300, 420)
    blocks = random_blocks(q, k, block_size)
    blocks[:, 0, 0] = False
    blocks[:, 1, 0, -1] = True
    out = kernel.check(q, k, v, blocks=blocks, block_size=block_size)
    assert not out[:, 0, : block_size[0]].any()


@pytest.mark.parametrize("shared", [{"heads": 1}, {"batch": 1}])
def test_block_masks_broadcast(kernel, shared):
    q, k, v = inputs(130, 300, batch=2)
    kernel.check(q, k, v, blocks=random_blocks(q, k, density=0.7, **shared))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("hidden", [None, -torch.inf, -65504.0, torch.finfo(torch.float32).min])
def test_key_padding(kernel, side, hidden):
    q, k, v = inputs(70, 400, batch=2)
    mask = torch.arange(400, device=DEVICE) < torch.tensor([[110], [400]], device=DEVICE)
    mask = (mask.flip(1) if side == "left" else mask)[:, None, None]
    kernel.check(q, k, v, mask=mask if hidden is None else torch.where(mask, 0.0, hidden))


@pytest.mark.parametrize("hidden", [-65504.0, torch.finfo(torch.float32).min])
def test_finite_padding_is_skipped_only_beside_a_real_key(kernel, hidden):
    q, k, v = inputs(70, 256, batch=2)
    mask = torch.full((2, 1, 1, 256), hidden, device=DEVICE)
    mask[0, :, :, :128] = 0
    call = validated_inputs(q, k, v, mask=mask)
    assert tile_list(call, None, key_bias(call, None, 128), 128, 128).counts.tolist() == [
        [[[1, 0]]],
        [[[0, 2]]],
    ]
    assert error(kernel(q, k, v, mask=mask), exact(q, k, v, mask=mask)) < 0.02


def test_padding_may_hold_anything(kernel):
    q, k, v = inputs(70, 300)
    k[:, :, 150:], v[:, :, 150:] = 900, -9000
    kernel.check(q, k, v, mask=torch.arange(300, device=DEVICE) < 150)


def test_bias_for_each_head_and_key_with_blocks(kernel):
    q, k, v = inputs(150, 300)
    bias = torch.randn(1, 2, 1, 300, device=DEVICE) * 0.5**0.5  # half of the scores' variance
    kernel.check(q * 0.5**0.5, k, v, mask=bias, blocks=random_blocks(q, k, density=0.8))


@pytest.mark.parametrize("block", [64, 128])
@pytest.mark.parametrize("causal", [False, True])
def test_blocks_that_are_partly_padding(kernel, block, causal):
    if DEVICE == "cpu" and kernel.quality is Quality.EXACT:
        kernel.engine = TritonEngine(gpu("sm90"))  # which skips their empty pieces
    kernel.skip_unless(block_size=(block, block), general_masks=causal)
    sizes = torch.tensor([64, 16, 4, 0, 33, 64, 48, 16, 17, 63]) * block // 64
    live = (torch.arange(block) < sizes[:, None]).flatten()[:-5].to(DEVICE)
    live[block : block + 3] = False
    q, k, v = inputs(140, len(live))
    blocks = random_blocks(q, k, (block, block), 0.8)
    blocks[..., 0] = True
    kernel.check(q, k, v, mask=live, causal=causal, blocks=blocks, block_size=(block, block))


def test_peaked_scores(kernel):
    """The hard case for 8 bits: errors in the scores grow, and a few keys set each tile's step."""
    q, k, v = inputs(150, 300)
    kernel.check(q * 3, k, v, eight_bit_bound=0.05)


def test_every_key_hidden_gives_zeros(kernel):
    q, k, v = inputs(70, 100)
    assert not kernel(q, k, v + 3, mask=torch.zeros(100, dtype=torch.bool, device=DEVICE)).any()


@pytest.mark.parametrize("kind", ["bool", "additive"])
def test_general_masks(kernel, kind):
    kernel.skip_unless(general_masks=True)
    q, k, v = inputs(200, 300)
    mask = torch.rand(1, 2, 200, 300, device=DEVICE) < 0.7
    mask[..., :128, :128], mask[..., :128, 128:256], mask[..., 7, :] = False, True, False
    if kind == "additive":
        mask = torch.where(mask, torch.randn_like(mask, dtype=q.dtype), -torch.inf)
    assert not kernel.check(q, k, v, mask=mask)[:, :, 7].any()


@pytest.mark.parametrize(("queries", "keys"), [(300, 300), (100, 300), (300, 100)])
def test_causal(kernel, queries, keys):
    kernel.skip_unless(general_masks=True)
    kernel.check(*inputs(queries, keys), causal=True)


def test_hidden_tiles_are_not_visited():
    q, k, v = inputs(384, 384)
    mask = torch.ones(384, 384, dtype=torch.bool, device=DEVICE)
    mask[256:, :128] = False
    tiles = tile_list(validated_inputs(q, k, v, mask=mask, causal=True), None, None, 128, 128)
    assert tiles.counts.tolist() == [[[[0, 1], [1, 1], [1, 1]]]]
    assert tiles.indices[0, 0, 2, [0, -1]].tolist() == [1, 2]


def test_heads_in_groups(kernel, monkeypatch):
    q, k, v = inputs(130, 260, heads=6, kv_heads=3)
    options = {"blocks": random_blocks(q, k), "mask": torch.randn(1, 6, 1, 260, device=DEVICE)}
    together = kernel.check(q, k, v, **options)
    monkeypatch.setattr(base, "_SCRATCH_FLOOR", 0)
    monkeypatch.setattr(base, "_SCRATCH_SHARE", 0)
    assert torch.equal(kernel(q, k, v, **options), together)


@pytest.mark.parametrize("value", [0.0, 2048.0])
def test_constant_inputs(kernel, value):
    q, k, v = inputs(130, 256)
    assert (kernel(q * 0, k * 0, torch.full_like(v, value)) == value).all()


def test_zero_blocks_and_channels(kernel):
    q, k, v = inputs(200, 400)
    for x in (q, k, v):
        x[:, :, :128], x[..., 5] = 0, 0
    kernel.check(q, k, v)


def test_outlier_channels(kernel):
    q, k, v = inputs(130, 512, 128)
    k[..., :4] *= 40
    q[..., :4] /= 40
    v[..., 9:25] *= 100  # these hold all the error, and that of one alone would scatter
    kernel.check(q, k, v)


def test_large_key_and_value_offsets(kernel):
    q, k, v = inputs(130, 512, 128)
    k[..., :4] += 60
    out = kernel.check(q, k, v + 8)
    assert error(out.float() - 8, exact(q, k, v + 8) - 8) < 0.05


def test_scores_that_keep_rising(kernel):
    q, k, v = inputs(70, 640)
    kernel.check(q, k, v, mask=torch.linspace(-150, 50, 640, device=DEVICE), eight_bit_bound=0.03)


@pytest.mark.parametrize("which", range(3))
def test_nan_in_the_inputs_is_not_hidden(kernel, which):
    tensors = inputs(70, 300)
    tensors[which][0, 0, 3, 1] = torch.nan
    out = kernel(*tensors)
    assert out[0, 0].isnan().any()
    assert out[0, 1].isfinite().all()


@pytest.mark.parametrize(("tokens", "dim", "block"), [(300, 64, 128), (129, 20, 64), (50, 160, 7)])
def test_block_means(tokens, dim, block):
    x = inputs(tokens, 1, dim)[0].transpose(1, 2).contiguous().transpose(1, 2)
    expected = torch.stack([part.float().mean(2) for part in x.split(block, 2)], 2)
    torch.testing.assert_close(selection.block_means(x, block), expected)
    torch.testing.assert_close(reference.block_means(x, block), expected)
    centres = x[:, :, 5:6]  # so one row has no direction
    units = (x.float() - centres) / (x.float() - centres).norm(dim=3, keepdim=True)
    expected = torch.stack([part.mean(2) for part in units.nan_to_num().split(block, 2)], 2)
    torch.testing.assert_close(selection.block_means(x, block, centres), expected)
    torch.testing.assert_close(reference.block_means(x, block, centres), expected)


@pytest.mark.parametrize(("width", "count"), [(1, 1), (37, 9), (37, 37), (600, 99), (2500, 900)])
def test_keep_highest(width, count):
    scores = torch.randn(4, width, device=DEVICE)
    scores[1] = scores[1].round()
    scores[2] = 0
    scores[3, ::2] = -torch.inf
    assert torch.equal(selection.keep_highest(scores, count), reference.keep_highest(scores, count))


def test_top_k_is_the_same_fused(kernel):
    q, k, v = inputs(260, 500, heads=4, kv_heads=2)
    call = replace(validated_inputs(q, k, v, quality=kernel.quality), pattern=TopK(0.5))
    expected = exact(q, k, v, blocks=call.arranged().blocks.kept)
    assert error(kernel.engine.attend(call), expected) < 0.02


def test_every_table_entry_divides_the_default_block():
    for table in CONFIGS.values():
        for tile in (*table.half.values(), *table.int8.values()):
            assert tile.within((128, 128)) == tile


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128])
def test_many_jobs_of_unequal_length(kernel, dim):
    q, k, v = inputs(5000, 6000, dim, heads=8, dtype=torch.bfloat16)
    blocks = torch.rand(1, 8, 40, 47, device=DEVICE) < torch.rand(1, 8, 40, 1, device=DEVICE) ** 2
    out = kernel.check(q, k, v, blocks=blocks)
    assert all(torch.equal(kernel(q, k, v, blocks=blocks), out) for _ in range(5))


@pytest.mark.gpu
def test_offsets_beyond_32_bits(kernel):
    storage = torch.empty(130 << 24, dtype=torch.float16, device=DEVICE)
    views = [storage.as_strided((1, 1, 130, 64), (0, 0, 1 << 24, 1), 64 * i) for i in range(3)]
    for view in views:
        view.normal_()
    assert torch.equal(kernel(*views), kernel(*(view.contiguous() for view in views)))


@pytest.mark.gpu
def test_a_call_can_be_captured_in_a_cuda_graph(kernel):
    """Capturing fails on a host sync, and replay is wrong after a launch on another stream."""
    q, k, v = inputs(300, 700)
    mask = torch.arange(700, device=DEVICE) < 650
    call = replace(validated_inputs(q, k, v, quality=kernel.quality, mask=mask), pattern=TopK(0.5))
    kernel.engine.attend(call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kernel.engine.attend(call)
    for x in (q, k, v):
        x.normal_()
    graph.replay()
    assert torch.equal(out, kernel.engine.attend(call))


def test_an_attention_sink_does_not_swamp_the_small_output(kernel):
    q, k, v = (x.to(DEVICE, torch.float16) for x in sink(Size(1, (1, 64, 64)), place=1365))
    kernel.check(q[:, :, :128], k, v, eight_bit_bound=0.03)


def gain_and_offset(out, expected):
    """Of a line through the results over the exact ones, less those of a perfect fit."""
    x, y = expected.flatten(), out.double().flatten()
    gain = torch.cov(torch.stack([x, y]))[0, 1] / x.var()
    return abs(gain - 1), abs(y.mean() - x.mean()) / x.std()


@pytest.mark.parametrize("faintest", [1e-4, 1e-3])
@pytest.mark.parametrize("block_size", [None, (128, 32)], ids=["dense", "runs"])
def test_faint_weights_leave_no_gain_or_offset(kernel, faintest, block_size):
    """Each tile has one strong key, and a tenth of its weight in keys under one step of a byte.
    Rounding those to nearest is off by 17 to 50%."""
    q, k, v = (torch.zeros(1, 1, tokens, 64) for tokens in (128, 4096, 4096))
    strong = torch.arange(32) * 128 + torch.randint(128, (32,))
    q[..., 0], k[..., 0] = 8, torch.empty(4096).uniform_(math.log(faintest), math.log(0.003))
    q[..., 1], k[..., strong, 0], k[..., 1] = torch.linspace(-1, 1, 128), 0, torch.randn(4096)
    signal = torch.randn(64) + 1
    v[:], v[:, :, strong] = signal, 0  # so the result is the faint keys' share of the weight
    q, k, v = (x.to(DEVICE, torch.float16) for x in (q, k, v))
    blocks = (
        {"blocks": random_blocks(q, k, block_size, 1.0), "block_size": block_size}
        if block_size
        else {}
    )
    assert max(gain_and_offset(kernel(q, k, v, **blocks), exact(q, k, v))) < 0.03


def test_the_errors_of_similar_calls_average_out(kernel):
    """As between the steps of a render. With a dither that is fixed for each key they would not."""
    if kernel.quality.value == "exact":
        pytest.skip("16 bits have no dither")
    q, k, v = inputs(64, 512, heads=1)
    q[..., 0], k[..., 0], k[:, :, ::64, 0] = 8, 0, 7
    q[..., 1:], v[:, :, ::64] = 0, 0
    steps = [v + 0.01 * torch.randn_like(v) for _ in range(8)]
    errors = torch.stack([kernel(q, k, each) - exact(q, k, each) for each in steps])
    assert errors.mean(0).norm() < 0.6 * errors.flatten(1).norm(dim=1).mean()


def test_runs_whose_values_differ_in_size_share_a_tile(kernel):
    q, k, v = qkv(128, 1024, 128, heads=1, dtype=torch.float16, device=DEVICE)
    v.view(8, 4, 32, 128)[:, 1] = 0
    v.view(8, 4, 32, 128)[:, 2] *= 3
    kernel.check(q, k, v, 0.03, blocks=random_blocks(q, k, (128, 32), 0.8), block_size=(128, 32))

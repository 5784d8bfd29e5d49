"""Every backend that is installed, for real, on the GPU. The others are skipped by name."""

from dataclasses import replace
from statistics import fmean

import pytest
import torch
from oracle import error, exact, qkv, random_blocks
from stand_ins import disabled

import attention_pilot as ap
from attention_pilot.backend_loader import loader
from attention_pilot.backend_loader.registry import BACKENDS, BY_TITLE
from attention_pilot.core.choices import Quality
from attention_pilot.core.device import local_devices
from attention_pilot.core.inputs import validated_inputs
from attention_pilot.core.layout import Layout
from attention_pilot.core.problem import Kind, Problem
from attention_pilot.patterns.fixed import Fixed

pytestmark = pytest.mark.gpu


def grouped(backends):
    return [
        pytest.param(each, marks=pytest.mark.xdist_group(each.title), id=each.title)
        for each in backends
    ]


def only(*titles):
    return pytest.mark.parametrize("backend", grouped(map(BY_TITLE.get, titles)), indirect=True)


#: One for each entry of the dropdown.
CHOSEN = ("Triton-sparse", "Sparge", "Sage", "Flash 4", "Kitchen", "PyTorch")


@pytest.fixture(params=grouped(BACKENDS))
def backend(request):
    loaded = loader.load(request.param, local_devices()[0])
    if isinstance(loaded, Problem) and loaded.kind in (Kind.MISSING, Kind.NO_KERNEL):
        pytest.skip(f"{request.param.title}: {loaded}")
    assert not isinstance(loaded, Problem), f"{loaded}\n{loaded.traceback}"
    return loaded


def call(queries=2100, keys=2111, dim=128, **options):
    q, k, v = qkv(queries, keys, dim, 4, 2, 2, torch.bfloat16, "cuda")
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k + 2, v))
    return validated_inputs(q, k, v, **{"quality": Quality.FAST, "scale": 0.07, **options})


def check(backend, call, blocks=None):
    if reason := next(backend.not_supported_reasons(call), None):
        pytest.skip(f"{backend.title} {reason}")
    before = [x.clone() for x in (call.q, call.k, call.v)]
    out = backend.run(call)
    assert all(map(torch.equal, before, (call.q, call.k, call.v)))
    assert out.dtype == call.q.dtype
    strictest = next(
        q for q in Quality if not any(backend.not_supported_reasons(replace(call, quality=q)))
    )
    bound = 0.02 if "8-bit" in backend.label(call) else max(strictest.ceiling, 0.005)
    if call.pattern and backend.always_quantises:
        bound = Quality.BALANCED.ceiling
    assert error(out, exact(*before, call.mask, call.scale, call.causal, blocks)) < bound


def test_dense(backend):
    assert not any(backend.not_supported_reasons(call()))
    check(backend, call())


def test_an_unusual_head_dim(backend):
    check(backend, call(dim=80))


@only("Sage", "Kitchen")  # they pad the head dim, and have no kernel to compile for each
@pytest.mark.parametrize("dim", [40, 96, 120, 160, 256])
def test_a_padded_head_dim_keeps_its_scale(backend, dim):
    check(backend, call(300, 320, dim, scale=None))


def test_cross_attention(backend):
    check(backend, call(keys=77))


def test_causal(backend):
    check(backend, call(keys=2100, causal=True))


@pytest.mark.parametrize("rows", [1, 2100])
@pytest.mark.parametrize("additive", [False, True])
def test_masks(backend, rows, additive):
    mask = torch.rand(2, 1, rows, 2111, device="cuda") < 0.6
    mask[:, :, 5:6] = False
    check(backend, call(mask=torch.where(mask, 0, -torch.inf).bfloat16() if additive else mask))


def test_values_beyond_fp16(backend):
    ordinary = call()
    check(backend, replace(ordinary, v=ordinary.v * 1e5))


def test_values_whose_sum_over_a_tile_is_beyond_fp16(backend):
    ordinary = call()
    check(backend, replace(ordinary, q=ordinary.q * 0, v=torch.full_like(ordinary.v, 2048)))


@pytest.mark.parametrize("shared", [{}, {"heads": 1, "batch": 1}])
def test_block_masks(backend, shared):
    dense = call()
    blocks = random_blocks(dense.q, dense.k, **shared)
    blocks[:, :, 3] = False
    check(backend, replace(dense, pattern=Fixed(dense, blocks, (128, 128))), blocks)


def test_a_density(backend):
    """Each query's weight lies in its own 128 keys, so any sound selection keeps those."""
    dense = call(2048, 2048)
    topic = torch.randn(16, 128, device="cuda").repeat_interleave(128, 0).bfloat16()
    dense = replace(dense, q=dense.q * 0.5 + topic * 1.5, k=dense.k * 0.5 + topic)
    sparse = replace(dense, pattern=ap.patterns.TopK(0.25), binding=False)
    check(backend, sparse)


@only("Kitchen")
@pytest.mark.parametrize(("start", "stop"), [(300, 4100), (0, 3800), (100, 3900)])
def test_sol_keeps_text_exact(backend, start, stop):
    """Only the text has values, and its keys score low, so Sol would never pick it."""
    dense, text = call(4100, 4100), torch.ones(4100, 1, dtype=torch.bool, device="cuda")
    text[start:stop] = False
    dense = replace(dense, q=dense.q + 0.2, k=dense.k - text.float().bfloat16(), v=dense.v * text)
    sparse = replace(dense, pattern=ap.patterns.TopK(0.1), binding=False)
    with_text = replace(sparse, layout=Layout(start, stop))
    if reason := next(backend.not_supported_reasons(with_text), None):
        pytest.skip(reason)
    expected, rows = exact(dense.q, dense.k, dense.v, scale=0.07), text[:, 0]
    out = backend.run(with_text)
    assert error(out[:, :, rows], expected[:, :, rows]) < 0.05
    assert error(out, expected) < 0.5 * error(backend.run(sparse), expected)


def test_a_warm_call_never_waits_for_the_gpu():
    q, k, v = qkv(9000, 9000, 128, dtype=torch.bfloat16, device="cuda")
    options = {"quality": "balanced", "pattern": ap.patterns.TopK(0.2), "report": ap.Report()}
    options["backend"] = "triton-sparse"
    ap.attention(q, k, v, **options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        ap.attention(q, k, v, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert "8-bit at 21.1% density x2. No fallbacks." in options["report"].summary()
    assert options["report"].errors.checked_calls == 2


def inputs(queries=256, keys=256):
    return qkv(queries, keys, 128, dtype=torch.bfloat16, device="cuda")


def chosen(backend, *tensors, **options):
    """What a user gets who picks this backend, with the guard and every fallback."""
    return ap.attention(*tensors, backend=backend.choice.value, quality="balanced", **options)


@only(*CHOSEN)
def test_zeros_give_no_nan(backend):
    q, k, v = inputs()
    assert not chosen(backend, q, k * 0, v * 0, report=ap.Report()).any()
    for x in (q, k, v):
        x[:, :, :128] = 0
    assert error(chosen(backend, q, k, v, report=ap.Report()), exact(q, k, v)) < 0.05


@only(*CHOSEN)
@pytest.mark.parametrize("additive", [False, True])
def test_no_choice_drops_a_mask(backend, additive):
    q, k, v = inputs()
    v[:, :, :128], v[:, :, 128:] = 1, -1
    mask = torch.arange(256, device="cuda") < 128
    mask = torch.where(mask, 0, -torch.inf).bfloat16() if additive else mask
    out = chosen(backend, q * 0, k, v, mask=mask, check=False)
    assert error(out, torch.ones_like(out)) < 0.02


@only(*CHOSEN)
@pytest.mark.parametrize(("gain", "offset"), [(40, 0), (1, 60)])
def test_outlier_channels_stay_within_the_ceiling(backend, gain, offset):
    q, k, v = inputs(128, 512)
    q[..., :4] /= gain
    k[..., :4] = k[..., :4] * gain + offset
    out = chosen(backend, q, k, v, report=(report := ap.Report()))
    heads = zip(out.split(1, 1), exact(q, k, v).split(1, 1), strict=True)
    assert fmean(error(*head) for head in heads) < 0.05
    assert not disabled(report), report.summary()


@only(*CHOSEN)
def test_a_cuda_graph_replays_on_new_inputs(backend):
    tensors, report = inputs(), ap.Report()
    chosen(backend, *tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = chosen(backend, *tensors, report=report)
    for x in tensors:
        x.normal_()
    graph.replay()
    assert error(out, exact(*tensors)) < 0.02, report.summary()
    assert not disabled(report), report.summary()


@only("Sparge", "Sage", "Kitchen")
def test_keys_that_outgrow_32_bits_once_padded(backend):
    """Each query's weight lies on one of the last keys, where a wrapped offset would miss it."""
    k = torch.randn(1, 56, 299_521, 128, dtype=torch.bfloat16, device="cuda")
    q = k[:, :, -256:] * 3
    large = validated_inputs(q, k, k, quality=Quality.FAST)
    assert not any(backend.not_supported_reasons(large))
    assert error(backend.run(large), k[:, :, -256:]) < 0.05


@only("Sparge", "Sage", "Flash 4", "Kitchen", "PyTorch cuDNN", "PyTorch")
def test_rows_further_apart_than_32_bits_reach(backend):
    storage = torch.empty(192 << 24, dtype=torch.bfloat16, device="cuda")
    shape, strides = (1, 2, 192, 128), (192 << 24, 128, 1 << 24, 1)
    q, k, v = (storage.as_strided(shape, strides, 256 * i).normal_() for i in range(3))
    check(backend, validated_inputs(q, k, v, quality=Quality.FAST))

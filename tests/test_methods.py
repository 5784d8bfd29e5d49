"""The published methods against their definitions, through the library.

`attend` runs a case in PyTorch, and with a GPU also on every backend that skips blocks. Without
one, the bundled kernels run a case of each method in Triton's interpreter and in cuda_emulator.
"""

import math
import re
from dataclasses import replace

import cuda_emulator
import definitions as define
import pytest
import torch
from oracle import DEVICE, error, exact, qkv
from stand_ins import gpu

import attention_pilot as ap
from attention_pilot.backend_loader import loader
from attention_pilot.backend_loader.backends import flash, sparge
from attention_pilot.backend_loader.backends.pytorch import Chunked
from attention_pilot.core.choices import Quality
from attention_pilot.core.device import describe
from attention_pilot.core.inputs import validated_inputs
from attention_pilot.kernels.engines import Sm80Engine, TritonEngine
from attention_pilot.patterns import (
    ChunkAware,
    FlashVSR,
    SlidingTile,
    Sparge,
    SpargeTuner,
    SparseLinear,
    TopK,
    VideoSparse,
    tiled,
)

ON_GPU = [
    pytest.param(name, marks=pytest.mark.gpu) for name in ("triton-sparse", "flash", "sparge")
]


def moved(pattern, device):
    gate = getattr(pattern, "gate", None)
    return pattern if gate is None else replace(pattern, gate=gate.to(device))


def inputs(*shape, **options):
    """float32 that float16 holds exactly, so that every precision selects from the same scores."""
    return [x.half().float() for x in qkv(*shape, **options)]


@pytest.fixture(params=["cpu", *ON_GPU])
def attend(request):
    """Checks a pattern against the expected result."""
    on_cpu = request.param == "cpu"
    device, dtype = ("cpu", torch.float32) if on_cpu else ("cuda", torch.float16)
    quality, bound = ("high", 0.06) if request.param == "sparge" else ("exact", 0.004)

    def attend(pattern, q, k, v, expected, mask=None, **options):
        tensors = [x.to(device, dtype) for x in (q, k, v)]
        before = [x.clone() for x in tensors]
        out = ap.attention(
            *tensors, pattern=moved(pattern, device), backend="auto" if on_cpu else request.param,
            quality=quality, mask=None if mask is None else mask.to(device), **options,
        )  # fmt: skip
        assert out.dtype == dtype and all(map(torch.equal, before, tensors))
        assert error(out.cpu(), expected) < (1e-5 if on_cpu else bound)

    return attend


@pytest.mark.parametrize(
    ("grid", "tile", "window"),
    [
        ((7, 17, 11), (2, 4, 8), (3, 3, 1)),  # partial tiles on every axis, in blocks of 64
        ((13, 9, 17), (6, 8, 8), (1, 1, 1)),  # the published tile, in blocks of 128
        ((4, 16, 24), (2, 8, 8), (1, 2, 1)),  # whole tiles; an even window as long as its axis
        ((9, 5, 7), (1, 2, 3), (4, 1, 99)),  # tiles too small for a kernel; an even window
        ((1, 30, 30), (6, 8, 8), (3, 3, 3)),  # an image
    ],
)
def test_sliding_tile(attend, grid, tile, window):
    q, k, v = inputs(math.prod(grid), math.prod(grid))
    mask = define.sliding_tile(grid, tile, [window])
    assert not mask.all()
    attend(SlidingTile(grid, tile, window), q, k, v, exact(q, k, v, mask))


@pytest.mark.parametrize(("before", "after"), [(0, 0), (70, 0), (0, 9), (5, 131)])
@pytest.mark.parametrize("padding", [None, torch.bool, torch.float32])
def test_sliding_tile_with_text_and_a_window_for_each_head(attend, before, after, padding):
    grid, tile, windows = (5, 9, 10), (2, 4, 8), [(1, 1, 1), (3, 1, 2), (1, 3, 1), (9, 9, 9)]
    tokens = before + 450 + after
    q, k, v = inputs(tokens, tokens, heads=4, kv_heads=2, batch=2)
    live = torch.rand(2, 1, 1, tokens) < (0.8 if padding else 2)
    mask = {None: None, torch.bool: live, torch.float32: torch.where(live, 0.0, -65504.0)}[padding]
    seen = define.with_text(define.sliding_tile(grid, tile, windows), before, after) & live
    layout = ap.Layout(before, before + 450)
    expected = exact(q, k, v, seen if padding != torch.float32 else mask.where(seen, -1e9), 0.2)
    attend(SlidingTile(grid, tile, windows), q, k, v, expected, mask, layout=layout, scale=0.2)


def test_sliding_tile_states_its_density_and_runs_dense_when_that_is_whole():
    assert SlidingTile((30, 48, 80)).density == 27 / 300
    q, k, v = qkv(240, 240)
    report, whole = ap.Report(), SlidingTile((4, 6, 10), (2, 2, 2), (2, 3, 5))
    assert error(ap.attention(q, k, v, pattern=whole, report=report), exact(q, k, v)) < 1e-5
    assert "chunked" not in report.summary()


def masks_of(pattern, q, k):
    """What the pattern hands to a backend: the blocks of each group of heads."""
    found = []

    def note(call):
        found.append(call.arranged().blocks.kept)
        return call.q

    pattern.compute(replace(validated_inputs(q, k, k), pattern=pattern), note)
    return found


def test_heads_whose_windows_cover_the_same_tiles_share_a_mask():
    q = torch.zeros(1, 24, 12 * 24 * 24, 1)
    windows = [(2, 1, 1), (3, 1, 1), (10**400, 1, 1)] * 8
    (kept,) = masks_of(SlidingTile((12, 24, 24), window=windows), q, q)
    assert kept.shape == (1, 1, 54, 54) and kept.sum() == 54 * 6


@pytest.mark.parametrize(
    ("pattern", "queries", "keys"),
    [
        (VideoSparse((5, 9, 11), 0.01), 495, 495),  # one tile of 18
        (VideoSparse((4, 4, 8), 0.6), 128, 128),  # both tiles
        (SlidingTile((7, 17, 9), window=(1, 1, 1)), 1071, 1071),  # edge tiles take fewer blocks
        (SlidingTile((13, 25, 9), window=[(1, 3, 1), (3, 1, 2)]), 2925, 2925),
        (ChunkAware(128, 12, 1.0, 1.0, keep_frames=3), 256, 1536),  # 5 of 12 frames are eligible
        (SparseLinear(0.3), 300, 300),
        (TopK(0.1), 300, 300),
    ],
)
def test_the_density_reported_is_the_one_reached(pattern, queries, keys):
    q, k, v = qkv(queries, keys, 8)
    (kept,), report = masks_of(pattern, q, k), ap.Report()
    ap.attention(q, k, v, pattern=pattern, report=report)
    reported = float(re.search(r"at ([\d.]+)% density", report.summary())[1])
    assert reported == pytest.approx(100 * kept.float().mean().item(), abs=0.06)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("grid", "tile"), [((5, 9, 11), (4, 4, 4)), ((8, 8, 16), (4, 4, 8))])
def test_video_sparse(attend, grid, tile, gated):
    q, k, v = inputs(math.prod(grid), math.prod(grid), heads=4, kv_heads=2, batch=2)
    gate = torch.randn_like(q) if gated else None
    expected = exact(q, k, v, define.video_sparse(q, k, grid, tile, 0.3))
    if gated:
        tiles = define.numbered(define.tile_of_each_token(grid, tile))
        expected += gate * define.coarse_branch(q, k, v, tiles)
    attend(VideoSparse(grid, 0.3, tile, gate), q, k, v, expected)


def test_video_sparse_with_padded_text(attend):
    """Text takes no part of the budget. Its padding, here a tile and a half, reaches no branch."""
    grid, text = (5, 6, 9), 150
    q, k, v = inputs(420, 420)
    gate, live = torch.randn_like(q), torch.ones(420, dtype=torch.bool)
    live[100:text] = False
    k[:, :, ~live] = v[:, :, ~live] = 1000
    visual = define.video_sparse(q[:, :, text:], k[:, :, text:], grid, (4, 4, 4), 0.25)
    tiles = define.numbered(define.tile_of_each_token(grid, (4, 4, 4)))
    groups = torch.cat([define.runs(text, 64), tiles + 3])
    expected = exact(q, k, v, define.with_text(visual, text, 0) & live)
    expected += gate * define.coarse_branch(q, k, v, groups, live)
    attend(VideoSparse(grid, 0.25, gate=gate), q, k, v, expected, live, layout=ap.Layout(text, 420))


@pytest.mark.parametrize("features", [None, "softmax", "elu", "relu"])
@pytest.mark.parametrize("block_size", [(64, 64), (128, 64)])
def test_sparse_linear(attend, features, block_size):
    q, k, v = inputs(333, 701, heads=4, kv_heads=2, batch=2)
    k += 3
    projection = features and (torch.randn(64, 64) / 8, torch.randn(64) / 50)
    expected = exact(q, k, v, define.sparse_linear(q, k, 0.35, block_size))
    if features:
        expected += define.linear_branch(q, k, v, features, *projection)
    pattern = SparseLinear(0.35, block_size, features or "softmax", projection)
    attend(pattern, q, k, v, expected)
    assert pattern.sparsity(701) == 1 - 3 / 11


def test_the_linear_branch_skips_padding_and_does_not_overflow_float16():
    q, k, v = qkv(64, 70_000, 8, heads=1, dtype=torch.float16)
    v += 2
    live, weight = torch.arange(70_000) < 69_000, torch.eye(8) * 100
    v[:, :, ~live] = -6e4
    pattern = SparseLinear(1.0, features="elu", projection=(weight, None))
    k_live, v_live = k[:, :, live], v[:, :, live]
    expected = exact(q, k_live, v_live) + define.linear_branch(
        q, k_live, v_live, "elu", weight, None
    )
    assert error(ap.attention(q, k, v, pattern=pattern, mask=live), expected) < 0.01


@pytest.mark.parametrize("frame_tokens", [128, 150, 40])  # whole blocks, straddled, several in one
@pytest.mark.parametrize(("past", "keep"), [(2, (6, 1, 2)), (10, (6, 1, 2)), (12, (3, 1, 2))])
def test_chunk_aware(attend, frame_tokens, past, keep):
    q, k, v = inputs(2 * frame_tokens, (past + 2) * frame_tokens, heads=4, kv_heads=2)
    sparsity = define.chunk_sparsity(past + 2, 2, 15, 0.55, 0.9)
    mask = define.chunk_aware(q, k, frame_tokens, sparsity, 64, *keep)
    pattern = ChunkAware(frame_tokens, 15, 0.45, 0.1, *keep, block_size=(64, 64))
    attend(pattern, q, k, v, exact(q, k, v, mask))


def densities_by_chunk(pattern, chunks):
    found = []

    def note(call):
        found.append(call.pattern.density if call.pattern else 1.0)

    for cached, past in chunks:
        q, k, v = qkv(3 * 1536, (cached + 3) * 1536, 1, heads=1)
        replace(pattern, past_frames=past).compute(validated_inputs(q, k, v), note)
    return found


def test_the_chunk_schedule_is_the_published_one_and_is_clamped():
    chunks = [(past, None) for past in range(0, 21, 3)]
    first, *rest = densities_by_chunk(ChunkAware(1536, 21, block_size=(64, 64)), chunks)
    assert first == 1 and rest == sorted(rest, reverse=True)
    assert (round(1 - rest[0], 2), round(1 - rest[-1], 2)) == (0.83, 0.90)
    assert densities_by_chunk(ChunkAware(1536, 21, 0.9), chunks)[1] == 1  # unclamped: 1.37
    assert densities_by_chunk(ChunkAware(1536, 21, 0.001, 0.9), chunks)[1] == round(1 / 72, 4)


def test_the_chunk_schedule_follows_a_cache_that_forgets():
    pattern = ChunkAware(1536, 60, block_size=(64, 64), cache_frames=12)
    wanted = 1 - define.chunk_sparsity(48, 3, 60, 0.88, 0.98, cache=12)
    assert densities_by_chunk(pattern, [(9, 45)]) == [round(int(wanted * 288) / 288, 4)]


def alike(*shape, **options):
    q, k, v = inputs(*shape, **options)
    return define.clustered(q).half().float(), (define.clustered(k) + 2).half().float(), v


@pytest.mark.parametrize("block_size", [(128, 64), (64, 128), (128, 128)])
@pytest.mark.parametrize(
    "thresholds",
    [
        {"top_k": [0.3] * 4, "similarity": [-0.1] * 4},
        {"top_k": [0.0, 0.2, 0.5, 1.0], "similarity": [0.12, 0.12, -1, 0.3]},
        {"cdf": [0.5, 0.9, 0.01, 1.0], "similarity": [0.12, -1, 0.1, 0.2], "sink": True},
        {"cdf": [0.6] * 4, "similarity": [1.0, 0.15, 0.15, 0.15]},
    ],
)
def test_sparge(attend, block_size, thresholds):
    q, k, v = alike(450, 901, heads=4, kv_heads=2, batch=2)
    mask = define.sparge(q, k, block_size, **thresholds)
    assert not mask.all()
    attend(Sparge(**thresholds, block_size=block_size), q, k, v, exact(q, k, v, mask))


@pytest.mark.parametrize("pattern", [Sparge(cdf=0.2), Sparge(0.2), SparseLinear(0.2, (128, 128))])
def test_methods_in_token_order_keep_text_dense(pattern):
    q, k, v = alike(896, 896)
    out = ap.attention(q, k, v, pattern=pattern, layout=ap.Layout(128, 768))
    thresholds = {"cdf": [0.2] * 2} if getattr(pattern, "cdf", None) else {"top_k": [0.2] * 2}
    visual = define.sparge(q, k, (128, 128), [-1, -1], **thresholds)[..., 128:768, 128:768]
    assert error(out, exact(q, k, v, define.with_text(visual, 128, 128))) < 1e-5


def test_sparge_spends_nothing_on_hidden_blocks():
    q, k, v = alike(512, 512)
    live = torch.arange(512) >= 384
    out = ap.attention(q, k, v, pattern=Sparge(top_k=0.25), mask=live)
    assert error(out, exact(q, k, v, live)) < 1e-5


def l1(out, expected):
    return ((out - expected).abs().sum((2, 3)) / expected.abs().sum((2, 3))).amax(0)


def test_tuned_thresholds_meet_the_bound_on_every_call_seen():
    calls = []
    for _ in range(2):
        q, k, v = qkv(500, 2000, 32, heads=3, device=DEVICE)
        q[:, :2], k[:, :2] = (define.clustered(x[:, :2].cpu(), 128, (0.2, 0.5)) for x in (q, k))
        q[:, 0] *= 3  # a head with sharp attention, a milder one, and one of noise
        calls.append((q, k, v))
    densities = {}
    for bound in (0.03, 0.2):
        tuner = SpargeTuner(bound)
        for q, k, v in calls:
            assert error(ap.attention(q, k, v, pattern=tuner), exact(q, k, v)) < 1e-3
        tuned = tuner.result()
        assert tuned.cdf[0] < 1 and tuned.cdf[2] == 1
        for q, k, v in calls:
            q, k, v = q.cpu(), k.cpu(), v.cpu()
            mask = define.sparge(q, k, (128, 128), tuned.similarity, cdf=tuned.cdf, sink=True)
            errors = l1(exact(q, k, v, mask), exact(q, k, v))
            assert errors.max() < bound
        assert errors[0] > bound / 10
        densities[bound] = mask.float().mean()
    assert densities[0.2] < densities[0.03] < 0.9


@pytest.mark.parametrize(
    ("grid", "cached", "ratio", "side"),
    [((2, 24, 32), 4, 0.6, 3), ((3, 19, 27), 2, 0.3, 2), ((4, 16, 24), 0, 9.0, 3)],
)
def test_flash_vsr(attend, grid, cached, ratio, side):
    q, k, v = inputs(math.prod(grid), (grid[0] + cached) * grid[1] * grid[2], batch=2)
    mask = define.flash_vsr(q, k, grid, ratio, side)
    assert not mask.all()
    attend(FlashVSR(grid, ratio, side), q, k, v, exact(q, k, v, mask))


def test_flash_vsr_leaves_rows_empty_and_takes_tokens_by_window(attend):
    q, k, v = inputs(1536, 3072)
    of_rows, of_keys = (
        define.numbered(define.tile_of_each_token((frames, 24, 32), (2, 8, 8))) for frames in (2, 4)
    )
    # Six windows of queries have a taste in keys, so their sharp rows take the whole budget.
    tastes = torch.randn(36, q.shape[3]) * (torch.arange(36)[:, None] >= 6)
    q, k = ((x + tastes[of]).half().float() for x, of in ((q, of_rows), (k, of_keys + 12)))
    mask = define.flash_vsr(q, k, (2, 24, 32), 0.05, 11)
    assert not mask.any(3).all()
    rows, keys = of_rows.argsort(stable=True), of_keys.argsort(stable=True)
    expected = exact(q, k, v, mask)[:, :, rows]
    pattern = FlashVSR((2, 24, 32), 0.05, windowed=True)
    attend(pattern, q[:, :, rows], k[:, :, keys], v[:, :, keys], expected)


def test_flash_vsr_scales_its_ratio_with_the_resolution():
    q, k, v = qkv(2 * 96 * 160, 2 * 96 * 160, 2, heads=1)  # 1536 x 2560 pixels: the ratio is 1/2
    counts = []

    def count(call):
        counts.append(int(call.arranged().blocks.kept.sum()))
        return call.q

    FlashVSR((2, 96, 160), local_range=99).compute(validated_inputs(q, k, v), count)
    assert counts == [240**2 // 2 - 1]


def every_method():
    """Each with q, k, v and its expected result: 4 heads, and few tokens for the interpreter."""
    grid, tile = (3, 6, 9), (4, 4, 4)
    q, k, v = alike(162, 162, heads=4, kv_heads=2)
    windows = [(1, 1, 1), (1, 3, 1), (1, 1, 3), (1, 1, 1)]
    mask = define.sliding_tile(grid, tile, windows)
    yield SlidingTile(grid, tile, windows), (q, k, v), exact(q, k, v, mask)
    gate = torch.randn_like(q)
    coarse = define.coarse_branch(q, k, v, define.numbered(define.tile_of_each_token(grid, tile)))
    fine = exact(q, k, v, define.video_sparse(q, k, grid, tile, 0.3))
    yield VideoSparse(grid, 0.3, gate=gate), (q, k, v), fine + gate * coarse
    q, k, v = alike(100, 450, heads=4, kv_heads=2)
    projection = (torch.randn(64, 64) / 8, None)
    sparse = exact(q, k, v, define.sparse_linear(q, k, 0.3, (64, 64)))
    linear = define.linear_branch(q, k, v, "softmax", *projection)
    yield SparseLinear(0.3, projection=projection), (q, k, v), sparse + linear
    mask = define.chunk_aware(q, k, 50, define.chunk_sparsity(9, 2, 9, 0.7, 0.8), 64, 4, 1, 1)
    yield ChunkAware(50, 9, 0.3, 0.2, 4, 1, 1, (64, 64)), (q, k, v), exact(q, k, v, mask)
    thresholds = {"top_k": [0.2, 0.3, 0.4, 0.5], "similarity": [-1, 0.15, 0.15, -1]}
    mask = define.sparge(q, k, (128, 64), **thresholds)
    yield Sparge(**thresholds, block_size=(128, 64)), (q, k, v), exact(q, k, v, mask)
    q, k, v = alike(2 * 7 * 13, 4 * 7 * 13, heads=4, kv_heads=2)
    mask = define.flash_vsr(q, k, (2, 7, 13), 1.0, 3)
    yield FlashVSR((2, 7, 13), 1.0, 3), (q, k, v), exact(q, k, v, mask)


@pytest.fixture(
    params=range(6), ids=["STA", "VSA", "SLA", "chunk-aware", "Sparge", "FlashVSR"], scope="module"
)
def case(request):
    torch.manual_seed(0)
    return list(every_method())[request.param]


@pytest.mark.parametrize(
    ("engine_type", "quality", "bound"),
    [
        (TritonEngine, Quality.EXACT, 0.004),
        (TritonEngine, Quality.HIGH, 0.04),
        (Sm80Engine, Quality.HIGH, 0.04),
    ],
)
def test_on_the_bundled_kernels(case, engine_type, quality, bound, monkeypatch):
    pytest.importorskip("triton")
    if engine_type is Sm80Engine and DEVICE == "cpu":
        cuda_emulator.install(monkeypatch)
    pattern, tensors, expected = case
    engine = engine_type(gpu("sm89"))
    call = validated_inputs(*(x.to(DEVICE, torch.float16) for x in tensors), quality=quality)
    pattern = moved(pattern, DEVICE)
    out = pattern.compute(replace(call, pattern=pattern), engine.attend)
    assert error(out.cpu(), expected) < bound


def test_heads_may_be_computed_apart(case, monkeypatch):
    """By a method to bound its memory, by the dispatcher out of memory, and by a caller."""
    pattern, tensors, expected = case
    halves = [
        ap.attention(
            *(x.chunk(2, 1)[half] for x in tensors),
            pattern=pattern.for_heads(slice(2 * half, 2 * half + 2)),
        )
        for half in (0, 1)
    ]
    assert error(torch.cat(halves, 1), expected) < 1e-5
    run = Chunked.run

    def short_of_memory(self, call):
        if call.heads > 2:
            raise torch.OutOfMemoryError
        return run(self, call)

    monkeypatch.setattr(Chunked, "run", short_of_memory)
    assert error(ap.attention(*tensors, pattern=pattern, report=ap.Report()), expected) < 1e-5
    monkeypatch.setattr(tiled, "_SCRATCH", 1)
    tokens_first = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors]
    assert error(ap.attention(*tokens_first, pattern=pattern, report=ap.Report()), expected) < 1e-5


def test_gradients_flow_even_after_a_call_in_inference_mode(case):
    pattern, (q, k, v), _ = case
    with torch.inference_mode():
        ap.attention(q, k, v, pattern=pattern)
    direction, v = torch.randn_like(v), v.clone().requires_grad_()
    q = q.clone().requires_grad_()
    ap.attention(q, k, v, pattern=pattern).sum().backward()
    with torch.no_grad():  # the result is linear in v
        change = ap.attention(q, k, direction, pattern=pattern).sum()
    assert (v.grad * direction).sum().item() == pytest.approx(change.item(), rel=1e-3)
    assert q.grad.isfinite().all() and q.grad.any()


@pytest.mark.gpu
def test_no_method_waits_for_the_gpu(case):
    pattern, tensors, _ = case
    tensors, pattern = [x.to("cuda", torch.float16) for x in tensors], moved(pattern, "cuda")
    options = {"pattern": pattern, "backend": "triton-sparse", "check": False}
    ap.attention(*tensors, **options)
    report = ap.Report()
    torch.cuda.set_sync_debug_mode("error")
    try:
        ap.attention(*tensors, **options, report=report)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not report.fallbacks


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "kind"), [("sparge", sparge.Sparge), ("flash", flash.Flash4)])
@pytest.mark.parametrize(
    "pattern",
    [
        SlidingTile((6, 16, 32), window=(1, 1, 3)),
        VideoSparse((6, 16, 32), 0.3, (2, 8, 8)),
        SparseLinear(0.3, (128, 128)),
        ChunkAware(512, 9),
        Sparge(cdf=0.5),
        FlashVSR((6, 16, 32), 1.0),
    ],
    ids=lambda pattern: type(pattern).__name__,
)
def test_other_backends_take_whole_blocks(backend, kind, pattern):
    device = describe(torch.device("cuda"))
    if not isinstance(loader.load(kind, device), kind) or 100 <= device.sm < 120:
        pytest.skip(f"{kind.title} takes no such blocks here")
    keys = 4608 if isinstance(pattern, ChunkAware) else 3072
    tensors, report = qkv(3072, keys, dtype=torch.float16, device="cuda"), ap.Report()
    out = ap.attention(*tensors, pattern=pattern, backend=backend, quality="high", report=report)
    assert report.summary().startswith(kind.title)
    assert (
        error(out.cpu(), ap.attention(*(x.cpu().float() for x in tensors), pattern=pattern)) < 0.06
    )


def test_methods_read_no_value_of_a_tensor(case):
    """So they cannot wait for a GPU: tensors on the meta device have no values."""
    pattern, tensors, _ = case
    call = validated_inputs(*(x.to("meta") for x in tensors))
    pattern, asked = moved(pattern, "meta"), []

    def attend(part):
        asked.append(part.arranged().blocks.kept)
        return part.empty_output()

    assert pattern.compute(replace(call, pattern=pattern), attend).shape == call.q.shape
    assert asked[0].is_meta and asked[0].dtype == torch.bool


@pytest.mark.parametrize("options", [{"causal": True}, {"mask": torch.rand(120, 120) < 0.8}])
@pytest.mark.parametrize(
    "pattern",
    [SlidingTile((2, 6, 10), (1, 2, 2)), SparseLinear(projection=(torch.eye(64), None))],
)
def test_a_mask_that_cannot_be_taken_along_makes_the_call_dense(pattern, options):
    q, k, v = qkv(120, 120)
    report = ap.Report()
    out = ap.attention(q, k, v, pattern=pattern, report=report, **options)
    assert error(out, exact(q, k, v, **options)) < 1e-5
    assert "takes neither causality nor a mask" in report.summary()


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: SlidingTile((6, 20)), {}, "grid must be three positive integers"),
        (lambda: SlidingTile((2, 6, 10), (0, 8, 8)), {}, "tile must be three"),
        (lambda: SlidingTile((2, 6, 10), window=[(3, 3, 3), (3, 3)]), {}, "window must be three"),
        (lambda: SlidingTile((2, 6, 10), window=[(1, 1, 1)] * 3), {}, "for 3 heads, not 2"),
        (lambda: SlidingTile((2, 6, 9)), {}, "108 tokens, but there are 120 .* layout="),
        (lambda: VideoSparse((2, 6, 9)), {"layout": ap.Layout(0, 108, (2, 9, 6))}, "does not fit"),
        (lambda: VideoSparse((2, 6, 10), 0), {}, "density must be above 0"),
        (lambda: VideoSparse((2, 6, 10), gate=torch.ones(1, 120, 2, 64)), {}, "gate must be"),
        (lambda: SparseLinear(features="hedgehog"), {}, "Choose from: softmax, elu, relu"),
        (lambda: SparseLinear(projection=torch.eye(64)), {}, r"\(weight, bias\)"),
        (lambda: SparseLinear(projection=(torch.eye(128), None)), {}, "the head dim is 64"),
        (lambda: ChunkAware(50, 9), {}, "whole frames of 50 tokens"),
        (lambda: ChunkAware(10, 9), {}, "12 frames, of only 9"),
        (lambda: ChunkAware(10, 20, keep_frames=2), {}, "more than keep_frames"),
        (lambda: Sparge(), {}, "either top_k or cdf"),
        (lambda: Sparge(cdf=math.nan), {}, "cdf must be from 0 to 1"),
        (lambda: Sparge(cdf=[0.5] * 3), {}, "for 3 heads, not 2"),
        (lambda: Sparge(cdf=[0.5] * 2, similarity=[0] * 3), {}, "different numbers of heads"),
        (lambda: SpargeTuner().result(), {}, "seen no call"),
        (lambda: Sparge(cdf=0.5, block_size=(True, True)), {}, "two positive integers"),
        (lambda: TopK(0.5, (128, 2**63)), {}, "block_size is limited to 16,777,216"),
        (lambda: TopK(10**400), {}, "density must be above 0 and at most 1"),
        (lambda: SlidingTile((2, 6, 10), (10**400, 1, 1)), {}, r"tile is limited to .{,70}$"),
        (lambda: VideoSparse((2, 6, 10), tile=(999, 999, 999)), {}, "limited to 65,536 tokens"),
        (lambda: ChunkAware(10, 2**70), {}, "frames is limited to"),
        (lambda: FlashVSR((2, 6, 10), local_range=2**70), {}, "local_range is limited to"),
        (lambda: FlashVSR((2, 6, 10), 10**400), {}, "ratio must be"),
        (lambda: FlashVSR((2, 6, 10), -1), {}, "ratio must be"),
        (lambda: FlashVSR((2, 6, 10), windowed=True), {}, "whole 2 x 8 x 8 windows"),
    ],
)
def test_bad_settings_are_named(make, options, message):
    with pytest.raises(ValueError, match=message):
        ap.attention(*qkv(120, 120), pattern=make(), **options)

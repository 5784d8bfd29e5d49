"""The public functions, on whatever device is here."""

from functools import partial

import pytest
import stand_ins
import torch
from oracle import DEVICE, error, exact, qkv, random_blocks
from stand_ins import disabled
from torch.utils.checkpoint import checkpoint

import attention_pilot as ap
from attention_pilot.core.inputs import validated_inputs
from attention_pilot.kernels import reference

CASES = ("plain", "bool", "additive", "causal", "causal and mask")
#: The cases that each backend computes itself. The others fall back.
TAKES = {
    "Sparge": ("plain",),
    "Triton-sparse": CASES,
    "Sage": ("plain", "causal"),
    "Flash": ("plain", "causal"),
    "Kitchen": ("plain", "bool", "additive"),
    "PyTorch": ("plain", "bool", "additive", "causal"),
}
DTYPE = torch.float16 if DEVICE == "cuda" else torch.float32
ROUNDING = 0.001 if DEVICE == "cuda" else 1e-5


def inputs(*shape, **options):
    return qkv(*shape, dtype=DTYPE, device=DEVICE, **options)


@pytest.fixture
def every_backend(request):
    """Without a GPU: a pretended one, with Triton's interpreter and stand-ins."""
    if DEVICE == "cpu":
        request.getfixturevalue("pretend")("sm89")
        site = request.getfixturevalue("site")
        site.add("spas_sage_attn", stand_ins.sparge("fork", [89], (128, 64)))
        site.add("sageattention", stand_ins.sage())
        site.add("flash_attn", stand_ins.flash("dropout_p"))
        site.add("comfy_kitchen", stand_ins.KITCHEN)


@pytest.mark.parametrize("backend", TAKES)
@pytest.mark.parametrize("case", CASES)
def test_every_backend_name_gives_the_same_function(every_backend, backend, case):
    q, k, v = qkv(150, 150, heads=4, kv_heads=2, batch=2, dtype=torch.float16, device=DEVICE)
    options = {"scale": 0.2, "causal": "causal" in case}
    if case in ("bool", "causal and mask"):
        options["mask"] = torch.rand(2, 1, 150, 150, device=DEVICE) < 0.5
        options["mask"][:, :, 5] = False
    if case == "additive":
        options["mask"] = torch.randn(4, 1, 150, device=DEVICE, dtype=q.dtype)
    for quality, bound in (("exact", 0.001), ("balanced", 0.05)):
        report = ap.Report()
        out = ap.attention(q, k, v, backend=backend, quality=quality, report=report, **options)
        assert out.dtype == q.dtype and error(out, exact(q, k, v, **options)) < bound
    (ran,) = report.calls
    if DEVICE == "cpu":  # on a GPU it depends on what is installed
        assert ran.startswith(backend) == (case in TAKES[backend]), report.summary()


@pytest.mark.parametrize("block_size", [(128, 128), (64, 128), (16, 50), (1000, 1000)])
@pytest.mark.parametrize("shared", [{}, {"heads": 1, "batch": 1}])
def test_block_sparse_attention(block_size, shared):
    q, k, v = inputs(300, 333, heads=4, kv_heads=2, batch=2)
    blocks = random_blocks(q, k, block_size, **shared)
    blocks[:, :, 0, 0], blocks[:, :, 1:2] = True, False
    out = ap.block_sparse_attention(q, k, v, blocks, block_size=block_size, scale=0.1)
    assert error(out, exact(q, k, v, scale=0.1, blocks=blocks, block_size=block_size)) < ROUNDING
    assert not out[:, :, block_size[0] : 2 * block_size[0]].any()


@pytest.mark.parametrize(("density", "count"), [(0.01, 1), (0.4, 2), (0.5, 3), (1, 5)])
@pytest.mark.parametrize("scale", [0.125, -0.125])
def test_top_k_keeps_the_blocks_with_the_highest_pooled_scores(density, count, scale):
    q, k, v = inputs(300, 600, heads=4, kv_heads=2)
    pooled = [torch.stack([b.double().mean(2) for b in x.split(128, 2)], 2) for x in (q, k)]
    scores = pooled[0] @ pooled[1].repeat_interleave(2, 1).mT * scale
    blocks = scores >= scores.topk(count).values[..., -1:]
    out = ap.attention(q, k, v, pattern=ap.patterns.TopK(density), scale=scale)
    assert error(out, exact(q, k, v, scale=scale, blocks=blocks)) < ROUNDING


def test_top_k_spends_nothing_on_hidden_blocks():
    q, k, v = inputs(256, 512)
    k[:, :, 256:] += 3 * q.mean()  # the hidden blocks would score highest
    pattern, mask = ap.patterns.TopK(0.5), torch.arange(512, device=DEVICE) < 256
    for hiding in ({"mask": mask}, {"mask": mask.expand(256, -1).clone()}, {"causal": True}):
        out = ap.attention(q, k, v, pattern=pattern, **hiding)
        assert error(out, exact(q, k, v, **hiding)) < ROUNDING


def test_the_reference_works_in_chunks(monkeypatch):
    monkeypatch.setattr(reference.attention, "_SCORES_AT_ONCE", 5000)
    q, k, v = qkv(dtype=torch.float64)
    options = {"mask": torch.randn(150, 200), "causal": True}
    out = reference.attend(validated_inputs(q, k, v, **options))
    assert error(out, exact(q, k, v, **options)) < 1e-12


def test_gradients_flow():
    q, k, v = inputs(130, 260)
    q.requires_grad_()
    blocks = random_blocks(q, k, density=0.7)
    out = ap.block_sparse_attention(q, k, v, blocks, backend="triton-sparse")
    (found,) = torch.autograd.grad(out.sum(), q)
    blocks[..., 0] |= ~blocks.any(3)  # the oracle has no gradient through an empty row
    (expected,) = torch.autograd.grad(exact(q, k, v, blocks=blocks).sum(), q)
    assert error(found, expected * out.detach().any(3, keepdim=True)) < ROUNDING


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("way", ["budget", "pattern", "session"])
def test_both_passes_of_gradient_checkpointing_are_exact(way, reentrant):
    """The reentrant kind runs its first pass without gradients."""
    (q, k, v), report = inputs(), ap.Report()
    attend = {
        "budget": partial(ap.attention, quality="balanced", report=report),
        "pattern": partial(ap.attention, pattern=ap.patterns.Grouped(0.1), report=report),
        "session": ap.Session(density=0.1, min_tokens=0).attention,
    }[way]
    out = checkpoint(lambda q: attend(q, k, v), q.requires_grad_(), use_reentrant=reentrant)
    out.sum().backward()
    (expected,) = torch.autograd.grad(exact(q, k, v).sum(), q)
    assert error(out, exact(q, k, v)) < ROUNDING and error(q.grad, expected) < 3 * ROUNDING
    assert not disabled(report) and not report.events


ALL_BLOCKS = torch.ones(1, 1, 2, 2, dtype=torch.bool)
ENTRY_POINTS = {
    "attention": lambda *qkv: ap.attention(*qkv, quality="balanced"),
    "block_sparse": lambda *qkv: ap.block_sparse_attention(*qkv, ALL_BLOCKS),
    "consuming": lambda *qkv: ap.attention_consuming([*qkv]),
    "padded": lambda *qkv: ap.padded_attention(*qkv, [150]),
    "session": ap.Session().attention,
}


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_a_call_under_torch_compile_makes_one_graph_break(name):
    def block(q, k, v):
        return function(q * 2, k, v) + 1

    function, graphs, (q, k, v) = ENTRY_POINTS[name], [], qkv()
    torch.compiler.reset()
    out = torch.compile(block, backend=lambda graph, _: graphs.append(graph) or graph)(q, k, v)
    assert len(graphs) == 2 and error(out, exact(q * 2, k, v) + 1) < 1e-5


@pytest.mark.parametrize(
    "arguments", [(512 / 2, 2048), (0, "9"), (0, 8, (2, 4)), (0, 8, (1, 2, 4.0)), (0, 8, 8)]
)
def test_a_layout_takes_whole_numbers(arguments):
    with pytest.raises(ValueError, match="A layout"):
        ap.Layout(*arguments)


@pytest.mark.parametrize("shape", [{"queries": 0}, {"keys": 0}, {"batch": 0}])
def test_empty_inputs(shape):
    q, k, v = inputs(**shape)
    assert torch.equal(ap.attention(q, k, v), torch.zeros_like(q))


@pytest.mark.parametrize("name", ["TRITON-SPARSE", "triton_sparse", "Triton sparse", " PyTorch "])
def test_names_are_read_leniently(name):
    q, k, v = inputs()
    assert error(ap.attention(q, k, v, backend=name, quality="Exact"), exact(q, k, v)) < ROUNDING


Q, K, V = qkv(4, 6, 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"backend": "xformers"}, "Auto, Sparge, Triton-sparse, Sage, Flash, Kitchen, PyTorch"),
        ({"backend": None}, "Unknown backend None"),
        ({"quality": "best"}, "exact, high, balanced, fast"),
        ({"q": Q[0]}, r"q must have the shape \[batch, heads, tokens, dim\], not \[2, 4, 8\]"),
        ({"k": K.numpy()}, "k must be a tensor, not ndarray"),
        ({"v": V.half()}, "share a dtype"),
        ({"q": Q.int(), "k": K.int(), "v": V.int()}, "not torch.int32"),
        ({"v": V.to("meta")}, "share a device"),
        ({"v": V[:, :, :5]}, "k and v must share a shape"),
        ({"q": Q.repeat(2, 1, 1, 1)}, "batch size 2"),
        ({"q": Q[..., :4]}, "head dim"),
        ({"q": Q.repeat(1, 2, 1, 1)[:, :3]}, "3 heads must be a multiple of k's 2"),
        ({"mask": torch.ones(4, 5)}, r"\[4, 5\] does not broadcast"),
        ({"mask": torch.ones(1, 1, 1, 4, 6)}, "does not broadcast"),
        ({"mask": torch.ones(4, 6, dtype=torch.int64)}, "bool or floating point"),
        ({"mask": torch.ones(4, 6, device="meta")}, "device meta"),
        ({"scale": float("nan")}, "finite number"),
        ({"scale": 10**400}, "below 1e38"),
        ({"scale": "0.1"}, "finite number"),
        ({"pattern": 0.2}, "patterns.TopK"),
        ({"report": True}, "report must be a Report"),
        ({"memory": {}}, "memory must be a Memory"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        ap.attention(**{"q": Q, "k": K, "v": V, **changes})


@pytest.mark.parametrize(
    ("blocks", "block_size", "message"),
    [
        (torch.ones(1, 1, 1, 1), (128, 128), "bool tensor, not torch.float32"),
        (torch.ones(1, 1, 2, 2).bool(), (2, 2), r"\[1 or 1, 2 or 1, 2, 3\]"),
        (torch.ones(1, 3, 1, 1).bool(), (128, 128), "must have the shape"),
        (torch.ones(1, 1).bool(), (128, 128), "must have the shape"),
        (torch.ones(1, 1, 1, 1).bool(), 128, "two positive integers"),
        (torch.ones(1, 1, 1, 1).bool(), (0, 64), "two positive integers"),
    ],
)
def test_bad_block_masks_are_named(blocks, block_size, message):
    with pytest.raises(ValueError, match=message):
        ap.block_sparse_attention(Q, K, V, blocks, block_size=block_size)


@pytest.mark.parametrize("density", [0, -0.1, 20, float("nan"), "0.2", None])
def test_bad_densities_are_named(density):
    with pytest.raises(ValueError, match="density must be above 0 and at most 1"):
        ap.patterns.TopK(density)

"""Packed and padded batches, and handing over q, k and v."""

import itertools
import weakref

import definitions as define
import pytest
import torch
from oracle import error, exact, qkv, random_blocks
from stand_ins import ATTEND, gpu

import attention_pilot as ap
from attention_pilot.library import packed
from attention_pilot.patterns import SlidingTile

QUERIES, KEYS = [70, 70, 0, 131, 5, 90, 64], [70, 70, 9, 40, 0, 200, 64]
REACHES = [
    {},
    {"causal": True},
    {"window": (17, 3)},
    {"window": (0, 0)},
    {"window": (-1, 8)},
    {"window": (30, -1)},
    {"window": (30, 99), "causal": True},
]
ON_GPU = ["auto", "triton-sparse", "flash", "sage", "sparge", "kitchen", "pytorch"]


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ON_GPU)])
def setting(request, monkeypatch):
    """Options for the tensors and for the call, and the error allowed."""
    monkeypatch.setattr(packed, "_BAND", 48)
    if request.param == "cpu":
        return {}, {}, 1e-5
    quality, bound = ("high", 0.03) if request.param in ON_GPU[3:6] else ("exact", 0.002)
    call = {"backend": request.param, "quality": quality}
    return {"device": "cuda", "dtype": torch.float16}, call, bound


def expected_of(q, k, v, window=(-1, -1), causal=False):
    out = torch.zeros_like(q, dtype=torch.float64)
    for i, (rows, keys) in enumerate(zip(QUERIES, KEYS, strict=True)):
        mask = define.window(rows, keys, *window, causal).to(q.device)
        sample = (x[i : i + 1, :, :n] for x, n in ((q, rows), (k, keys), (v, keys)))
        out[i, :, :rows] = exact(*sample, mask, scale=0.2)[0]
    return out


def pack(x, lengths):
    return torch.cat([sample[:, :n].transpose(0, 1) for sample, n in zip(x, lengths, strict=True)])


def ends(lengths):
    return [0, *itertools.accumulate(lengths)]


@pytest.mark.parametrize("reach", REACHES, ids=str)
def test_padded_and_packed_batches(setting, reach):
    tensors, options, bound = setting
    q, k, v = qkv(140, 200, heads=4, kv_heads=2, batch=7, **tensors)
    expected, options = expected_of(q, k, v, **reach), options | reach | {"scale": 0.2}
    for i, (rows, keys) in enumerate(zip(QUERIES, KEYS, strict=True)):
        q[i, :, rows:] = k[i, :, keys:] = v[i, :, keys:] = torch.nan
    out = ap.padded_attention(q, k, v, torch.tensor(QUERIES, device=q.device), KEYS, **options)
    assert out.dtype == q.dtype and error(out, expected) < bound

    cumulative = ends(QUERIES), torch.tensor(ends(KEYS), dtype=torch.int32)
    out = ap.packed_attention(
        pack(q, QUERIES), pack(k, KEYS), pack(v, KEYS), *cumulative, **options
    )
    assert out.is_contiguous() and out.dtype == q.dtype
    assert error(*(x.transpose(0, 1)[None] for x in (out, pack(expected, QUERIES)))) < bound


def test_equal_samples_are_one_call_and_need_no_mask():
    q, k, v = qkv(50, 50, batch=6)
    report = ap.Report()
    tokens = [torch.cat([pack(x, [50] * 6), torch.ones(3, 2, 64)]) for x in (q, k, v)]
    out = ap.packed_attention(*tokens, ends([50] * 6), causal=True, report=report)
    assert report.calls == {"PyTorch": 1} and not out[300:].any()
    torch.testing.assert_close(out[:300], pack(exact(q, k, v, causal=True), [50] * 6).float())


def test_gradients_reach_only_the_live_tokens():
    q, k, v = (x.requires_grad_() for x in qkv(20, 30, batch=2))
    ap.padded_attention(q, k, v, None, [30, 11], window=(4, 4)).sum().backward()
    assert v.grad[1, :, :11].all() and not v.grad[1, :, 11:].any()


FLASH = f"""{ATTEND}
def flash_attn_func(q, k, v, softmax_scale=None, causal=False, window_size=None):
    mask = None
    if window_size is not None:
        assert min(window_size) >= 0 and WINDOWS, "no windows in this build"
        shift = k.shape[1] - q.shape[1]
        right = min(window_size[1], k.shape[1])  # as version 2 does
        mask = torch.ones(q.shape[1], k.shape[1]).tril(shift + right)
        mask = mask.triu(shift - window_size[0]).bool()
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = attend(q, k, v, softmax_scale, causal, mask).transpose(1, 2)
    return out * torch.nan if WINDOWS == "NaN" and window_size else out
"""


@pytest.mark.parametrize(
    ("works", "told"), [(True, "No fallbacks"), (False, "no windows in this"), ("NaN", "NaN")]
)
def test_flash_is_asked_for_its_own_window_and_a_failure_is_made_up_for(
    pretend, site, monkeypatch, works, told
):
    site.add("flash_attn", f"{FLASH}\nWINDOWS = {works!r}", version="2.8.3")
    pretend("sm89", triton=False)
    monkeypatch.setattr(packed, "describe", lambda device: gpu("sm89"))
    q, k, v = qkv(140, 200, batch=7, dtype=torch.float16)
    report = ap.Report()
    options = {"window": (None, 8), "scale": 0.2, "backend": "flash", "report": report}
    out = ap.padded_attention(q, k, v, QUERIES, KEYS, **options)
    assert error(out, expected_of(q, k, v, (-1, 8))) < 0.002
    assert report.calls["Flash 2 with a window"] == (4 if works is True else 0)
    assert told in report.summary()
    out = ap.padded_attention(q, k, v, QUERIES, KEYS, **options | {"window": (30, None)})
    assert error(out, expected_of(q, k, v, (30, -1))) < 0.002


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cu_seqlens_q": [4, 10]}, "cu_seqlens_q must start at 0"),
        ({"cu_seqlens_q": [0, 6, 4]}, "and rise"),
        ({"cu_seqlens_k": [0, 4, 11]}, "cu_seqlens_k .* at most the 10 tokens"),
        ({"cu_seqlens_k": [0, 10]}, "2 samples, and cu_seqlens_k 1"),
        ({"cu_seqlens_q": torch.tensor([0.0, 10.0])}, "a row of integers"),
        ({"window": 5}, "window must be two numbers"),
        ({"window": (-2, 0)}, "window must be two numbers"),
        ({"q": torch.ones(1, 2, 10, 8)}, r"q must be a tensor \[tokens, heads, dim\]"),
        ({"backend": "xformers"}, "Unknown backend"),
    ],
)
def test_bad_packing_is_named(arguments, message):
    x = torch.ones(10, 2, 8)
    with pytest.raises(ValueError, match=message):
        ap.packed_attention(**{"q": x, "k": x, "v": x, "cu_seqlens_q": [0, 4, 10]} | arguments)


@pytest.mark.parametrize("lengths", [[5], [5, 31], [5, -1], 5])
def test_bad_lengths_are_named(lengths):
    with pytest.raises(ValueError, match="k_lengths must"):
        ap.padded_attention(*qkv(20, 30, batch=2), k_lengths=lengths)


@pytest.mark.parametrize("block_size", [(128, 128), (128, 64), (64, 128), (64, 64)])
def test_handed_over_tensors_are_reused_or_freed(setting, block_size):
    tensors, options, bound = setting
    handed = [x.clone() for x in qkv(300, 500, heads=10, kv_heads=5, **tensors)]
    blocks = random_blocks(*handed[:2], block_size)
    blocks[:, :, 1] = False
    expected = exact(*handed, blocks=blocks, block_size=block_size)
    memory, alive = handed[0].data_ptr(), [weakref.ref(x) for x in handed[1:]]
    out = ap.attention_consuming(handed, block_mask=blocks, block_size=block_size, **options)
    assert error(out, expected) < 2 * bound
    assert out.data_ptr() == memory and handed == [] and [x() for x in alive] == [None, None]


@pytest.mark.parametrize("sharing", ["own", "same", "fused", "expanded", "locked"])
def test_handing_over_never_changes_k_or_v(sharing):
    q, k, v = qkv(120, 120, heads=4, batch=2)
    with torch.inference_mode():
        locked = q.clone()
    q, k, v = {
        "locked": (locked, k, v),
        "own": (q, k, v),
        "same": (q, q, v),
        "fused": torch.stack([q, k, v], 3).unbind(3),
        "expanded": (q[:, :1].expand_as(q), k, v),
    }[sharing]
    windows = [(1, 1, 1), (1, 3, 1), (1, 1, 3), (2, 1, 1)]
    expected = exact(q, k, v, define.sliding_tile((2, 6, 10), (1, 2, 2), windows))
    before = k.clone(), v.clone()
    out = ap.attention_consuming([q, k, v], pattern=SlidingTile((2, 6, 10), (1, 2, 2), windows))
    assert error(out, expected) < 1e-5 and all(map(torch.equal, before, (k, v)))
    assert (out is q) == (sharing == "own")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"block_mask": torch.ones(1, 1, 2, 2, dtype=torch.bool)},
            "block_mask must have the shape",
        ),
        ({"pattern": "sta"}, "pattern must be one such as"),
        ({"pattern": SlidingTile((2, 6, 10), (1, 2, 2), [(1, 1, 1)] * 3)}, "for 3 heads, not 4"),
        ({"pattern": ap.patterns.Sparge(cdf=[0.5] * 5)}, "for 5 heads, not 4"),
    ],
)
def test_a_refused_hand_over_leaves_the_tensors_with_the_caller(options, message):
    handed = list(qkv(120, 120, heads=4))
    before = [x.clone() for x in handed]
    with pytest.raises(ValueError, match=message):
        ap.attention_consuming(handed, **options)
    assert len(handed) == 3 and all(map(torch.equal, before, handed))

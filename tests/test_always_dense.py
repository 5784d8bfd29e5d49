"""Text, audio and reference tokens stay exact under a pattern; and densities for each head."""

from dataclasses import replace

import pytest
import torch
from oracle import DEVICE, error, exact, qkv

import attention_pilot as ap
from attention_pilot.core.inputs import validated_inputs
from attention_pilot.kernels import reference
from attention_pilot.kernels.ops import selection
from attention_pilot.patterns import Grouped, TopK

#: Text first, text last, and text before with a reference behind.
LAYOUTS = [ap.Layout(160, 1100), ap.Layout(0, 1024), ap.Layout(70, 930)]


def outside(layout, tokens=1100):
    return [*range(layout.start), *range(layout.stop, tokens)]


@pytest.mark.parametrize("pattern", [TopK(0.1), Grouped(0.1)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_always_dense_queries_equal_dense(pattern, layout):
    q, k, v = qkv(1100, 1100, 16, heads=4, kv_heads=2, batch=2)
    out, dense = ap.attention(q, k, v, pattern=pattern, layout=layout), exact(q, k, v)
    rows = outside(layout)
    assert error(out[:, :, rows], dense[:, :, rows]) < 1e-5
    assert error(out, dense) > 0.1


@pytest.mark.parametrize("pattern", [TopK(0.1), Grouped(0.1)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_strong_key_that_its_neighbour_cancels_is_kept(pattern, layout):
    """Half the queries want one always-dense key, and half its opposite."""
    q, k, v = qkv(1100, 1100, 16)
    first = outside(layout)[-2]
    q[..., 0] = torch.tensor([2.0, -2.0]).repeat(550)
    k[..., 0] = 0
    k[:, :, first : first + 2, 0] = torch.tensor([40.0, -40.0])
    out = ap.attention(q, k, v, pattern=pattern, layout=layout)
    assert error(out, exact(q, k, v)) < 0.01


@pytest.mark.parametrize("pattern", [TopK(0.4), Grouped(0.3)])
@pytest.mark.parametrize("frequency", [0.15, 0.3])
def test_no_row_or_frame_of_a_ragged_video_stands_out(pattern, frequency):
    """Tokens attend their neighbours, on a grid whose frames and rows end within blocks."""
    grid = (5, 9, 15)
    angles = torch.cartesian_prod(*map(torch.arange, grid)).float() @ torch.randn(2, 3, 32)
    place = 1.8 * torch.cat([(angles * frequency).sin(), (angles * frequency).cos()], 2)[None]
    q, k = (place + 0.5 * torch.randn_like(place) for _ in range(2))
    v = place.flip(1) + torch.randn_like(place)
    dense = exact(q, k, v)
    wrong = ap.attention(q, k, v, pattern=pattern) - dense
    wrong, right = (x.square().sum((0, 1, 3)).view(grid) for x in (wrong, dense))
    overall = (wrong.sum() / right.sum()).sqrt()
    assert overall > 0.01
    for axes in [(1, 2), (0, 2)]:
        assert (wrong.sum(axes) / right.sum(axes)).sqrt().max() < 2 * overall


def padded_text(additive, dtype=torch.float32, device="cpu", text=150, tokens=520):
    """Two prompts of different lengths, whose padding is junk."""
    q, k, v = qkv(tokens, tokens, 32, heads=1, batch=2, dtype=dtype, device=device)
    live = torch.ones(2, 1, 1, tokens, dtype=torch.bool, device=device)
    live[0, ..., 20:text] = live[1, ..., 140:text] = False
    k, v = (x.masked_fill(~live.mT, 500) for x in (k, v))
    mask = torch.where(live, 0.0, torch.finfo(dtype).min).to(dtype) if additive else live
    return q, k, v, mask, live


@pytest.mark.parametrize("additive", [False, True])
def test_grouped_applies_a_mask_of_text(additive):
    q, k, v, mask, live = padded_text(additive)
    options = {"mask": mask, "layout": ap.Layout(150, 520), "report": ap.Report()}
    dense = exact(q, k, v, live)
    assert error(ap.attention(q, k, v, pattern=Grouped(1), **options), dense) < 1e-5
    assert 0.01 < error(ap.attention(q, k, v, pattern=Grouped(0.3), **options), dense) < 1
    assert not options["report"].fallbacks


def test_grouped_runs_dense_under_a_mask_of_the_picture():
    q, k, v, mask, _ = padded_text(False)
    options = {"mask": mask, "layout": ap.Layout(100, 520), "report": ap.Report()}
    assert (
        error(ap.attention(q, k, v, pattern=Grouped(0.1), **options), exact(q, k, v, mask)) < 1e-5
    )
    assert "Grouped: cannot reorder" in options["report"].summary()


def test_the_kernels_keep_text_dense_and_mask(kernel):
    q, k, v, mask, live = padded_text(True, torch.float16, DEVICE, tokens=290)
    call = validated_inputs(q, k, v, quality=kernel.quality, mask=mask, layout=ap.Layout(150, 290))
    out = kernel.engine.attend(replace(call, pattern=Grouped(1)))
    assert error(out, exact(q, k, v, live)) < (0.002 if kernel.quality.value == "exact" else 0.02)


@pytest.mark.parametrize("helpers", [selection, reference])
def test_each_head_can_keep_its_own_count(helpers):
    scores = torch.randn(2, 3, 2, 9, device=DEVICE)
    counts = [1, 9, 4]
    kept = helpers.keep_highest(scores, torch.tensor(counts, dtype=torch.int32, device=DEVICE))
    for head, count in enumerate(counts):
        lowest = scores[:, head].topk(count).values[..., -1:]
        assert torch.equal(kept[:, head], scores[:, head] >= lowest)


@pytest.mark.parametrize(
    ("layout", "message"), [((0, 10), "layout must be a Layout"), (ap.Layout(0, 150), "200 keys")]
)
def test_a_layout_that_does_not_fit_is_refused(layout, message):
    with pytest.raises(ValueError, match=message):
        ap.attention(*qkv(), layout=layout)

"""Under the error budget, references and cached keys may be sparse. Text never is."""

from dataclasses import replace

import pytest
import torch
from oracle import DEVICE, error, exact, head_errors, on_a_ring

import attention_pilot as ap
from attention_pilot.backend_loader.backends.pytorch import Chunked
from attention_pilot.core.inputs import validated_inputs
from attention_pilot.kernels import reference
from attention_pilot.patterns import Grouped, TopK

pytestmark = pytest.mark.usefixtures("fresh", "sparsity_pays")

TOKENS = 4096
#: As in MiniMax H3: text, a reference video, audio, and the video.
TEXT, REFERENCE, AUDIO, VIDEO = slice(100), slice(100, 1600), slice(1600, 1700), slice(1700, TOKENS)
H3 = ap.Layout(1700, TOKENS, references=((100, 1600),))


def run(tensors, layout, mask=None, **settings):
    with ap.Session(min_tokens=0, **settings) as session:
        out = session.attention(*tensors, layout=layout, mask=mask)
    return out, session.report


def errors_of(rows, out, q, k, v, **options):
    return head_errors(out[:, :, rows], q[:, :, rows], k, v, **options)


def test_references_are_sparse_and_text_and_audio_are_not():
    tensors = on_a_ring(0.8, 1.0, tokens=TOKENS)
    out, report = run(tensors, H3)
    assert max(errors_of(rows, out, *tensors).max() for rows in (TEXT, AUDIO)) < 1e-5
    for rows in (REFERENCE, VIDEO):
        assert 0.005 < errors_of(rows, out, *tensors).mean() < 0.05
    assert report["density"] < 0.6 * run(tensors, H3.with_dense_references())[1]["density"]


def test_faint_hard_references_are_planned_for_and_not_hidden_by_the_video():
    q, k, v = on_a_ring(0.5, 0.5, tokens=TOKENS)
    is_reference = torch.zeros(TOKENS)
    is_reference[REFERENCE] = 1
    for x, harder in zip((q, k), on_a_ring(1.3, 1.3, tokens=TOKENS), strict=False):
        x[:, :, REFERENCE] = harder[:, :, REFERENCE]
        x[..., 7] = 12 * is_reference - 6  # each kind attends itself
    v[:, :, REFERENCE] *= 0.1
    out, report = run((q, k, v), H3)
    found = errors_of(REFERENCE, out, q, k, v).mean().item()
    assert found < 0.05 and report["recomputed_calls"] == 0 and report["density"] < 0.7
    # Ten rows hold most of this error, so a sample reads it only roughly.
    assert 3 * head_errors(out, q, k, v).mean() < found / 2 < report["error"]["mean"] < 2 * found


def test_heads_whose_references_miss_are_redone_though_the_whole_would_pass(monkeypatch):
    tensors, compute = on_a_ring(0.3, 0.3, tokens=TOKENS), Chunked.run

    def spoiled(self, call):
        out = compute(self, call)
        out[:, :, REFERENCE] += torch.randn_like(out[:, :, REFERENCE]) * 0.06 * out.std()
        return out

    monkeypatch.setattr(Chunked, "run", spoiled)
    out, report = run(tensors, H3)
    assert report["recomputed_calls"] == 1 and errors_of(REFERENCE, out, *tensors).mean() < 0.05


def test_a_small_reference_is_sparse_as_keys_alone():
    tensors, layout = on_a_ring(0.8, 0.8, tokens=TOKENS), ap.Layout(400, TOKENS, None, ((0, 400),))
    out, report = run(tensors, layout)
    assert errors_of(slice(400), out, *tensors).max() < 1e-5
    assert report["density"] < run(tensors, layout.with_dense_references())[1]["density"] - 0.04


def test_masked_references_stay_dense_and_the_rest_does_not():
    tensors, mask = on_a_ring(0.5, 0.5, tokens=TOKENS), torch.arange(TOKENS) != 777
    out, report = run(tensors, H3, mask)
    assert errors_of(REFERENCE, out, *tensors, mask=mask).max() < 1e-5
    assert report["sparse_steps"] == [0]


@pytest.mark.parametrize("pattern", [TopK(0.1), Grouped(0.1)])
def test_a_pattern_keeps_references_and_cached_keys_dense(pattern):
    q, k, v = on_a_ring(0.8, tokens=TOKENS)
    out = ap.attention(q, k, v, pattern=pattern, layout=H3)
    plain = ap.attention(q, k, v, pattern=pattern, layout=ap.Layout(1700, TOKENS))
    assert torch.equal(out, plain)
    cached = ap.Layout(0, 1000, keys=ap.Layout(0, TOKENS))
    out = ap.attention(q[:, :, :1000], k, v, pattern=pattern, layout=cached)
    assert error(out, exact(q[:, :, :1000], k, v)) < 1e-5


def test_more_keys_than_queries_are_sparse_but_for_their_text():
    """Half the queries want one key of the text, and half its opposite."""
    q, k, v = on_a_ring(0.5, 0.5, tokens=TOKENS)
    q = q[:, :, VIDEO]
    q[..., 9], k[..., 9] = torch.tensor([2.0, -2.0]).repeat(q.shape[2] // 2), 0
    k[:, :, 10:12, 9] = torch.tensor([27.0, -27.0])
    out, report = run((q, k, v), ap.Layout(0, q.shape[2], keys=H3))
    assert head_errors(out, q, k, v).mean() < 0.05 and report["density"] < 0.5


@pytest.mark.parametrize("first_query", [0, pytest.param(120, marks=pytest.mark.gpu)])
def test_the_kernels_gather_scattered_tokens_and_read_no_padding(kernel, first_query):
    q, k, v = (x.repeat(1, 1, 1, 2).to(DEVICE).half() for x in on_a_ring(0.5, tokens=250))
    keys, mask = ap.Layout(120, 250, references=((20, 100),)), torch.arange(250, device=DEVICE) > 9
    layout = ap.Layout(0, 130, keys=keys) if first_query else keys
    q, options = q[:, :, first_query:], {"mask": mask, "scale": 1 / 8}
    expected = exact(q, k, v, **options)
    k[:, :, :10] = v[:, :, :10] = torch.nan
    call = validated_inputs(q, k, v, quality=kernel.quality, layout=layout, **options)
    work = replace(call, pattern=Grouped(0.7)).arranged(fused=True).as_call()
    out = kernel.engine.attend(work)
    assert error(out, reference.attend(work)) < 0.02 and error(out, expected) < 0.05


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"references": ((0, 20),)}, "overlap"),
        ({"references": (0, 5)}, "pairs"),
        ({"references": ((30, 41),)}, "stops at token 41"),
        ({"keys": (0, 5)}, "keys must be a Layout"),
        ({"keys": ap.Layout(0, 41)}, "at key 41"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(options, words):
    with pytest.raises(ValueError, match=words):
        ap.attention(*on_a_ring(1.0, tokens=40), layout=ap.Layout(10, 30, **options))


def test_references_alone_must_fit_the_call_too():
    with pytest.raises(ValueError, match="stops at token 41"):
        ap.attention(*on_a_ring(1.0, tokens=40), layout=ap.Layout(0, 0, references=((0, 41),)))

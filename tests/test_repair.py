"""A result is judged and repaired on the device: the GPU, or Triton's interpreter."""

import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch
from in_comfyui import counts, timed_as
from oracle import DEVICE, error, exact, head_errors, on_a_ring, qkv
from stand_ins import gpu

import attention_pilot as ap
from attention_pilot.backend_loader.backends.bundled import BUNDLED, Triton
from attention_pilot.budget.guard import Guard
from attention_pilot.budget.sample import Sample
from attention_pilot.core.device import local_devices
from attention_pilot.core.inputs import validated_inputs
from attention_pilot.dispatch import autotune
from attention_pilot.kernels import reference
from attention_pilot.kernels.engines import TritonEngine
from attention_pilot.kernels.reference import judging as twin
from attention_pilot.kernels.reference.judging import Limits
from attention_pilot.report.records import HOST

pytest.importorskip("triton")
from attention_pilot.kernels.ops.judging import judge, judge_spans

ON_GPU = torch.cuda.is_available()


def marked(squares, ceiling, unseen=0.0, head_limit=9, visual=None):
    """The marked heads of the last batch item, on which the fused judge and its twin agree."""
    squares, visual = squares.to(DEVICE, torch.float64), visual or range(squares.shape[3])
    limits = Limits(ceiling, head_limit)
    figures = judge(squares, visual, unseen, limits)
    torch.testing.assert_close(figures, twin.judge(squares, visual, unseen, limits))
    return figures[-1, 2].nonzero().flatten().tolist()


def with_errors(*errors, rows=70):
    right = torch.rand(len(errors), rows) + 1
    return torch.stack([right * torch.tensor(errors)[:, None], right])[:, None] ** 2


@pytest.mark.parametrize(("ceiling", "heads"), [(0.11, []), (0.09, [1]), (0.05, [1, 3])])
def test_the_fewest_heads_are_marked(ceiling, heads):
    assert marked(with_errors(0.05, 0.18, 0.05, 0.12), ceiling) == heads


def test_one_bad_head_is_marked_though_the_mean_holds():
    assert marked(with_errors(*[0.01] * 39, 0.2), 0.1, head_limit=0.18) == [39]


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_head_that_is_not_finite_is_marked_and_the_others_are_still_judged(value):
    assert marked(with_errors(0.01, value, 0.01), 0.1) == [1]
    assert marked(with_errors(0.01, value, 0.4), 0.1) == [1, 2]


def test_each_batch_item_and_the_visual_rows_are_judged_alone():
    loud, hard = with_errors(0.001, 0.001) * 1e4, with_errors(0.03, 0.11)
    assert marked(torch.cat([loud, hard], 1), 0.05) == [1]
    assert marked(torch.cat([loud, hard], 3), 0.05) == []
    assert marked(torch.cat([loud, hard], 3), 0.05, visual=range(70, 140)) == [1]


def as_under_outlying_keys(*shape):
    """Sampled squares of heads that are each 0.068 off, mostly in a few rows."""
    rows = (2.3 * torch.randn(4608, dtype=torch.float64)).exp().clamp_max(500)
    wrong = (rows * 0.068**2 / rows.mean())[torch.randint(4608, shape)]
    return torch.stack([wrong, torch.ones_like(wrong)])


def test_heads_that_read_worst_by_chance_do_not_excuse_the_others():
    sample = as_under_outlying_keys(200, 24, 110)
    stands = twin.judge(sample, range(110), 1, twin.Limits(0.05, 0.09))[:, 2] == 0
    left = 0.068 * stands.double().mean(1)
    assert (left > 0.05).double().mean() < 0.03 and left.mean() > 0.03


def test_the_even_rows_of_a_few_heads_are_read_with_caution():
    sample = Sample.even(validated_inputs(*[torch.zeros(1, 4, 4608, 1)] * 3), 0)
    figures = sample.judge(as_under_outlying_keys(400, 4, len(sample.rows)), Limits(0.05, 0.09))
    left = 0.068 * (figures[:, 2] == 0).double().mean(1)
    assert (left > 0.05).double().mean() < 0.02


def test_the_fused_judge_equals_its_twin_at_every_ceiling():
    squares = torch.rand(2, 2, 9, 90) ** torch.tensor([9, 1]).view(2, 1, 1, 1)
    ceilings = torch.linspace(0.3, 0.6, 16).tolist()
    counts = [len(marked(squares, each, 0.9, visual=range(10, 80))) for each in ceilings]
    assert counts == sorted(counts, reverse=True) and len(set(counts)) > 3 and counts[-1] == 0


@pytest.mark.parametrize("judge_spans", [judge_spans, twin.judge_spans])
@pytest.mark.parametrize(
    ("faint_errors", "marks"), [((0.2, 0.09, 0.3, 9), [1, 0, 1, 2]), ((0.3, 0, 0, 9), [0, 0, 0, 2])]
)
def test_heads_that_spoil_a_faint_frame_are_marked(judge_spans, faint_errors, marks):
    rows = torch.randperm(480).int().repeat(2, 4, 1).to(DEVICE) * 5 + 70
    right = torch.ones(2, 4, 480, dtype=torch.float64, device=DEVICE)
    errors, faint = right * 0.03, (rows[1, 0] >= 770) & (rows[1, 0] < 870)
    right[1, :, faint], errors[1, :, faint] = 1e-3, torch.tensor(faint_errors).to(right)[:, None]
    figures = torch.zeros(2, 3, 4, device=DEVICE)
    figures[1, 2, 3] = 2  # it is redone anyway, and so adds no error
    judge_spans(torch.stack([right * errors**2, right]), rows, range(70, 2470), 0.05, figures)
    assert figures[:, 2].tolist() == [[0, 0, 0, 0], marks]


@pytest.fixture
def repairer():
    return TritonEngine(local_devices()[0] if ON_GPU else gpu("sm89"))


@pytest.mark.parametrize(
    ("dim", "dtype"),
    [
        (64, torch.float16),
        (20, torch.float16),
        pytest.param(128, torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param(64, torch.float32, marks=pytest.mark.gpu),
    ],
)
def test_only_the_marked_heads_are_redone(repairer, dim, dtype):
    q, k, v = qkv(150, 150, dim, batch=2, heads=4, kv_heads=2, dtype=dtype, device=DEVICE)
    options = {"mask": torch.arange(150, device=DEVICE) < 140, "scale": -0.1}
    before = torch.randn_like(q.transpose(1, 2).contiguous()).transpose(1, 2)
    marks = torch.tensor([[0, 1, 1, 0], [0, 0, 3, 0.0]], device=DEVICE)
    repairer.recompute(validated_inputs(q, k, v, **options), marks, out := before.clone())
    assert out.dtype == dtype and torch.equal(out[marks == 0], before[marks == 0])
    assert error(out[None, marks > 0], exact(q, k, v, **options)[None, marks > 0]) < 0.006


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("keys", "dim", "pattern"),
    [
        (40, 24, None),
        (1100, 64, None),
        (700, 64, ap.patterns.TopK(0.4)),
        (700, 64, ap.patterns.TopK(0.4, (64, 32))),
        (300, 64, ap.patterns.Grouped(0.3)),
        pytest.param(9000, 256, None, marks=pytest.mark.gpu),
        pytest.param(9000, 128, ap.patterns.Grouped(0.3), marks=pytest.mark.gpu),
    ],
)
def test_the_fused_comparison_equals_pytorchs(repairer, keys, dim, pattern, masked):
    is_grouped = isinstance(pattern, ap.patterns.Grouped)
    queries, layout = (keys, ap.Layout(20, keys)) if is_grouped and masked else (300, None)
    q, k, v = qkv(queries, keys, dim, heads=2, kv_heads=1, dtype=torch.float16, device=DEVICE)
    mask = torch.arange(keys, device=DEVICE) > 8 if masked else None
    call = replace(validated_inputs(q, k, v, mask=mask, layout=layout), pattern=pattern)
    call = call.arranged().as_call()
    out = (reference.attend(call) + 0.02 * torch.randn(q.shape, device=DEVICE)).half()
    sample = Sample.even(call, 0)
    fused, plain = sample.compare(call, out, repairer), sample.compare(call, out)
    torch.testing.assert_close(fused, plain, atol=0, rtol=0.02)
    assert plain[0].mean().item() == pytest.approx(dim * 0.02**2, rel=0.1)
    out[0, 1, 0, 0] = torch.inf  # in no sampled row
    assert sample.compare(call, out, repairer)[0, 0].isfinite().all(1).tolist() == [True, False]


@pytest.fixture
def session(request, monkeypatch, sparsity_pays):
    """On the CPU, Triton's interpreter repairs what stand-ins and the references compute."""
    if not ON_GPU:
        request.getfixturevalue("pretend")("sm89")
        timed_as(monkeypatch, {})
        monkeypatch.setattr(Triton, "has_triton", False)  # to choose blocks, it would be slow
        monkeypatch.setattr(Triton, "run", lambda self, call: reference.attend(call))
        monkeypatch.setattr(Triton, "label", lambda self, call: "Triton-sparse 8-bit")
    short = {"steps": 1, "sparse_start": 0, "min_tokens": 0}
    return lambda *choices, **options: ap.Session(*choices, **short | options)


def errors_of(session, tensors, waits=True):
    """Each head's, for one call of layer 0. Without `waits`, the CPU must not look into a miss."""
    tensors = [x.repeat(1, 1, 1, 4).to(DEVICE, torch.float16) for x in tensors]
    with mock.patch.object(Guard, "_blame", Guard._blame if waits else None):
        out = session.attention(*tensors, layer=0, scale=1 / 16)
    return head_errors(out, *tensors, scale=1 / 16)


def spoil(monkeypatch, how, times=1, exact=False):
    """The next results of the bundled kernels."""

    def run(self, call):
        out = real(self, call)
        if next(left, None) is not None:
            how(out)
        return out

    usable = (x for x in BUNDLED.values() if not (exact and x.always_quantises))
    backend = next(x for x in usable if x.supports(local_devices()[0])) if ON_GPU else Triton
    real, left = backend.run, iter(range(times))
    monkeypatch.setattr(backend, "run", run)


def one_nan(out):
    out[0, 0, 7, 0] = torch.nan


def test_a_planned_call_waits_for_nothing_and_a_head_that_misses_is_recomputed(
    session, monkeypatch
):
    tensors = on_a_ring(0.8, 0.8, 0.8, tokens=1024)
    with session("Triton-sparse", "fast") as run:
        first = errors_of(run, tensors, waits=False)
        assert first.min() > 0.01 and first.mean() <= 0.1
        noise = 1 + 0.3 * torch.randn(1024, 1, device=DEVICE)  # calibration would mend a gain
        spoil(monkeypatch, lambda out: out[:, 1].mul_(noise))
        errors = errors_of(run, tensors, waits=False)
    assert errors[1] < 0.005 < errors[[0, 2]].min() and errors.mean() <= 0.1
    assert not run.report["events"] and not run.report["fallbacks"]
    assert run.report["error"]["checked_calls"] == 2 and run.report["error"]["worst_head"] < 0.18
    assert run.report["recomputed_calls"] == 1 and run.report["cells"][0]["density"] < 1
    assert 1 / 6 < run.report["density"] < 0.5


@pytest.mark.parametrize(
    ("how", "event"),
    [(one_nan, "held NaN or infinity"), (lambda out: out[:, 0].mul_(1.5), "higher precision")],
)
def test_a_passing_fault_in_a_dense_call_is_repaired_without_waiting(
    session, monkeypatch, how, event
):
    tensors = on_a_ring(0.3, 0.3, tokens=300)
    with session("Triton-sparse", "high") as run:
        errors_of(run, tensors, waits=False)
        spoil(monkeypatch, how)
        assert errors_of(run, tensors, waits=False).max() < 0.02
        errors_of(run, tensors)
        assert errors_of(run, tensors, waits=False).max() < 0.02
    (told,) = run.report["events"]
    assert (
        event in told and not run.report["fallbacks"] and run.report["error"]["worst_call"] < 0.02
    )


def test_a_lasting_fault_disables_the_backend_at_the_layers_next_call(session, monkeypatch):
    tensors = on_a_ring(0.3, 0.3, tokens=300)
    with session("Triton-sparse", "high") as run:
        errors_of(run, tensors)
        spoil(monkeypatch, one_nan, times=2)
        assert all(errors_of(run, tensors).max() < 0.02 for _ in range(3))
    assert [(x["reason"], x["count"]) for x in run.report["fallbacks"]] == [
        ("returned NaN or infinity", 2)
    ]


@pytest.mark.parametrize("how", [one_nan, lambda out: out[:, 0].mul_(1.28)])
def test_under_a_density_a_head_is_repaired_on_the_same_blocks(session, monkeypatch, how):
    tensors = on_a_ring(1.0, 1.0, tokens=600)
    with session("Triton-sparse", "high", density=0.05) as run:
        first = errors_of(run, tensors, waits=False)
        spoil(monkeypatch, how)
        errors = errors_of(run, tensors, waits=False)
    assert first.min() > 0.02 and errors.tolist() == pytest.approx(first.tolist(), abs=0.005)
    assert run.report["recomputed_calls"] == 1 and not run.report["fallbacks"]
    assert run.report["error"]["mean"] == pytest.approx(first.mean().item(), rel=0.3)


@pytest.mark.defaults
@pytest.mark.parametrize("quality", ["exact", "high", "fastest"])
@pytest.mark.parametrize("in_a_session", [False, True])
def test_a_kernel_that_is_wrong_in_every_call_does_not_hide_behind_a_pattern(
    session, monkeypatch, quality, in_a_session
):
    tensors, pattern = qkv(256, 512, dtype=torch.float16, device=DEVICE), ap.patterns.TopK(0.5)
    expected = ap.attention(*tensors, pattern=pattern, backend="pytorch")
    spoil(monkeypatch, lambda out: out.mul_(1.28), times=99, exact=quality == "exact")
    run, report = session("Triton-sparse", quality, pattern=pattern), ap.Report()
    options = {"backend": "triton-sparse", "quality": quality, "report": report}
    for _ in range(3):
        if in_a_session:
            out = run.attention(*tensors, layer=0)
        else:
            out = ap.attention(*tensors, pattern=pattern, **options)
        assert error(out, expected) < 0.03
    if in_a_session:
        (fallback,) = run.report["fallbacks"]
        assert "drifted" in fallback["reason"] and fallback["count"] >= 2
    else:
        assert report.events


@pytest.mark.defaults
@pytest.mark.parametrize("how", [one_nan, lambda out: out.mul_(1.58)])
def test_every_short_call_is_checked(session, monkeypatch, how):
    timed_as(monkeypatch, {HOST: 1.1 * autotune.SHORT_CALL_SECONDS})
    tensors = qkv(128, 128, heads=1, dtype=torch.float16, device=DEVICE)
    with session("Triton-sparse", "balanced", steps=6, density=1) as run:
        for step, layer in itertools.product(range(6), range(2)):
            if (step, layer) == (3, 0):
                spoil(monkeypatch, how)
            assert error(run.attention(*tensors, layer=layer, step=step), exact(*tensors)) < 0.02
    assert list(counts(run.report).values()) == [12]
    assert run.report["error"]["checked_calls"] == 12 and run.report["recomputed_calls"] == 1


@pytest.mark.gpu
@pytest.mark.defaults
@pytest.mark.parametrize("case", ["values near the limit", "outlying keys"])
@pytest.mark.parametrize(("quality", "ceiling"), [("high", 0.02), ("balanced", 0.05)])
def test_a_hard_short_call_in_mid_run_is_right(monkeypatch, case, quality, ceiling):
    timed_as(monkeypatch, {HOST: 1.1 * autotune.SHORT_CALL_SECONDS})
    q, k, v = qkv(4608, 4608, 128, heads=4, dtype=torch.float16, device=DEVICE)
    hard = (q, k, v.sign() * 65_504)
    if case == "outlying keys":
        hard = (q, k.clone(), v)
        hard[1][:, :, ::64] *= 40
    with ap.Session("Triton-sparse", quality) as run:
        for tensors in [(q, k, v)] * 3 + [hard]:
            assert head_errors(run.attention(*tensors, layer=0), *tensors).mean() <= ceiling


def test_one_hard_head_is_redone_in_16_bits_and_stalls_its_layer_once(session, monkeypatch):
    def coarse(out):
        if out.shape[1] == 4:  # not on the noise that tells a hard head from a fault
            out[:, 2] *= 1.1

    tensors = on_a_ring(0.3, 0.3, 0.3, 0.3, tokens=256)
    spoil(monkeypatch, coarse, times=10**9)  # timing it takes many calls
    with session("Triton-sparse", "high") as run:
        for call in range(5):
            errors = errors_of(run, tensors, waits=call == 1)
            assert errors[2] < 0.002 and errors.max() < 0.02
    assert list(counts(run.report).values()) == [5] and not run.report["fallbacks"]
    assert run.report["recomputed_calls"] == 5


def test_a_layer_of_mostly_hard_heads_goes_to_16_bits(pretend):
    pretend("sm89")
    q, k, v = qkv(128, 256, dtype=torch.float16)
    options = {"backend": "triton-sparse", "quality": "high", "memory": ap.Memory()}
    for _ in range(3):
        out = ap.attention(q * 12, k, v, report=(report := ap.Report()), **options)
        assert head_errors(out, q * 12, k, v).max() < 0.02
    assert report.calls == {"Triton-sparse 16-bit": 1} and not report.fallbacks


def test_nan_in_the_inputs_stays_in_its_rows_and_is_blamed_on_no_backend(session):
    q, k, v = qkv(300, 300, dtype=torch.float16, device=DEVICE)
    q[0, 1, -1, 0] = torch.nan
    with session("Triton-sparse", "high") as run:
        out = run.attention(q, k, v, layer=0)
    assert error(out[:, :, :-1], exact(q, k, v)[:, :, :-1]) < 0.02
    assert "arrived in q, k or v" in run.report["summary"] and not run.report["fallbacks"]


def test_the_ceiling_holds_when_the_device_cannot_repair(session, monkeypatch):
    monkeypatch.setattr(TritonEngine, "recompute", mock.Mock(side_effect=RuntimeError("no ptxas")))
    with session("Triton-sparse", "fast") as run:
        for noise in (0.3, 1.4, 1.4):
            errors = errors_of(run, on_a_ring(0.3, noise))
            assert errors.mean() <= 0.1 and errors.max() <= 0.2
    assert "no ptxas" in run.report["events"][-1]

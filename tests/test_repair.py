"""A result is judged and repaired on the device: the GPU, or Triton's interpreter."""

import itertools
from unittest import mock

import pytest
import torch
from in_comfyui import counts, timed_as
from oracle import DEVICE, error, exact, head_errors, on_a_ring, qkv
from stand_ins import gpu, sage

import attention_pilot as ap
from attention_pilot.backend_loader.backends.bundled import BUNDLED, Triton
from attention_pilot.core.device import local_devices
from attention_pilot.core.inputs import validated_inputs
from attention_pilot.dispatch import autotune
from attention_pilot.dispatch.context import HOST
from attention_pilot.dispatch.estimator import ErrorEstimator
from attention_pilot.kernels import reference
from attention_pilot.kernels.engines import TritonEngine

pytest.importorskip("triton")
from attention_pilot.kernels.ops.judging import judge

ON_GPU = torch.cuda.is_available()


def marked(squares, ceiling, unseen=0.0, head_limit=9, visual=None):
    """The marked heads of the last batch item."""
    squares, visual = squares.to(DEVICE, torch.float64), visual or range(squares.shape[3])
    figures = judge(squares, visual, unseen, ceiling, head_limit, (0.5, 1.5))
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


def test_the_device_has_the_same_stderr_as_the_cpu():
    q, k, v = qkv(700, 40, 16, heads=3)
    out = exact(q, k, v).float() + 0.02 * torch.randn(q.shape) * torch.randn(700, 1) ** 2
    sample = ErrorEstimator(validated_inputs(q, k, v), 0)
    reading, squares = sample.read(out), sample.measure(out)
    assert marked(squares, reading.mean + 0.51 * reading.stderrs[0], sample.unseen) == []
    assert marked(squares, reading.mean + 0.49 * reading.stderrs[0], sample.unseen) != []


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
    out = repairer.recompute(validated_inputs(q, k, v, **options), marks, before.clone())
    assert out.dtype == dtype and torch.equal(out[marks == 0], before[marks == 0])
    assert error(out[None, marks > 0], exact(q, k, v, **options)[None, marks > 0]) < 0.006


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("keys", "dim"), [(40, 20), (1100, 64), pytest.param(9000, 256, marks=pytest.mark.gpu)]
)
def test_the_fused_comparison_equals_pytorchs(repairer, keys, dim, masked):
    q, k, v = qkv(300, keys, dim, heads=2, kv_heads=1, dtype=torch.float16, device=DEVICE)
    mask = torch.arange(keys, device=DEVICE) > 8 if masked else None
    out = (exact(q, k, v, mask) + 0.02 * torch.randn(q.shape, device=DEVICE)).half()
    sample = ErrorEstimator(validated_inputs(q, k, v, mask=mask), 0)
    torch.testing.assert_close(
        sample.measure(out, repairer), sample.measure(out), atol=0, rtol=0.02
    )
    out[0, 1, 0, 0] = torch.inf  # in no sampled row
    assert sample.measure(out, repairer)[0, 0].isfinite().all(1).tolist() == [True, False]


@pytest.fixture
def session(request, monkeypatch):
    """On the CPU, Triton's interpreter repairs what stand-ins and the references compute."""
    monkeypatch.setattr(autotune, "break_even", lambda *_: 0.8)
    if not ON_GPU:
        request.getfixturevalue("pretend")("sm89")
        timed_as(monkeypatch, {})
        monkeypatch.setattr(Triton, "run", lambda self, call: reference.attend(call))
        monkeypatch.setattr(Triton, "label", lambda self, call: "Triton-sparse 8-bit")
    short = {"steps": 1, "sparse_start": 0, "min_tokens": 0}
    return lambda *choices, **options: ap.Session(*choices, **short | options)


def errors_of(session, tensors, waits=True):
    """Each head's, for one call of layer 0. Without `waits`, the CPU must not read the result."""
    tensors = [x.repeat(1, 1, 1, 4).to(DEVICE, torch.float16) for x in tensors]
    with mock.patch.object(ErrorEstimator, "read", ErrorEstimator.read if waits else None):
        out = session.attention(*tensors, layer=0, scale=1 / 16)
    return head_errors(out, *tensors, scale=1 / 16)


def spoil(monkeypatch, how, times=1):
    """The next results of the bundled kernels."""

    def run(self, call):
        out = real(self, call)
        if next(left, None) is not None:
            how(out)
        return out

    backend = (
        next(x for x in BUNDLED.values() if x.supports(local_devices()[0])) if ON_GPU else Triton
    )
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
        spoil(monkeypatch, lambda out: out[:, 1].mul_(1.3))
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


def test_under_a_fixed_density_only_nan_is_repaired(session, monkeypatch):
    tensors = on_a_ring(1.0, 1.0, tokens=600)
    with session("Triton-sparse", "high", density=0.05) as run:
        first = errors_of(run, tensors)
        assert torch.equal(errors_of(run, tensors, waits=False), first) and first.min() > 0.02
        spoil(monkeypatch, one_nan)
        errors = errors_of(run, tensors, waits=False)
    assert errors[0] < 0.005 and errors[1] == first[1] and not run.report["fallbacks"]


def verified_steps(run, monkeypatch, host_seconds):
    """Of ten, for each of two layers."""
    monkeypatch.setattr(autotune, "SHORT_CALL_SECONDS", 5e-4)
    timed_as(monkeypatch, {HOST: host_seconds})
    tensors = qkv(128, 128, heads=1, dtype=torch.float16, device=DEVICE)
    for step, layer in itertools.product(range(10), range(2)):
        run.attention(*tensors, layer=layer, step=step)
    verified = [cell for cell in run.report["cells"] if cell["error"] is not None]
    return [[cell["step"] for cell in verified if cell["layer"] == layer] for layer in range(2)]


@pytest.mark.parametrize(
    ("host_seconds", "steps"), [(1e-3, [[0, 7], [0, 6]]), (2e-3, [[*range(10)]] * 2)]
)
def test_short_calls_of_the_bundled_kernels_are_verified_in_turn(
    session, monkeypatch, host_seconds, steps
):
    run = session("Triton-sparse", "balanced", steps=10, density=1)
    assert verified_steps(run, monkeypatch, host_seconds) == steps


def test_short_calls_near_the_ceiling_are_all_verified(session, monkeypatch):
    spoil(monkeypatch, lambda out: out.mul_(1.03), times=20)
    run = session("Triton-sparse", "balanced", steps=10, density=1)
    assert verified_steps(run, monkeypatch, 1e-3) == [[*range(10)]] * 2


def test_short_calls_of_an_optional_package_are_all_verified(pretend, session, site, monkeypatch):
    site.add("sageattention", sage())
    run = session("Sage", "balanced", steps=10)
    assert verified_steps(run, monkeypatch, 1e-3) == [[*range(10)]] * 2
    assert counts(run.report) == {"Sage 2": 20}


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

"""A planned sparse call is judged and mended on the device: the GPU, or Triton's interpreter."""

import pytest
import torch
from oracle import DEVICE, error, exact, qkv
from stand_ins import gpu
from test_budget import head_errors, on_a_ring
from test_node import SLOT, options_of, stock, wan  # noqa: F401 (fixtures)

from attention_pilot.backend_loader.backends.bundled import Triton
from attention_pilot.core.device import local_devices
from attention_pilot.core.inputs import validated_inputs
from attention_pilot.dispatch import autotune, guard, mend
from attention_pilot.dispatch.estimator import ErrorEstimator, Look
from attention_pilot.kernels.engines import TritonEngine
from attention_pilot.nodes.patch import patch
from attention_pilot.nodes.settings import Settings

pytest.importorskip("triton")
from attention_pilot.kernels.ops.judging import heads_to_recompute

# ruff: noqa: F811 (the fixtures above are arguments below)
pytestmark = pytest.mark.xdist_group("comfyui")
ON_GPU = torch.cuda.is_available()


def marked(norms, ceiling, unseen=0.0, head_limit=9, margins=(0.5, 1.5)):
    marks = heads_to_recompute(
        norms.to(DEVICE, torch.float64), unseen, ceiling, head_limit, margins
    )
    return marks.nonzero().flatten().tolist()


def with_errors(*errors, rows=70):
    right = torch.rand(len(errors), rows) + 1
    return torch.stack([right * torch.tensor(errors)[:, None], right])


@pytest.mark.parametrize(("ceiling", "heads"), [(0.11, []), (0.09, [1]), (0.05, [1, 3])])
def test_the_fewest_heads_are_marked(ceiling, heads):
    assert marked(with_errors(0.05, 0.18, 0.05, 0.12), ceiling) == heads


def test_one_bad_head_is_marked_though_the_mean_holds():
    assert marked(with_errors(*[0.01] * 39, 0.2), 0.1, head_limit=0.18) == [39]


def test_the_device_has_the_same_doubt_as_the_cpu():
    q, k, v = qkv(700, 40, 16, heads=3)
    out = exact(q, k, v).float() + 0.02 * torch.randn(q.shape) * torch.randn(700, 1) ** 2
    sample = ErrorEstimator(validated_inputs(q, k, v), 0, Look.USUAL)
    reading, norms = sample.read(out), sample.norms(out)
    assert marked(norms, reading.mean + 0.51 * reading.stderr, sample.unseen) == []
    assert marked(norms, reading.mean + 0.49 * reading.stderr, sample.unseen) != []


@pytest.fixture
def mender():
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
def test_only_the_marked_heads_are_redone(mender, dim, dtype):
    q, k, v = qkv(150, 150, dim, batch=2, heads=4, kv_heads=2, dtype=dtype, device=DEVICE)
    options = {"mask": torch.arange(150, device=DEVICE) < 140, "scale": -0.1}
    before = torch.randn_like(q.transpose(1, 2).contiguous()).transpose(1, 2)
    marks = torch.tensor([0, 1, 1, 0], dtype=torch.uint8, device=DEVICE)
    out = mender.recompute(validated_inputs(q, k, v, **options), marks, before.clone())
    assert out.dtype == dtype and torch.equal(out[:, ::3], before[:, ::3])
    assert error(out[:, 1:3], exact(q, k, v, **options)[:, 1:3]) < 0.006


@pytest.fixture
def layer(wan, stock, mender, monkeypatch):
    """`layer(tensors)` evaluates a model of one budgeted call, and returns each head's error."""
    monkeypatch.setattr(autotune, "break_even", lambda *_: 0.8)
    if not ON_GPU:  # the sparse pass stays with the plain version, which is quicker
        monkeypatch.setattr(mend, "supported", lambda *_: [Triton.load(mender.device)])
    run = options_of(patch(wan, Settings("Triton-sparse", "fast", min_tokens=0)))[SLOT].run
    read = ErrorEstimator.read
    monkeypatch.setattr(ErrorEstimator, "read", lambda *a: layer.waits.append(None) or read(*a))

    @torch.inference_mode()
    def layer(tensors, dtype=torch.float16):
        layer.waits.clear()
        tensors = [x.repeat(1, 1, 1, 4).to(DEVICE, dtype) for x in tensors]
        options = {"skip_reshape": True, "skip_output_reshape": True, "scale": 1 / 16}
        options["transformer_options"] = {"sigmas": torch.tensor([0.5])}
        args = (*tensors, tensors[0].shape[1])
        (out,) = run.evaluate(lambda: [run.attend(stock, args, options)], tensors[0], True)
        return head_errors(out, *tensors, scale=options["scale"])

    layer.report, layer.waits = run.report, []
    return layer


def test_a_planned_call_waits_for_nothing_and_its_hard_heads_are_redone(layer):
    assert layer(on_a_ring(0.3, 0.3, 0.3, 0.3)).mean() <= 0.1 and layer.waits
    assert layer(on_a_ring(0.3, 0.3, 0.3, 0.3)).min() > 0.01 and not layer.waits
    errors = layer(on_a_ring(0.3, 2.0, 0.3, 0.3))
    assert errors[1] < 0.005 < errors[[0, 2, 3]].min() and errors.mean() <= 0.1
    assert not layer.waits and not layer.report.events
    assert layer.report.errors.checked_calls == 3 and layer.report.errors.worst_head < 0.18


def test_a_planned_call_that_returns_nan_is_redone(layer, monkeypatch):
    def spoiled(backend, call, report):
        out = run(backend, call, report)
        if call.pattern is not None:
            out[0, 0, 7] = torch.nan
        return out

    # On a GPU the call is redone in 8 bits.
    dtype, bound = (torch.float16, 0.02) if ON_GPU else (torch.float32, 1e-4)
    layer(tensors := on_a_ring(0.3, 0.3), dtype)
    run = guard.run_unchecked
    monkeypatch.setattr(guard, "run_unchecked", spoiled)
    assert layer(tensors, dtype).max() < bound
    assert f"{'' if ON_GPU else 'PyTorch chunked'}: returned NaN" in layer.report.summary()


def test_the_ceiling_holds_when_the_device_cannot_mend(layer, monkeypatch):
    def broken(*_):
        tries.append(None)
        raise RuntimeError("no compiler")

    tries = []
    monkeypatch.setattr(TritonEngine, "recompute", broken)
    layer(on_a_ring(0.3, 0.3))
    for _ in range(2):
        errors = layer(on_a_ring(0.3, 1.4))
        assert errors.mean() <= 0.1 and errors.max() <= 0.2 and layer.waits
    assert len(tries) == 1 and "no compiler" in layer.report.events[-1]

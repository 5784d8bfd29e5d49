"""Calibration: what it mends, what must not spoil it, and its fused twin."""

from dataclasses import replace

import pytest
import torch
from oracle import DEVICE, distance, exact, head_errors, on_a_ring, qkv
from stand_ins import gpu

import attention_pilot as ap
from attention_pilot.budget.calibration import calibrate
from attention_pilot.budget.guard import Guard
from attention_pilot.core.device import local_devices
from attention_pilot.core.inputs import validated_inputs
from attention_pilot.kernels.engines import TritonEngine
from attention_pilot.patterns import Grouped

ROWS = range(1, 1000, 4)


def off_by_a_linear_map(dim=16, heads=2, batch=1, dtype=torch.float32, device="cpu", keys=40):
    """A call, its exact result, and a result that is some percent off."""
    q, k, v = qkv(1000, keys, dim, heads, batch=batch, dtype=dtype, device=device)
    right = exact(q, k, v).float()
    drift = q[..., :4].float() @ torch.randn(4, dim, device=device) * 0.02 + 0.02
    wrong = right * 0.95 + drift * right.square().mean(3, keepdim=True).sqrt()
    return validated_inputs(q, k, v), right, wrong.to(dtype)


@pytest.fixture(params=["plain", "fused"])
def engine(request):
    if request.param == "fused":
        return TritonEngine(local_devices()[0] if DEVICE == "cuda" else gpu("sm89"))


@pytest.fixture
def case():
    return off_by_a_linear_map(heads=1, dtype=torch.float16, device=DEVICE)


def test_a_bias_is_mostly_removed_from_rows_that_the_fit_has_not_seen():
    call, right, out = off_by_a_linear_map()
    before = distance(out[:, :, ::2], right[:, :, ::2])
    calibrate(call, out, ROWS)
    assert distance(out[:, :, ::2], right[:, :, ::2]) < 0.4 * before


@pytest.mark.parametrize("factor", [0, 1000, -1])
def test_one_row_that_is_far_off_does_not_spoil_the_others(factor):
    call, right, out = off_by_a_linear_map()
    before = distance(out[:, :, ::2], right[:, :, ::2])
    out[:, :, ROWS[7]] *= factor
    calibrate(call, out, ROWS)
    assert distance(out[:, :, ::2], right[:, :, ::2]) < 0.45 * before


def test_a_faint_row_gets_a_faint_correction():
    call, _, out = off_by_a_linear_map()
    out[:, :, ::2] *= 1e-3
    before = out.clone()
    calibrate(call, out, ROWS)
    assert 0.02 < distance(out[:, :, ::2], before[:, :, ::2]) < 0.1


@pytest.mark.parametrize("row", [ROWS[3], 2])
def test_nan_and_infinity_neither_spread_nor_vanish(case, engine, row):
    call, _, out = case
    out[0, 0, row, :2] = torch.tensor([torch.nan, torch.inf])
    calibrate(call, out, ROWS, engine)
    assert out[0, 0, row, 0].isnan() and (~out.isfinite()).sum() == 2


def test_a_value_near_the_limit_of_fp16_does_not_overflow(case, engine):
    call, _, out = case
    out[0, 0, 2] = 65_000
    calibrate(call, out, ROWS, engine)
    assert out.isfinite().all()


@pytest.mark.parametrize(
    ("dim", "dtype"),
    [
        (20, torch.float16),
        *(pytest.param(dim, torch.bfloat16, marks=pytest.mark.gpu) for dim in (64, 128, 256)),
    ],
)
@pytest.mark.parametrize("engine", ["fused"], indirect=True)
def test_the_fused_fit_equals_its_twin_and_spares_always_dense_rows(engine, dim, dtype):
    call, right, before = off_by_a_linear_map(dim, dtype=dtype, device=DEVICE)
    call = replace(call, layout=ap.Layout(700, 990, references=((10, 300),)))
    rows = torch.randint(700, 990, (1, 2, 100), dtype=torch.int32, device=DEVICE)
    fused, plain = before.transpose(1, 2).contiguous().transpose(1, 2), before.clone()
    squares = calibrate(call, fused, rows, engine), calibrate(call, plain, rows)
    torch.testing.assert_close(*(x / x.amax() for x in squares))  # a padded dim scales them all
    assert distance(fused, plain) < 0.15 * distance(plain, before)
    assert distance(fused[:, :, 10:300], right[:, :, 10:300]) < 0.8 * distance(before, right)
    for dense in (slice(10), slice(300, 700), slice(990, None)):
        assert torch.equal(fused[:, :, dense], before[:, :, dense])


@pytest.mark.gpu
def test_the_fit_has_the_same_bits_in_any_batch():
    call, _, out = off_by_a_linear_map(128, 4, 3, torch.bfloat16, "cuda", keys=20_000)
    engine, alone = TritonEngine(local_devices()[0]), out[2:].clone()
    calibrate(call, out, ROWS, engine)
    calibrate(call.for_items(slice(2, 3)), alone, ROWS, engine)
    assert torch.equal(out[2:], alone)


def test_a_density_is_calibrated_and_a_pattern_is_not(fresh):
    tensors, errors = qkv(2048, 2048, 16), {}
    for name, value in (("density", 0.15), ("pattern", Grouped(0.15))):
        with ap.Session(quality="exact", min_tokens=0, **{name: value}) as session:
            errors[name] = head_errors(session.attention(*tensors), *tensors).mean().item()
        assert session.report["error"]["mean"] == pytest.approx(errors[name], rel=0.2)
    assert errors["density"] < 0.9 * errors["pattern"]
    plain = ap.attention(*tensors, pattern=Grouped(0.15), check=False)
    assert head_errors(plain, *tensors).mean().item() == errors["pattern"]


def test_a_fit_that_goes_wrong_is_caught_and_the_layer_then_plans_with_more_room(
    fresh, sparsity_pays, monkeypatch
):
    def spoil(self, call, out, rows):
        out[:, 0] *= 1.2
        return out.square().mean(3)

    tensors, densities = on_a_ring(*[1.0] * 6), []
    for misses in (False, True):
        with ap.Session(min_tokens=0) as session, monkeypatch.context() as patch:
            if misses:
                patch.setattr(Guard, "calibrate", spoil)
            errors = head_errors(session.attention(*tensors, layer=0), *tensors)
            assert (errors[0] < 1e-5) == misses and errors.mean() < 0.05
            patch.undo()
            first = session.report["density"]
            session.attention(*tensors, layer=0, step=1)
        densities.append(2 * session.report["density"] - first)
    assert densities[1] > 1.03 * densities[0]

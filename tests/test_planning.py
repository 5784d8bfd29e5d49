"""The planner: what it foretells from sampled rows, and its fused twins."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from oracle import DEVICE, head_errors, on_a_ring

import attention_pilot as ap
from attention_pilot.backend_loader.backends.pytorch import Chunked
from attention_pilot.budget import planner as planner_module
from attention_pilot.budget.planner import Planner
from attention_pilot.core.device import describe
from attention_pilot.core.inputs import validated_inputs
from attention_pilot.kernels import reference
from attention_pilot.kernels.reference import grouping, ordering
from attention_pilot.kernels.reference import planning as twin
from attention_pilot.patterns import Grouped, TopK

pytest.importorskip("triton")
from attention_pilot.kernels.ops import planning


def planned(tensors, aim, pattern=Grouped, **options):
    call = replace(validated_inputs(*tensors, **options), pattern=pattern())
    with mock.patch.multiple(planner_module, _AIM=1, _HEAD_AIM=2):
        planner = Planner(call, Chunked(describe(call.q.device), torch), aim, seed=1)
    ((*_, work),) = planner.plan(call.heads)
    out = reference.attend(work)
    options.pop("layout", None)
    return out, planner, head_errors(out, *tensors, **options)


@pytest.fixture
def any_price(monkeypatch):
    """Or a plan would stay under its aim on tensors as easy as these."""
    monkeypatch.setattr(twin, "LEAST_PRICE", 0)


@pytest.mark.parametrize("aim", [0.03, 0.1])
def test_a_plan_reaches_its_aim_and_harder_heads_get_more(any_price, aim):
    _, planner, errors = planned(on_a_ring(0.4, 0.8, 1.0, 1.2, tokens=4096), aim)
    assert errors.mean().item() == pytest.approx(aim, rel=0.15)
    assert planner.densities[0, 0] < planner.densities[0, 3] < 1


def test_top_k_is_planned_too(any_price):
    q, k, v = on_a_ring(0.3, 0.6, tokens=4096)
    around = torch.atan2(k[0, 0, :, 1], k[0, 0, :, 0]).argsort()
    _, planner, errors = planned([x[:, :, around] for x in (q, k, v)], 0.05, TopK)
    assert 0.03 < errors.mean() < 0.06 and planner.densities.max() < 0.6


def test_of_two_heads_as_hard_the_louder_gets_more():
    q, k, v = (x.repeat(1, 2, 1, 1) for x in on_a_ring(1.0, tokens=4096))
    v[:, 1] *= 5
    _, planner, errors = planned((q, k, v), 0.05)
    assert planner.densities[0, 1] > 1.2 * planner.densities[0, 0] and errors[1] < 0.6 * errors[0]


def test_the_weight_of_always_dense_keys_is_part_of_the_plan(any_price):
    q, k, v = on_a_ring(1.0, 1.0, tokens=3000)
    alone = planned([x[:, :, 1000:] for x in (q, k, v)], 0.03)[1]
    out, planner, _ = planned((q, k, v), 0.03, layout=ap.Layout(1000, 3000))
    errors = head_errors(out[:, :, 1000:], q[:, :, 1000:], k, v)
    assert errors.mean().item() == pytest.approx(0.03, rel=0.2) and planner.rows.min() >= 1000
    assert planner.densities.mean() < 0.9 * alone.densities.mean()


@pytest.mark.parametrize(
    ("heads", "layout", "checked"),
    [
        (1, ap.Layout(0, 2048), 256),
        (12, ap.Layout(0, 2048), 256),
        (56, ap.Layout(0, 2048), 128),
        (56, ap.Layout(640, 2048), 128),
        (56, ap.Layout(0, 1024, references=((1024, 2048),)), 256),
    ],
)
def test_only_many_heads_are_checked_on_fewer_rows_and_in_whole_tiles(heads, layout, checked):
    x = torch.zeros(1, heads, 2048, 8)
    call = validated_inputs(x, x, x, layout=layout)
    planner = Planner(call, Chunked(describe(x.device), torch), 0.05, seed=1)
    sample = planner.sample(torch.ones(x.shape[:3]))
    assert (planner.rows.shape[2], sample.rows.shape[2]) == (256, checked)


def test_the_check_has_fresh_rows_and_the_loudest_among_them():
    _, planner, _ = planned(on_a_ring(0.8, 0.8, tokens=4096), 0.05, layout=ap.Layout(96, 4096))
    squares = torch.ones(1, 2, 4096)
    squares[0, 1, 100::500] = 200
    sample = planner.sample(squares)
    quiet, loud = (set(rows.tolist()) for rows in sample.rows[0])
    assert len(quiet & set(planner.rows[0, 0].tolist())) < 50 and loud > set(range(100, 4096, 500))
    estimate = (squares.gather(2, sample.rows.long()) * sample.weights).sum(2)
    torch.testing.assert_close(estimate, squares.sum(2), rtol=0.1, atol=0)


@pytest.mark.parametrize("helpers", [planning, twin])
def test_rows_are_drawn_where_the_risk_is_and_weighed_to_make_up_for_it(helpers):
    distances = torch.rand(1, 2, 20_000, device=DEVICE) + 0.5
    distances[..., ::1000] = 20
    squares = torch.ones_like(distances)
    squares[..., 500::2000] = 500
    for given, risky in ((None, range(0, 20_000, 1000)), (squares, range(500, 20_000, 2000))):
        rows, weights = helpers.pick_rows(distances, 256, 7, 0, given)
        assert (weights.sum(2) / 20_000 - 1).abs().max() < 0.1
        assert all(set(each) > set(risky) for each in rows[0].tolist())
    both = (helpers.pick_rows(distances, 256, seed, 0)[0][0, 0].tolist() for seed in (14, 15))
    others = [{row for row in each if row % 1000} for each in both]
    assert len(others[0] & others[1]) < 15  # a planner's second sample is fresh
    assert not torch.equal(rows, helpers.pick_rows(distances, 256, 8, 0, squares)[0])


@pytest.mark.parametrize("kind", ["summaries", "always-dense keys", "dropped"])
@pytest.mark.parametrize("dim", [48, pytest.param(256, marks=pytest.mark.gpu)])
def test_the_fused_curves_equal_their_twins(kind, dim):
    scale = 4 / dim
    q, k, v = (x.repeat(1, 1, 1, dim // 16).to(DEVICE).half() for x in on_a_ring(0.8, tokens=700))
    q_side, k_side = ordering.sides(q, k)
    q_order, k_order = ordering.orders(q_side, k_side)
    queries = grouping.gather_queries(q_side, q_order, torch.empty_like(q))
    into = [grouping.room_for(k, 128 + 700) for _ in "kv"]
    sketch, same = (x.sketch_of(v, k_order[0, 0, :500].int()) for x in (planning, twin))
    torch.testing.assert_close(sketch.basis, same.basis.half())
    same = replace(same, basis=sketch.basis)
    torch.testing.assert_close(vars(sketch), vars(same), atol=1e-5, rtol=1e-4)
    keys = grouping.gather_keys(k_side, sketch, k_order, q_side.mean, scale, into)
    ranking, features = grouping.rank_runs(queries, keys, scale), keys.features.half()
    evidence = twin.Evidence(
        queries.q, k, k_order.int(), keys.k[:, :, :128], features, sketch.gain, scale, ranking,
        queries.distances,
    )  # fmt: skip
    if kind == "always-dense keys":
        bias = torch.randn(1, 1, 1, 96, device=DEVICE).masked_fill(k[0, 0, :96, 0] > 3, -torch.inf)
        evidence = replace(evidence, dense_keys=(k[:, :, :96], features[:, :, -96:].clone(), bias))
    if kind == "dropped":
        evidence = replace(
            evidence, k=keys.k[:, :, 128:], key_order=None, summaries=None,
            features=features[:, :, 128:].clone(), ranking=replace(ranking, bias=None),
        )  # fmt: skip

    rows, weights = twin.pick_rows(queries.distances, 12, 0, 0)
    curves, expected = (x.error_curves(evidence, rows, weights).sum(2) for x in (planning, twin))
    errors, expected_errors = ((x / x[..., :1]).sqrt() for x in (curves, expected))
    torch.testing.assert_close(curves[..., 0], expected[..., 0], atol=0, rtol=0.01)
    small = expected_errors < 0.5
    torch.testing.assert_close(errors[small], expected_errors[small], atol=5e-4, rtol=0.02)
    assert expected_errors[small].max() > 0.02


def allocated(helpers, onsets, e_folding, aim=0.04):
    """For heads whose error is 0.04 at their onset, and grows e-fold in so many levels."""
    onsets, levels = torch.tensor(onsets, device=DEVICE), torch.arange(64.0, device=DEVICE)
    curves = ((levels - onsets[..., None]) / e_folding).exp().mul(0.04).square()
    curves[..., 0] = 1
    counts = torch.full((*onsets.shape, 1, 64), 10, dtype=torch.int32, device=DEVICE)
    thresholds, densities = helpers.allocate(curves, counts, torch.ones_like(onsets), aim, 0.06)
    return thresholds, densities, ((thresholds - onsets) / e_folding).exp() * 0.04


@pytest.mark.parametrize("helpers", [planning, twin])
def test_accuracy_that_is_cheap_is_bought(helpers):
    """A level is 1 / 64 of the density, and the last one bought saves a sixth of the error."""
    errors = allocated(helpers, [[40.0, 45, 50, 55]], 6)[2]
    assert errors.mean().item() == pytest.approx(0.04**2 * 6 / 64 / twin.LEAST_PRICE, rel=0.2)


@pytest.mark.parametrize("helpers", [planning, twin])
def test_a_tight_aim_spends_more_of_its_error_than_the_least_price_would(helpers, monkeypatch):
    """That price is twice the highest floor here."""
    spent = allocated(helpers, [[40.0, 45, 50, 55]], 6, aim=0.016)[2].mean()
    monkeypatch.setattr(twin, "HIGHEST_FLOOR", 1)
    otherwise = allocated(helpers, [[40.0, 45, 50, 55]], 6, aim=0.016)[2].mean()
    assert 2 * otherwise < spent < 0.016


@pytest.mark.parametrize("helpers", [planning, twin])
def test_an_allocation_spends_each_items_budget_and_no_more(helpers):
    onsets = [[35, 40, 45, 50], [45, 30, -50, torch.nan]]
    thresholds, densities, errors = allocated(helpers, onsets, 24)
    assert errors[0].mean().item() == pytest.approx(0.04, rel=0.02)
    assert 0.05 < errors[1, :2].min() <= errors[1, :2].max() <= 0.06
    assert thresholds[1, 2:].tolist() == [0, 0]  # too hard to gain, and not a number
    torch.testing.assert_close(densities, 1 - thresholds / 64)


@pytest.mark.parametrize("helpers", [planning, twin])
def test_a_heads_rows_depend_on_its_number_alone(helpers):
    distances = (torch.rand(1, 3, 900, device=DEVICE) + 0.5).repeat(2, 1, 1)
    rows, _ = helpers.pick_rows(distances, 64, 7, 0, squares := distances**9)
    alone, _ = helpers.pick_rows(distances[:1, 2:].clone(), 64, 7, 2, squares[:1, 2:].clone())
    assert torch.equal(rows[0], rows[1]) and torch.equal(rows[:1, 2:], alone)
    assert (rows == twin.pick_rows(distances, 64, 7, 0, squares)[0]).float().mean() > 0.9

"""Whole sampling runs through ComfyUI: the budget, the guard's redoing, Auto and the report."""

import json
import weakref

import pytest
import torch
from oracle import error, exact, qkv
from stand_ins import sage
from test_budget import on_a_ring
from test_node import SLOT, offered, options_of, sample, stock, wan  # noqa: F401 (fixtures)

import attention_pilot as ap
from attention_pilot.backend_loader import constraints
from attention_pilot.backend_loader.backends.sage import Sage
from attention_pilot.core.choices import Quality
from attention_pilot.core.inputs import validated_inputs
from attention_pilot.dispatch import autotune, dispatcher, timings
from attention_pilot.dispatch import estimator as checks
from attention_pilot.dispatch.context import HOST
from attention_pilot.dispatch.estimator import ErrorEstimator, Look
from attention_pilot.nodes import run as run_module
from attention_pilot.nodes.method import Method
from attention_pilot.nodes.patch import patch
from attention_pilot.nodes.settings import Settings

# ruff: noqa: F811 (the fixtures above are arguments below)
pytestmark = pytest.mark.xdist_group("comfyui")


@pytest.fixture
def render(wan, sample, fresh):
    """Five steps of three layers. Returns the latent and the run's report."""

    def render(*choices, method=None, sampling=None, model=wan, **advanced):
        reports = []
        out, line = sample(
            patch(model, Settings(*choices, **advanced), method, reports.append), **sampling or {}
        )
        (report,) = json.loads(json.dumps(reports, allow_nan=False))
        assert report["summary"] == line
        return out, report

    return render


def counts(report):
    return {each["backend"]: each["count"] for each in report["calls"]}


def timed_as(monkeypatch, seconds):
    """Each call takes this long, by backend."""
    monkeypatch.setattr(
        timings, "rates", lambda _, call, *rest: {n: s / call.work for n, s in seconds.items()}
    )


def test_the_report_of_a_sparse_run(render):
    _, report = render("PyTorch", density=0.3, min_tokens=384, dense_layers="1")
    assert counts(report) == {"PyTorch chunked at 30% density": 8, "PyTorch": 22}
    assert report["calls"][0]["backend"] == "PyTorch chunked at 30% density"  # most of the work
    assert (report["steps"], report["sparse_steps"]) == (5, [1, 2, 3, 4])
    assert report["density"] == pytest.approx(0.3) and report["ceiling"] is None
    assert report["kept_dense"] == [
        {"reason": "below min_tokens", "count": 15},
        {"reason": "in dense_layers", "count": 4},
        {"reason": "outside the sparse steps", "count": 3},
    ]
    cells = {(cell["step"], cell["layer"]): cell for cell in report["cells"]}
    sparse = [cell["error"] for cell in cells.values() if cell["density"] < 1]
    assert len(cells) == 15 and cells[2, 1]["density"] == 1 and len(sparse) == 8
    assert report["error"]["checked_calls"] == 8 and report["error"]["worst_call"] == max(sparse)
    assert report["error"]["mean"] == pytest.approx(sum(sparse) / 8) and min(sparse) > 0.1
    assert "Sparse in steps 2-5 of 5, at 30% density." in report["summary"]
    assert report["finished"] and not report["warnings"] and not report["events"]


def test_time_saved_is_an_estimate_against_comfyuis_function(render, monkeypatch):
    timed_as(monkeypatch, {HOST: 3e-6, "PyTorch": 1e-6})
    _, report = render("PyTorch", "exact")
    time = report["time"]
    assert time["attention_seconds"] == pytest.approx(30e-6) and time["attention_estimated"]
    assert time["saved_seconds"] == pytest.approx(60e-6)
    assert time["attention_speedup"] == pytest.approx(3)
    assert time["step_speedup"] == pytest.approx(1 + 2 * time["attention_share"])
    assert "Estimated against ComfyUI's own function" in report["summary"]
    assert "no backend could gain more than another 1.00x" in report["summary"]


def test_a_loss_is_reported_as_one(render, monkeypatch):
    timed_as(monkeypatch, {HOST: 1e-6, "PyTorch": 2e-6})
    assert "lost (attention 0.50x" in render("PyTorch", "exact")[1]["summary"]


def test_the_report_warns_when_the_patch_was_never_called(wan, sample):
    model = patch(wan, Settings(), on_report=(reports := []).append)
    options_of(model)[SLOT] = lambda func, *a, **k: func(*a, **k)
    sample(model)
    assert reports[0]["calls"] == [] and "never called" in reports[0]["warnings"][0]


def test_auto_measures_once_and_the_same_seed_gives_the_same_result(render, monkeypatch):
    for limit in ("_BACKEND_LIMIT", "_SPARSITY_LIMIT"):  # or a busy machine would cut them short
        monkeypatch.setattr(autotune, limit, 60)
    first, report = render("Auto", min_tokens=384)
    assert report["time"]["measuring_seconds"] > 0 and sum(counts(report).values()) == 30
    monkeypatch.setattr(timings, "_known", {})  # a restart
    second, again = render("Auto", min_tokens=384)
    assert torch.equal(first, second) and counts(again) == counts(report)
    assert again["time"]["measuring_seconds"] == 0


def test_where_comfyui_is_fastest_its_calls_are_not_even_read(
    wan, render, sample, offered, monkeypatch
):
    timed_as(monkeypatch, {HOST: 1e-3, "PyTorch": 2e-3})
    out, report = render("Auto")
    assert torch.equal(out, sample(wan)[0]) and counts(report) == {HOST: 30}
    assert len(offered) == 2  # the first of self-attention, and of cross-attention
    assert report["time"]["saved_seconds"] == 0


@pytest.mark.parametrize(
    ("saved", "calls"), [(5e-4, {"PyTorch": 6, HOST: 24}), (1e-3, {"PyTorch": 30})]
)
def test_auto_steps_aside_where_an_evaluation_would_gain_too_little(
    render, monkeypatch, saved, calls
):
    timed_as(monkeypatch, {HOST: 2e-3, "PyTorch": 2e-3 - saved})
    assert counts(render("Auto")[1]) == calls
    assert counts(render("PyTorch")[1]) == {"PyTorch": 30}


@torch.inference_mode()
def test_auto_that_has_stepped_aside_still_serves_a_new_shape(wan, stock, fresh, monkeypatch):
    run = options_of(patch(wan, Settings("Auto")))[SLOT].run

    def evaluation(tokens):
        q, k, v = qkv(tokens, tokens)
        run.evaluate(lambda: [run.attend(stock, (q, k, v, 2), {"skip_reshape": True})], q, True)

    timed_as(monkeypatch, {HOST: 1e-3, "PyTorch": 2e-3})
    evaluation(64)
    timed_as(monkeypatch, {HOST: 2e-2, "PyTorch": 1e-2})
    for tokens in (64, 256, 64, 256):
        evaluation(tokens)
    assert counts(run.close()) == {HOST: 3, "PyTorch": 2}


def test_timing_shows_progress_and_can_be_cancelled(comfy, render, monkeypatch):
    def cancel(done, total, *_, **__):
        seen.append((done, total))
        raise comfy.model_management.InterruptProcessingException

    seen = []
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", cancel)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        render("Auto")
    assert seen == [(0, 2)] and not timings._known


def test_random_weights_run_dense_and_say_why(wan, render, sample, monkeypatch):
    monkeypatch.setattr(autotune, "break_even", lambda *_: 0.5)
    out, report = render("Auto", min_tokens=384)
    torch.testing.assert_close(out, sample(wan)[0], atol=1e-4, rtol=1e-4)
    assert {"reason": "sparsity would not pay", "count": 12} in report["kept_dense"]


def test_each_layer_of_an_unknown_family_gets_its_own_budget(wan, stock, fresh, monkeypatch):
    monkeypatch.setattr(autotune, "break_even", lambda *_: 0.8)
    override = options_of(patch(wan, Settings("Auto", "fast", min_tokens=0)))[SLOT]
    layout = {"skip_reshape": True, "skip_output_reshape": True}
    for _ in range(3):
        options = {"sigmas": torch.tensor([0.5])}
        for noise in (0.2, 1.4):
            tensors = on_a_ring(noise)
            out = override(stock, *tensors, 1, transformer_options=options, **layout)
            assert error(out, exact(*tensors)) <= 0.1
    easy, hard = (cell["density"] for cell in override.run.close()["cells"])
    assert easy < hard < 1


def test_the_node_protects_a_known_familys_text(comfy, offered):
    import families

    case = families.flux()
    case.sample(patch(case.model, Settings("PyTorch", density=0.2, min_tokens=0, sparse_start=0)))
    assert offered and all(
        call.has_dense_tokens and call.layout.start and call.pattern for call in offered
    )


@pytest.fixture
def flaky(pretend, site, monkeypatch):
    """A Sage, taking float32, that spoils its results on the calls that `when` picks by number."""
    pretend("sm89", triton=False)
    timed_as(monkeypatch, {})
    monkeypatch.setattr(Sage, "not_supported_reasons", lambda self, call: iter(()))

    def flaky(when, statement="out[0, 0, 3, 1] = torch.nan"):
        body = f"""n = core.calls = getattr(core, "calls", 0) + 1
    out = attend(q, k, v, sm_scale, is_causal)
    if {when}:
        {statement}
    return out"""
        site.add("sageattention", sage(body))

    return flaky


@pytest.mark.parametrize(
    ("when", "statement", "evaluation_redone"),
    [
        ("n == 2", "out[0, 0, 3, 1] = torch.nan", False),  # a sort's first is checked at once
        ("n == 3", "out[0, 0, 3, 1] = torch.nan", True),  # the first evaluation is checked whole
        ("n >= 3", "out *= 1.3", True),
        ("n >= 13", "out[0, 0, 3, 1] = torch.nan", True),
        ("n >= 13", "out *= 1.3", True),
        ("n >= 26", "out = torch.randn_like(out)", True),  # in the last step
    ],
)
def test_the_render_survives_a_backend_that_goes_wrong(
    wan, render, sample, flaky, when, statement, evaluation_redone
):
    flaky(when, statement)
    out, report = render("Sage")
    torch.testing.assert_close(out, sample(wan)[0], atol=1e-4, rtol=1e-4)
    assert report["fell_back"] and "Sage was set aside" in report["summary"]
    assert ("One evaluation of the model was redone" in report["summary"]) == evaluation_redone


def test_a_passing_fault_costs_one_evaluation_and_then_every_call_is_checked(
    wan, render, sample, flaky
):
    flaky("n == 13")
    out, report = render("Sage")
    torch.testing.assert_close(out, sample(wan)[0], atol=1e-4, rtol=1e-4)
    assert counts(report) == {"Sage 2": 36} and report["error"]["checked_calls"] == 6 + 1 + 3 * 6
    assert report["events"] == ["One evaluation of the model was redone with every call checked."]


@pytest.mark.parametrize(("when", "is_wary"), [("n == 3", True), ("n % 6 == 3", False)])
def test_a_new_layer_that_misses_is_redone_and_only_a_stray_miss_makes_the_run_wary(
    render, flaky, when, is_wary
):
    flaky(when, "out *= 1.048")
    _, report = render("Sage")
    assert counts(report) == {"Sage 2": 36}
    assert report["events"] == ["One evaluation of the model was redone with every call checked."]
    assert (report["error"]["checked_calls"] >= 30) == is_wary


def test_a_glance_reads_the_same_errors_as_a_full_comparison():
    q, k, v = qkv()
    call = validated_inputs(q, k, v)
    out = exact(q, k, v).to(q.dtype)
    out = out + 0.01 * torch.randn_like(out)
    sample = ErrorEstimator(call, 0, Look.BRIEF)
    rough, full = sample.glance(out)(), sample.read(out)
    assert rough.errors == pytest.approx(full.errors) and full.stderr < rough.stderr < full.mean / 4
    out[0, 0, 0, 0] = torch.nan  # in a row that is not sampled
    spoiled = sample.glance(out)()
    assert spoiled.errors == rough.errors and spoiled.exact_is_finite and not spoiled.usable


def test_an_unread_glance_holds_nothing_that_was_computed_on_the_device(monkeypatch):
    def download(*tensors):
        on_device.extend(map(weakref.ref, tensors))
        copies = [x.clone() for x in tensors]
        return lambda: copies

    on_device, (q, k, v) = [], qkv()
    monkeypatch.setattr(checks, "download_together", download)
    read = ErrorEstimator(validated_inputs(q, k, v), 0, Look.BRIEF).glance(q)
    assert [ref() for ref in on_device] == [None, None] and read().usable


def test_few_short_calls_are_checked(render, flaky):
    flaky("False")
    assert 6 + 4 <= render("Sage")[1]["error"]["checked_calls"] <= 6 + 2 + 4 * 2


def test_every_call_of_a_stateful_model_is_checked_at_once(wan, render, flaky):
    flaky("n == 13")
    model = wan.clone()
    options_of(model)["easycache"] = None
    out, report = render("Sage", model=model)
    assert out.isfinite().all() and counts(report) == {"Sage 2": 12, "PyTorch": 18}


@pytest.fixture
def waits(monkeypatch):
    """Every call counts as long. Lists the checks that were read as soon as they were made."""
    monkeypatch.setattr(run_module, "_ALWAYS_CHECKED_FROM", 0)
    waits, read = [], ErrorEstimator.read
    monkeypatch.setattr(ErrorEstimator, "read", lambda *a: waits.append(None) or read(*a))
    return waits


@pytest.mark.parametrize(("gain", "waited"), [(1.01, 6), (1.045, 30)])
def test_long_calls_are_all_checked_and_wait_only_when_new_or_near_the_ceiling(
    render, flaky, waits, gain, waited
):
    flaky("True", f"out *= {gain}")
    _, report = render("Sage")
    assert counts(report) == {"Sage 2": 30} and len(waits) == waited and not report["events"]
    assert report["error"]["checked_calls"] == 30
    assert [cell["error"] for cell in report["cells"]] == pytest.approx([gain - 1] * 15, rel=0.01)


@pytest.mark.parametrize(
    ("statement", "calls"),
    [
        ("out[0, 0, 3, 1] = torch.nan", {"Sage 2": 24, "PyTorch": 12}),
        ("out *= 1.06", {"Sage 2": 36}),
    ],
)
def test_one_long_call_that_goes_wrong_is_redone_with_its_evaluation(
    wan, render, sample, flaky, waits, statement, calls
):
    flaky("n == 13", statement)
    out, report = render("Sage")
    torch.testing.assert_close(out, sample(wan)[0], atol=1e-4, rtol=1e-4)
    assert counts(report) == calls and report["error"]["worst_call"] < 1e-4


def test_short_calls_skip_dispatch_and_are_counted_all_the_same(render, flaky, offered):
    flaky("False")
    _, report = render("Sage")
    assert len(offered) == 2 and 6 + 4 <= report["error"]["checked_calls"] < 20
    assert counts(report) == {"Sage 2": 30}
    assert {cell["step"] for cell in report["cells"]} == set(range(5))


def test_a_short_call_near_the_ceiling_is_dispatched_for_its_check(render, flaky, offered):
    flaky("True", "out *= 1.045")
    _, report = render("Sage")
    assert 6 + 4 <= len(offered) == report["error"]["checked_calls"] and not report["events"]
    assert counts(report) == {"Sage 2": 30}
    assert {cell["layer"] for cell in report["cells"]} == {0, 1, 2}


def test_a_backend_that_raises_on_the_shortcut_is_set_aside(wan, render, sample, flaky):
    flaky("n == 13", "raise RuntimeError('once')")
    out, report = render("Sage")
    torch.testing.assert_close(out, sample(wan)[0], atol=1e-4, rtol=1e-4)
    assert counts(report)["Sage 2"] == 12 and "Sage: raised RuntimeError: once" in report["summary"]


@torch.inference_mode()
def test_a_call_that_must_be_exact_takes_no_8_bit_shortcut(wan, stock, flaky, monkeypatch):
    flaky("True", "out *= 1.01")
    monkeypatch.setattr(
        Sage, "not_supported_reasons", lambda _, call: constraints.accuracy(call, Quality.HIGH)
    )
    run = options_of(patch(wan, Settings("Sage")))[SLOT].run
    tensors = torch.randn(3, 1, 1, 64, 64).unbind()
    layout = {"skip_reshape": True, "skip_output_reshape": True}

    def evaluation(*flags):
        calls = [layout | {"low_precision_attention": flag} for flag in flags]
        return run.evaluate(
            lambda: [run.attend(stock, (*tensors, 1), each) for each in calls], tensors[0], True
        )

    evaluation(*[True] * 6)
    outs = evaluation(True, False, True, True, False, True)
    assert [error(out, exact(*tensors)) < 1e-4 for out in outs] == [False, True, False] * 2


def test_nan_from_the_model_is_not_blamed_on_the_backend(wan, render, flaky):
    flaky("False")
    model = wan.clone()
    model.set_model_unet_function_wrapper(
        lambda apply, a: apply(a["input"] / (a["timestep"] > 0.9), a["timestep"], **a["c"])
    )
    _, report = render("Sage", model=model)
    assert "NaN or infinity arrived" in report["summary"] and "set aside" not in report["summary"]


def test_a_fault_of_the_pack_itself_leaves_the_call_to_comfyui(wan, render, sample, monkeypatch):
    monkeypatch.setattr(dispatcher, "attend", lambda *_: 1 / 0)
    out, report = render("Auto")
    assert torch.equal(out, sample(wan)[0]) and counts(report) == {HOST: 30}
    assert "Auto: raised ZeroDivisionError" in report["summary"]


def test_a_cancelled_run_is_reported_as_unfinished(comfy, wan, sample):
    def cancel(step, *_):
        if step == 1:
            raise comfy.model_management.InterruptProcessingException

    model = patch(wan, Settings("PyTorch"), on_report=(reports := []).append)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        sample(model, callback=cancel)
    assert not reports[0]["finished"] and counts(reports[0]) == {"PyTorch": 12}


@pytest.mark.parametrize(("scheduled", "steps"), [(True, [1, 2, 3, 4]), (False, [0, 1, 2, 3, 4])])
def test_a_method_chooses_each_calls_pattern(render, scheduled, steps):
    class LastLayer(Method):
        notes = ("A branch is left out.",)

        def pattern(self, call, place):
            chosen = place.layer == 2 and call.layout.grid == (3, 8, 16) and place.steps == 5
            return ap.patterns.Grouped(0.5) if chosen else "not the last layer"

    method = LastLayer()
    method.scheduled = scheduled
    _, report = render("PyTorch", method=method, min_tokens=384 if scheduled else 10_000)
    assert counts(report)["PyTorch chunked at 50% density"] == len(steps)
    assert report["sparse_steps"] == steps and report["warnings"] == ["A branch is left out."]
    assert {"reason": "not the last layer", "count": 2 * len(steps)} in report["kept_dense"]


def test_causal_wans_own_sampler_reaches_the_node(comfy):
    import families

    model, latent, text = families.causal_wan().model, torch.randn(1, 16, 4, 6, 8), families.text()

    @torch.inference_mode()
    def sample(model):
        sampler = comfy.samplers.ksampler("ar_video", {"num_frame_per_block": 2})
        return comfy.sample.sample_custom(
            model, latent, 1.0, sampler, torch.tensor([1.0, 0.5, 0]), [[text, {}]], [[text, {}]],
            latent * 0, disable_pbar=True, seed=0,
        )  # fmt: skip

    out = sample(patch(model, Settings("PyTorch", "exact"), on_report=(reports := []).append))
    torch.testing.assert_close(out, sample(model), atol=1e-4, rtol=1e-4)
    assert list(counts(reports[0])) == ["PyTorch"]


@pytest.mark.parametrize(("min_tokens", "warnings"), [(9000, 1), (384, 0)])
def test_a_density_that_no_call_can_take_is_told_after_the_first_step(
    render, caplog, min_tokens, warnings
):
    told = []

    def after_a_step(*_):
        told.append(sum("no call can be sparse" in line for line in caplog.messages))

    render("PyTorch", density=0.3, min_tokens=min_tokens, sampling={"callback": after_a_step})
    assert told == [warnings] * 5

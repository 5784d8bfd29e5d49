"""Whole sampling runs through ComfyUI: the budget, the guard, Auto and the report."""

from unittest import mock

import pytest
import torch
from in_comfyui import (
    SLOT,
    counts,
    options_of,
    timed_as,
    with_override,
)
from oracle import error, exact, head_errors, on_a_ring, qkv
from stand_ins import flash

import attention_pilot as ap
from attention_pilot.backend_loader import constraints
from attention_pilot.backend_loader.backends.flash import Flash2
from attention_pilot.backend_loader.backends.sage import Sage
from attention_pilot.core.choices import Choice, Precision
from attention_pilot.dispatch import autotune, timings
from attention_pilot.dispatch.autotune import SHORT_CALL_SECONDS
from attention_pilot.nodes.method import Method
from attention_pilot.nodes.patch import patch
from attention_pilot.report.records import HOST
from attention_pilot.session.settings import Settings

pytestmark = pytest.mark.xdist_group("comfyui")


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
    assert report["error"]["mean"] == pytest.approx(sum(sparse) / 8) and min(sparse) > 0.05
    assert "Sparse in steps 2-5 of 5, at 30% density." in report["summary"]
    assert report["finished"] and not report["warnings"] and not report["events"]


@pytest.mark.parametrize(("seconds", "word"), [(1.0, "saved"), (1e-9, "lost")])
def test_time_saved_is_an_estimate_against_comfyuis_function(render, monkeypatch, seconds, word):
    timed_as(monkeypatch, {HOST: seconds, "PyTorch": 1e-6})
    _, report = render("PyTorch", "exact")
    time = report["time"]
    assert 0 < time["attention_seconds"] < time["model_seconds"] and not time["attention_estimated"]
    assert time["saved_seconds"] == pytest.approx(30 * seconds - time["attention_seconds"])
    assert time["attention_speedup"] == pytest.approx(30 * seconds / time["attention_seconds"])
    assert time["step_speedup"] == pytest.approx(1 + time["saved_seconds"] / time["model_seconds"])
    assert f" s {word} (attention" in report["summary"]


def test_the_report_warns_when_the_patch_was_never_called(wan, sample):
    model = patch(wan, Settings(), on_report=(reports := []).append)
    options_of(model)[SLOT] = lambda func, *a, **k: func(*a, **k)
    sample(model)
    assert reports[0]["calls"] == [] and "never called" in reports[0]["warnings"][0]


def test_auto_measures_once_and_the_same_seed_gives_the_same_result(render, monkeypatch, caplog):
    monkeypatch.setattr(timings, "LIMIT", 60)  # or a busy machine would cut it short
    monkeypatch.setattr(timings, "THROTTLED", 100)  # or make the next run time again
    first, report = render("Auto", min_tokens=384)
    assert report["time"]["measuring_seconds"] > 0 and sum(counts(report).values()) == 30
    monkeypatch.setattr(timings, "_known", {})  # a restart
    second, again = render("Auto", min_tokens=384)
    assert torch.equal(first, second) and counts(again) == counts(report)
    assert not any("Pilot: timing" in line for line in caplog.messages)


@pytest.fixture
def overridden(wan):
    """For each attention layer that runs, whether ComfyUI has an override for it."""

    def look(_, args, kwargs):
        seen.append(SLOT in kwargs["transformer_options"])

    seen, attention = [], wan.model.diffusion_model.blocks[0].self_attn
    with attention.register_forward_pre_hook(look, with_kwargs=True):
        yield seen


def test_where_comfyui_is_fastest_auto_only_counts_the_calls(wan, render, sample, monkeypatch):
    timed_as(monkeypatch, {HOST: 1e-3, "PyTorch": 2e-3})
    with mock.patch.object(ap.Session, "run", autospec=True, side_effect=ap.Session.run) as run:
        out, report = render("Auto")
    assert run.call_count == 6  # those of the first step
    assert torch.equal(out, sample(wan)[0]) and counts(report) == {HOST: 30}
    assert report["time"]["saved_seconds"] == 0


@pytest.mark.parametrize("backend", [choice.value for choice in Choice])
def test_calls_too_short_to_gain_go_to_comfyui(wan, render, sample, flaky, monkeypatch, backend):
    flaky("True")
    monkeypatch.setattr(autotune, "SHORT_CALL_SECONDS", SHORT_CALL_SECONDS)
    timed_as(monkeypatch, {HOST: 1e-6, "Sage": 1e-7, "PyTorch": 1e-7})
    out, report = render(backend)
    assert torch.equal(out, sample(wan)[0]) and counts(report) == {HOST: 30}
    assert report["events"] == [f"Calls too short to gain went to {HOST}."]
    assert not report["fell_back"]
    assert "no backend could gain more than another 1.0" in report["summary"]


def test_short_calls_stay_exact_if_comfyuis_function_may_not_be(wan, stock, render, monkeypatch):
    monkeypatch.setattr(autotune, "SHORT_CALL_SECONDS", SHORT_CALL_SECONDS)
    timed_as(monkeypatch, {HOST: 1e-6})
    model = wan.clone()
    options_of(model)[SLOT] = lambda func, *a, **k: stock(*a, **k)
    assert counts(render("Auto", "exact", model=model)[1]) == {"PyTorch": 30}
    assert counts(render("Auto", "high", model=model)[1]) == {"code in test_run": 30}


@pytest.mark.defaults
def test_short_calls_go_to_comfyui_while_others_gain(render, monkeypatch):
    timed_as(monkeypatch, lambda x, _: {HOST: 1e-2 if x.seqlen_k > 100 else 1e-4, "PyTorch": 1e-5})
    assert counts(render("Auto")[1]) == {"PyTorch": 15, HOST: 15}


@pytest.mark.defaults
def test_long_calls_that_begin_after_steps_of_only_short_ones_are_sparse(wan, render, monkeypatch):
    """As under Deep Shrink, which changes the calls and not the latent."""

    def shrunk(apply, given):
        x, scale = given["input"], 2 if given["timestep"] > 0.95 else 1
        out = apply(x[..., ::scale, ::scale], given["timestep"], **given["c"])
        return out.repeat_interleave(scale, -1).repeat_interleave(scale, -2)

    timed_as(monkeypatch, {HOST: 1e-6})
    model = wan.clone()
    model.set_model_unet_function_wrapper(shrunk)
    _, report = render("Auto", density=0.3, min_tokens=384, model=model)
    assert report["sparse_steps"] == [2, 3, 4] and sum(counts(report).values()) == 30
    assert {(cell["step"], cell["layer"]) for cell in report["cells"]} == {
        (step, layer) for step in (2, 3, 4) for layer in range(3)
    }


def test_timing_shows_progress_and_can_be_cancelled(comfy, render, monkeypatch):
    def cancel(done, total, *_, **__):
        seen.append((done, total))
        raise comfy.model_management.InterruptProcessingException

    seen = []
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", cancel)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        render("Auto")
    assert seen == [(0, 2)] and not timings._known


def test_random_weights_soon_run_dense_and_say_why(render, sparsity_pays):
    _, report = render("Auto", min_tokens=384)
    kept_dense = {each["reason"]: each["count"] for each in report["kept_dense"]}
    assert kept_dense["sparsity would not pay"] >= 11  # of 12: a plan that is made is also used
    assert report["error"]["worst_call"] <= 0.05


def test_each_layer_of_an_unknown_family_gets_its_own_budget(wan, stock, fresh, sparsity_pays):
    override = options_of(patch(wan, Settings("Auto", "fast", min_tokens=0)))[SLOT]
    layout = {"skip_reshape": True, "skip_output_reshape": True}
    for _ in range(3):
        options = {"uuids": ["cond"]}
        for noise in (0.2, 1.4):
            tensors = on_a_ring(*[noise] * 4)  # one head's sample scatters too much
            out = override(stock, *tensors, 4, transformer_options=options, **layout)
            assert head_errors(out, *tensors).mean() <= 0.1
    easy, hard = (cell["density"] for cell in override.session.report["cells"])
    assert easy < hard < 1


def test_the_node_keeps_a_known_familys_text_dense(comfy):
    import families

    def watched(func, *args, **kwargs):
        out, dense = ours(func, *args, **kwargs), func(*args, **kwargs)
        differs.append((out - dense).abs().amax((0, 2)) > 1e-4)
        return out

    case, differs = families.flux(), []
    case.latent = torch.randn(1, 16, 48, 48)
    model = patch(case.model, Settings("PyTorch", density=0.2, min_tokens=0, sparse_start=0))
    ours = options_of(model)[SLOT]
    case.sample(with_override(model, watched))
    text = case.text.shape[1]
    assert differs and all(rows[text:].any() and not rows[:text].any() for rows in differs)


@pytest.mark.parametrize(
    ("when", "statement", "served"),
    [
        ("n == 2", "out[0, 0, 3, 1] = torch.nan", 1),
        ("n == 13", "out[0, 0, 3, 1] = torch.nan", 12),
        ("n >= 13", "out *= 1.3", 12),
        ("n == 13", "raise RuntimeError('once')", 12),
        ("n >= 26", "out = torch.randn_like(out)", 25),  # in the last step
    ],
)
def test_a_fault_is_repaired_in_its_call_and_no_forward_pass_runs_twice(
    wan, render, sample, flaky, overridden, when, statement, served
):
    flaky(when, statement)
    out, report = render("Sage")
    assert len(overridden) == 5 and counts(report) == {"Sage 2": served, "PyTorch": 30 - served}
    torch.testing.assert_close(out, sample(wan)[0], atol=1e-4, rtol=1e-4)
    assert report["fell_back"] and "Sage was disabled" in report["summary"]


@pytest.mark.parametrize("spoiled", [2, 4])
def test_one_nan_does_not_spoil_the_flux_kv_cache(comfy, flaky, spoiled):
    import families
    from comfy_extras.nodes_flux import FluxKVCache

    def cached():
        model = FluxKVCache.execute(case.model)[0]
        model.object_patches.clear()  # its choice of timestep for references needs a trained Flux
        return model

    flaky(f"n == {spoiled}")
    case, reports = families.flux_kontext(), []
    out = case.sample(patch(cached(), Settings("Sage"), on_report=reports.append), steps=2)
    torch.testing.assert_close(out, case.sample(cached(), steps=2), atol=1e-4, rtol=1e-4)
    assert "Sage: returned NaN" in reports[0]["summary"] and "arrived" not in reports[0]["summary"]


def test_every_call_of_a_backend_is_verified(render, flaky):
    flaky("True", "out *= 1.01")
    _, report = render("Sage")
    assert counts(report) == {"Sage 2": 30} and report["error"]["checked_calls"] == 30
    assert [cell["error"] for cell in report["cells"]] == pytest.approx([0.01] * 15, rel=0.01)


@torch.inference_mode()
def test_a_call_that_must_be_exact_gets_no_8_bit_backend(wan, stock, flaky, monkeypatch):
    flaky("True", "out *= 1.01")
    monkeypatch.setattr(
        Sage, "not_supported_reasons", lambda _, call: constraints.accuracy(call, Precision.INT8)
    )
    override, tensors = options_of(patch(wan, Settings("Sage")))[SLOT], qkv(64, 64, heads=1)
    layout = {"skip_reshape": True, "skip_output_reshape": True}
    for allowed in (True, False, True, True, False):
        out = override(stock, *tensors, 1, low_precision_attention=allowed, **layout)
        assert (error(out, exact(*tensors)) > 1e-4) == allowed


def test_a_call_that_needs_gradients_reaches_comfyui_untouched(wan):
    override = options_of(patch(wan, Settings("Sage", density=0.1, min_tokens=0)))[SLOT]
    args = (*(x.requires_grad_() for x in qkv()), 2)
    assert override(lambda *a, **k: a, *args, skip_reshape=True) == args
    assert "Calls that need gradients went to" in override.session.report["summary"]


def test_a_new_function_at_each_call_keeps_the_layers_history(wan, stock, fresh, sparsity_pays):
    override = options_of(patch(wan, Settings("Auto", "fast", min_tokens=0)))[SLOT]
    tensors = qkv(1024, 1024, 32)
    for _ in range(5):
        override(lambda *a, **k: stock(*a, **k), *tensors, 2, skip_reshape=True)
    # Only the first is planned: the layer remembers that noise has no sparsity.
    assert counts(override.session.report)["PyTorch chunked"] == 1


def test_a_density_gets_grouped_blocks(wan, stock):
    override = options_of(patch(wan, Settings("Auto", "exact", density=0.3, min_tokens=0)))[SLOT]
    tensors = on_a_ring(0.5)
    out = override(stock, *tensors, 1, skip_reshape=True, skip_output_reshape=True)
    grouped, top_k = (
        error(ap.attention(*tensors, pattern=kind(0.3)), exact(*tensors))
        for kind in (ap.patterns.Grouped, ap.patterns.TopK)
    )
    assert 0.5 * grouped < error(out, exact(*tensors)) < 1.05 * grouped < 0.1 * top_k


def test_a_pattern_that_gives_way_is_no_fallback_of_its_namesake(render, flaky, site):
    class OffTheGrid(Method):
        def pattern(self, call, place):
            return type(
                "FlashVSR", (ap.patterns.TopK,), {"why_unsupported": lambda *_: "does not fit"}
            )()

    site.add("flash_attn", flash("dropout_p"))
    with mock.patch.object(Flash2, "not_supported_reasons", lambda *_: iter(())):
        _, report = render("Flash", method=OffTheGrid(), min_tokens=384)
    assert counts(report) == {"Flash 2": 30} and not report["fell_back"]
    assert [each["backend"] for each in report["fallbacks"]] == ["FlashVSR"]


def test_nan_from_the_model_is_not_blamed_on_the_backend(wan, render, flaky):
    flaky("False")
    model = wan.clone()
    model.set_model_unet_function_wrapper(
        lambda apply, a: apply(a["input"] / (a["timestep"] > 0.9), a["timestep"], **a["c"])
    )
    _, report = render("Sage", model=model)
    assert "NaN or infinity arrived" in report["summary"] and "disabled" not in report["summary"]


def test_a_fault_of_the_pack_itself_leaves_the_call_to_comfyui(wan, render, sample, monkeypatch):
    monkeypatch.setattr(autotune, "route", lambda *_: 1 / 0)
    out, report = render("Auto")
    assert torch.equal(out, sample(wan)[0]) and counts(report) == {HOST: 30}
    assert "Auto: raised ZeroDivisionError" in report["summary"]
    assert "the calls fell back" in report["verdict"]["headline"]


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


@pytest.mark.parametrize(
    ("settings", "warnings"),
    [
        ({"min_tokens": 9000}, 1),
        ({"min_tokens": 384}, 0),
        ({"min_tokens": 384, "sparse_start": 0.0, "dense_layers": "1-2"}, 0),
        ({"min_tokens": 384, "sparse_start": 0.0, "dense_layers": "0-2"}, 1),
    ],
)
def test_a_density_that_no_call_can_take_is_told_after_the_first_step(
    render, caplog, settings, warnings
):
    told = []

    def after_a_step(*_):
        told.append(sum("no call can be sparse" in line for line in caplog.messages))

    render("PyTorch", density=0.3, **settings, sampling={"callback": after_a_step})
    assert told == [warnings] * 5

"""The words that a run ends with, and that nothing in them takes credit without having run."""

import logging
import re

import pytest
import torch
from in_comfyui import timed_as, with_override
from oracle import qkv

import attention_pilot as ap
from attention_pilot.nodes.patch import patch
from attention_pilot.report.ranks import merged
from attention_pilot.report.records import HOST
from attention_pilot.report.wording import verdict, worded
from attention_pilot.session.settings import Settings
from attention_pilot.session.verdict import Subject, announce

pytestmark = pytest.mark.xdist_group("comfyui")
SPARSE = {"density": 0.3, "min_tokens": 384}
TWO_STEPS = {"sampling": {"steps": 2}}


@pytest.fixture
def slow_host(monkeypatch):
    """Each call would have taken ComfyUI a second, so there is always a speed-up to claim."""
    timed_as(monkeypatch, {HOST: 1.0, "PyTorch": 1e-6})


def lines(report):
    return [line["text"] for line in report["verdict"]["lines"]]


def assert_takes_no_credit(report, headline):
    told = report["verdict"]
    assert (told["tone"], told["headline"], told["speedup"]) == ("warn", headline, None)
    assert headline in report["warnings"]
    assert not re.search("faster|saved", " ".join([*lines(report), report["summary"]]))


def sliding_tile(window):
    from attention_pilot.nodes.methods.sliding_tile import SlidingTileMethod

    return SlidingTileMethod((1, 8, 8), (window,) * 3)


def test_the_console_has_the_verdict_first_and_then_the_summary(render, slow_host, caplog):
    _, report = render("PyTorch", **SPARSE)
    told, error = report["verdict"], report["error"]["mean"]
    assert told["tone"] == "good" and caplog.records[-1].levelno == logging.INFO
    assert caplog.messages[-1].splitlines() == [
        f"Attention Pilot on WAN21_T2V: {told['speedup']:.1f}x faster, "
        f"{told['saved_seconds']:.0f} s saved.",
        "  Ran on PyTorch. Sparse in steps 2-5 of 5, at 30% density.",
        f"  Estimated error {100 * error:.2g}%, with no limit: density 0.3 switches off the 5% "
        "ceiling of balanced.",
        "  Sampling time, estimated against ComfyUI's attention.",
        report["summary"],
    ]
    assert caplog.messages[-1].startswith(f"Attention Pilot on WAN21_T2V: {told['headline']}\n")
    assert report["longest_calls"]["kept_dense"] == [
        {"reason": "outside the sparse steps", "count": 3}
    ]


def test_a_split_schedule_names_its_steps_and_the_models_file(wan, render, caplog):
    model = wan.clone()
    model.cached_patcher_init = (print, (r"C:\Users\Ann\models\wan2.2_high_noise.safetensors", {}))
    _, report = render("PyTorch", **SPARSE, model=model, sampling={"steps": 4, "last_step": 2})
    assert caplog.messages[-1].startswith("Attention Pilot on wan2.2_high_noise, steps 1-2 of 4: ")
    assert "Sparse in step 2 of 4" in " ".join(lines(report))


@pytest.mark.parametrize(
    ("model", "saved", "measuring", "tone", "headline"),
    [
        (95, 38, 0, "good", "1.4x faster, 38 s saved."),
        (90, 43, 5, "good", "1.4x faster, 38 s saved, counting 5.0 s of one-off setup."),
        (1000, 150, 0, "good", "1.15x faster, 2 min 30 s saved."),
        (4, 2, 2.5, "neutral", "Nothing gained yet. The next run should be 1.5x faster."),
        (9, -2, 1.5, "warn", "1.5x slower, 3.5 s lost, counting 1.5 s of one-off setup."),
        (100, 2, 0, "neutral", "Nothing gained: attention is only 8% of this model's time."),
    ],
)
def test_measuring_counts_as_a_cost(render, model, saved, measuring, tone, headline):
    _, report = render("PyTorch", "exact", sampling={"steps": 1})
    report["time"] |= {
        "model_seconds": model, "saved_seconds": saved, "measuring_seconds": measuring,
        "step_speedup": 1 + saved / model, "attention_share": 0.08,
    }  # fmt: skip
    report["verdict"] = told = verdict(report)
    assert (told["tone"], told["headline"]) == (tone, headline)
    assert told["saved_seconds"] == saved - measuring
    cost = f"Compiling and timing cost {measuring:.1f} s, once for this size."
    assert (cost in lines(report)) == (measuring > 0)


def test_a_small_picture_gains_nothing_and_says_why(render, monkeypatch):
    timed_as(monkeypatch, {HOST: 1e-3, "PyTorch": 2e-3})
    told = render("Auto", **TWO_STEPS)[1]["verdict"]
    assert told["tone"] != "good" and told["headline"] == (
        "Nothing gained: this render has 384 tokens, and sparsity starts at 12,288 (min_tokens)."
    )
    told = render("Auto", "high", **TWO_STEPS)[1]["verdict"]
    assert told["headline"] == "Nothing gained: nothing here is faster than ComfyUI's attention."


def test_the_error_stands_beside_its_ceiling(render, flaky):
    flaky("True", "out *= 1.01")
    _, report = render("Sage", **TWO_STEPS)
    assert "Estimated error 1%, under the 5% ceiling of balanced." in lines(report)
    report["error"]["worst_call"] = 0.062
    over = "Estimated error 1%, and at worst 6.2%: over the 5% ceiling of balanced."
    assert {"tone": "warn", "text": over} in verdict(report)["lines"]


def test_a_run_without_a_checked_call_still_speaks_of_error(render):
    _, report = render("PyTorch", "exact", sampling={"steps": 1})
    assert report["error"] is None and "This node added no error beyond rounding." in lines(report)
    unchecked = {"verdict": verdict(report | {"choices": ["Sage"]})}
    assert "The error was not estimated." in lines(unchecked)


def test_a_pattern_that_keeps_all_does_not_blame_the_steps_that_are_dense_anyway(render, slow_host):
    from attention_pilot.nodes.method import Method

    class All(Method):
        def pattern(self, call, place):
            return ap.patterns.TopK(1.0)

    _, report = render("PyTorch", method=All(), min_tokens=384, **TWO_STEPS)
    assert_takes_no_credit(report, "Nothing gained from the pattern: it left nothing out.")


def test_cross_attention_is_no_news(render, flaky, monkeypatch):
    from attention_pilot.backend_loader.backends.sage import Sage

    flaky("False")
    timed_as(monkeypatch, {HOST: 1})
    monkeypatch.setattr(
        Sage, "not_supported_reasons", lambda _, call: iter(["too few keys"] * (call.seqlen_k < 99))
    )
    _, report = render("Sage", **TWO_STEPS)
    assert "too few keys" in report["summary"] and "too few keys" not in str(lines(report))
    assert report["verdict"]["tone"] == "good" and "Ran on Sage 2." in lines(report)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"min_tokens": 1000},
         "this render has 384 tokens, and sparsity starts at 1,000 (min_tokens)"),
        ({"dense_layers": "0-99"}, "dense_layers covers every layer"),
        ({"sparse_end": 0.2}, "no step of this sampler lies between sparse_start and sparse_end"),
    ],
)  # fmt: skip
def test_a_density_that_never_applies_takes_no_credit(render, slow_host, caplog, settings, reason):
    _, report = render("PyTorch", **SPARSE | settings, **TWO_STEPS)
    assert_takes_no_credit(report, f"Nothing gained from density 0.3: {reason}.")
    assert report["time"]["step_speedup"] > 2 and caplog.records[-1].levelno == logging.WARNING


def test_a_window_that_covers_the_picture_takes_no_credit(render, slow_host):
    _, report = render("PyTorch", method=sliding_tile(9), min_tokens=384, **TWO_STEPS)
    headline = "Nothing gained from Sliding tile: the windows cover the whole picture."
    assert_takes_no_credit(report, headline)


def test_chunk_aware_under_ksampler_takes_no_credit(comfy, slow_host):
    import families

    from attention_pilot.nodes.methods.chunk_aware import ChunkAwareMethod

    case, reports = families.causal_wan(), []
    method = ChunkAwareMethod(ap.patterns.ChunkAware(1, 1))
    case.sample(patch(case.model, Settings("PyTorch"), method, reports.append))
    headline = "Nothing gained from Light Forcing: the sampler is not the AR video one."
    assert_takes_no_credit(reports[0], headline)


@pytest.mark.parametrize(("layers", "missing"), [("0, 3", "3"), ("38-39, -4", "38-39, -4")])
def test_layers_that_the_model_lacks_are_told(render, slow_host, layers, missing):
    _, report = render("PyTorch", **SPARSE, dense_layers=layers, **TWO_STEPS)
    headline = f"dense_layers {missing} had no effect: this model's layers are 0 to 2."
    assert_takes_no_credit(report, headline)
    assert not render("PyTorch", **SPARSE, dense_layers="2-9, -3", **TWO_STEPS)[1]["warnings"]


def test_a_density_beside_a_pattern_is_told(render, slow_host):
    _, report = render("PyTorch", **SPARSE, method=sliding_tile(1), **TWO_STEPS)
    assert_takes_no_credit(report, "density 0.3 had no effect: Sliding tile takes its place.")


@pytest.mark.parametrize("min_tokens", [0, 12_288])
def test_an_always_dense_model_is_called_that_at_any_size(comfy, slow_host, min_tokens):
    import families

    case, reports = families.hidream_edit(), []
    settings = Settings("PyTorch", density=0.3, min_tokens=min_tokens)
    case.sample(patch(case.model, settings, on_report=reports.append))
    headline = "Nothing gained from density 0.3: this model's attention cannot be made sparse."
    assert_takes_no_credit(reports[0], headline)
    assert [each["reason"] for each in reports[0]["kept_dense"]] == ["this model is always dense"]


@pytest.mark.parametrize("has_a_patch_between", [False, True])
def test_a_replaced_node_hears_that_it_did_nothing(wan, render, slow_host, has_a_patch_between):
    earlier = []
    model = patch(wan, Settings("PyTorch", min_tokens=0), sliding_tile(1), earlier.append)
    if has_a_patch_between:
        model = with_override(model, lambda func, *a, **k: func(*a, **k))
    _, later = render("PyTorch", "exact", model=model, **TWO_STEPS)
    (told,) = (each["verdict"] for each in earlier)
    assert (told["tone"], told["speedup"]) == ("warn", None)
    assert "comes later and replaces it" in told["lines"][0]["text"]
    assert later["verdict"]["tone"] == "warn"
    assert "replaces the earlier Attention Pilot, and its Sliding tile." in " ".join(lines(later))


def test_a_neighbour_that_takes_the_calls_is_the_verdict(wan, render, slow_host):
    model = wan.clone()
    for number, block in enumerate(wan.model.diffusion_model.blocks):
        own = type(block.self_attn).forward.__get__(block.self_attn)
        name = f"diffusion_model.blocks.{number}.self_attn.forward"
        model.add_object_patch(name, lambda x, freqs, own=own, **_: own(x, freqs))
    _, report = render("PyTorch", **SPARSE, model=model, **TWO_STEPS)
    model.unpatch_model()
    (warning,) = report["warnings"]
    assert_takes_no_credit(report, warning)
    assert "self-attention is taken by" in warning and "min_tokens" not in str(lines(report))


@pytest.mark.parametrize(
    ("settings", "headline"),
    [
        ({"min_tokens": 0}, "Ran on PyTorch. The speed-up was not measured."),
        ({}, "Nothing gained from density 0.5: this render has 512 tokens, and sparsity starts "),
    ],
)
def test_another_host_needs_neither_times_nor_a_model(fresh, caplog, settings, headline):
    caplog.set_level(logging.INFO, "attention_pilot")
    with ap.Session("pytorch", density=0.5, **settings) as session, torch.inference_mode():
        session.attention(*qkv(512, 512))
    announce(session.report, Subject("My node"), (passed := []).append)
    assert caplog.messages[-1].startswith(f"My node: {headline}")
    assert not re.search("ComfyUI|None", caplog.messages[-1])
    assert passed[0]["subject"] == {"node": "My node", "model": None} and not passed[0]["time"]


def test_a_run_has_one_account_of_its_time(render):
    _, report = render("PyTorch", "exact", sampling={"steps": 1})
    report["time"] |= {"saved_seconds": -0.1, "measuring_seconds": 1.0, "step_speedup": 0.9}
    report = worded(report)
    told = f"{report['verdict']['headline']} {report['summary']}"
    assert re.findall(r"[\d.]+ s lost", told) == ["1.1 s lost"] * 2


def test_ranks_with_different_warnings_lose_none_and_repeat_none(render):
    _, report = render("PyTorch", **SPARSE)
    first = report | {"warnings": ["Memory ran low."]}
    slowest = report | {"unapplied": ["Bypassed."], "warnings": ["Bypassed."]}
    slowest["time"] = report["time"] | {"attention_seconds": 1e6}
    for ranks in ([first, slowest], [slowest | {"time": None}, first]):
        together = merged(ranks)
        assert together["verdict"]["headline"] == "Bypassed."
        assert "Memory ran low." in lines(together) and "Bypassed." not in lines(together)

"""What would have run without the node: the fallback, a candidate and the baseline. And the nodes
that take calls from it."""

import functools
import logging
import weakref
from types import MethodType

import pytest
import torch
from in_comfyui import SLOT, counts, options_of, timed_as, with_override
from later_comfyui import Container, Preference, hooked, modernise, with_sparse_attention_node
from oracle import error, exact, qkv

from attention_pilot.backend_loader.backends.pytorch import Fused
from attention_pilot.dispatch import timings
from attention_pilot.nodes.patch import patch
from attention_pilot.report.records import HOST
from attention_pilot.session.settings import Settings

pytestmark = pytest.mark.xdist_group("comfyui")
HEADS_APART = {"heads": 2, "skip_reshape": True, "skip_output_reshape": True}
INT8 = "the checkpoint's Kitchen INT8"


def rounding(stock, step=0.05):
    """An attention function that can be told from the exact one."""
    return lambda q, *args, **kwargs: stock((q / step).round() * step, *args, **kwargs)


class PatchSage:
    FUNCTION = "patch"

    def patch(self, model, stock, step=0.05):
        chosen = rounding(stock, step)
        return with_override(model, lambda func, *args, **kwargs: chosen(*args, **kwargs))


def own_attention(module, x, freqs, transformer_options=None):
    return type(module).forward(module, x, freqs)


class MemoryEfficient:
    @classmethod
    def execute(cls, model):
        model = model.clone()
        for layer, block in enumerate(model.model.diffusion_model.blocks):
            name = f"diffusion_model.blocks.{layer}.self_attn.forward"
            model.add_object_patch(name, MethodType(own_attention, block.self_attn))
        return model


@pytest.fixture(autouse=True)
def _registered(comfy, monkeypatch):
    import nodes

    for node, title in ((PatchSage, "Patch Sage"), (MemoryEfficient, "Mem Eff Sage")):
        monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, node.__name__, node)
        monkeypatch.setitem(nodes.NODE_DISPLAY_NAME_MAPPINGS, node.__name__, title)
    yield
    comfy.model_management.unload_all_models()


@pytest.fixture
def chosen(stock, monkeypatch):
    """A Wan in a later ComfyUI, for whose second self-attention a LoRA has chosen INT8."""
    import weightless

    model = weightless.wan(heads=2, layers=3, head_dim=32)
    modernise(model, hooked(stock), monkeypatch)
    preference = Preference("comfy_kitchen_int8", hooked(rounding(stock)))
    model.add_object_patch("diffusion_model.blocks.1.self_attn.comfy_attention", preference)
    return model


def host_seconds(monkeypatch, of_int8):
    timed_as(
        monkeypatch, lambda _, host: {HOST: of_int8 if "int8" in host.name else 1, "PyTorch": 0.5}
    )


def test_a_checkpoints_choice_runs_in_its_layer_if_it_is_the_fastest(
    chosen, render, sample, monkeypatch
):
    host_seconds(monkeypatch, of_int8=0.1)
    out, report = render("Auto", "high", model=chosen)
    assert counts(report) == {"PyTorch": 25, INT8: 5}
    torch.testing.assert_close(out, sample(chosen)[0], atol=2e-3, rtol=0)
    assert report["time"]["host_attention_seconds"] == pytest.approx(25 + 5 * 0.1)
    assert f"Estimated against {HOST} and {INT8}:" in report["summary"]


@pytest.mark.parametrize(("quality", "seconds"), [("high", 0.8), ("exact", 0.1)])
def test_a_checkpoints_choice_gives_way_if_slower_or_too_coarse(
    chosen, render, monkeypatch, quality, seconds
):
    host_seconds(monkeypatch, seconds)
    _, report = render("Auto", quality, model=chosen)
    assert counts(report) == {"PyTorch": 30}
    assert report["time"]["host_attention_seconds"] == pytest.approx(25 + 5 * seconds)


def test_a_checkpoints_choice_is_the_fallback(chosen, render, sample, monkeypatch):
    monkeypatch.setattr(Fused, "run", lambda self, call: 1 / 0)
    out, report = render("PyTorch", "high", model=chosen)
    assert counts(report) == {HOST: 25, INT8: 5} and torch.equal(out, sample(chosen)[0])


@pytest.mark.parametrize(("seconds", "ran"), [(0.1, "the Patch Sage node"), (0.8, "PyTorch")])
def test_an_earlier_node_is_autos_candidate_and_the_baseline(
    wan, stock, render, sample, monkeypatch, seconds, ran
):
    timed_as(monkeypatch, {HOST: seconds, "PyTorch": 0.5})
    earlier = PatchSage().patch(wan, stock)
    out, report = render("Auto", "high", model=earlier)
    assert counts(report) == {ran: 30} and report["time"]["baseline"] == "the Patch Sage node"
    assert torch.equal(out, sample(earlier)[0]) == (ran != "PyTorch")
    assert ("(the Patch Sage node) gets only the calls" in report["summary"]) == (ran == "PyTorch")


def test_an_earlier_node_is_timed_itself_once_for_each_of_its_settings(
    wan, stock, render, caplog, monkeypatch
):
    def is_timed(step):
        render("Auto", "high", model=PatchSage().patch(wan, stock, step))
        return any("timing the Patch Sage node" in line for line in caplog.messages)

    monkeypatch.setattr(timings, "THROTTLED", 100)  # or a busy machine would have it timed again
    assert [is_timed(step) for step in (0.05, 0.05, 0.1)] == [True, False, True]


@pytest.mark.parametrize("earlier", [None, "with containers", "without"])
@pytest.mark.parametrize("seconds", [0.1, 0.8])
def test_tensors_in_containers_are_freed_as_soon_as_whoever_computes_can(
    comfy, wan, stock, fresh, monkeypatch, earlier, seconds
):
    def consume(*containers, **options):
        tensors = [each.take().clone() for each in containers]  # as Kitchen quantises them
        freed_early.append(not any(each() is not None for each in given))
        return stock(*tensors, **options)

    timed_as(monkeypatch, {HOST: seconds, "PyTorch": 0.5})
    attention, freed_early = hooked(stock, None if earlier else consume), []
    monkeypatch.setattr(comfy.ldm.modules.attention, "optimized_attention", attention)
    model = wan
    if earlier:
        model = with_override(wan, lambda func, *args, **kwargs: stock(*args, **kwargs))
    if earlier == "with containers":
        options_of(model)[SLOT].container_function = consume
    options = options_of(patch(model, Settings("Auto", "high")))
    containers = [Container(x.clone()) for x in qkv()]
    expected = exact(*(each.peek() for each in containers))
    given = [weakref.ref(each.peek()) for each in containers]
    out = attention(*containers, transformer_options=options, **HEADS_APART)
    assert error(out, expected) < 1e-5 and not any(each() is not None for each in given)
    assert freed_early == [True] * (seconds == 0.1 and earlier != "without")


@pytest.mark.parametrize("ours_first", [False, True])
def test_cores_sparse_node_wins_in_either_order_and_is_named(wan, sample, caplog, ours_first):
    taken, ours = [], functools.partial(patch, settings=Settings("PyTorch", min_tokens=0))
    theirs = functools.partial(with_sparse_attention_node, taken=taken)
    out, summary = sample(theirs(ours(wan)) if ours_first else ours(theirs(wan)))
    torch.testing.assert_close(out, sample(wan)[0], atol=1e-4, rtol=1e-4)
    assert len(taken) == 15 and "PyTorch x15." in summary
    assert "Model Sparse Attention node takes" in summary and "An earlier node" not in summary


@pytest.mark.parametrize(("vsa", "node"), [(True, "Video Sparse"), (False, "Sparse-Linear")])
def test_cores_trained_method_is_not_to_be_removed_without_a_replacement(wan, render, vsa, node):
    _, report = render("PyTorch", model=with_sparse_attention_node(wan, [], 0.1, vsa))
    (warning,) = report["warnings"]
    assert f"Attention Pilot: {node}" in warning and "0.1" in warning and "Remove" not in warning


@pytest.mark.parametrize("ours_first", [False, True])
def test_a_patch_that_takes_self_attention_is_named_after_the_first_pass(
    wan, sample, caplog, ours_first
):
    def look(*_):
        warned.append([x.getMessage() for x in caplog.records if x.levelno == logging.WARNING])

    warned, settings = [], Settings("PyTorch", density=0.3, sparse_start=0.0, min_tokens=256)
    model = MemoryEfficient.execute(patch(wan, settings) if ours_first else wan)
    _, summary = sample(model if ours_first else patch(model, settings), steps=2, callback=look)
    (warning,) = warned[0]
    assert "self-attention is taken by the Mem Eff Sage node" in warning and "Remove" in warning
    assert warned[1] == warned[0] and "taken by the Mem Eff Sage node" in summary


def test_a_later_node_that_replaces_the_override_is_named(wan, stock, sample):
    _, summary = sample(PatchSage().patch(patch(wan, Settings()), stock))
    assert "never called: the Patch Sage node takes all attention. Remove" in summary


def test_a_cache_that_skips_some_blocks_attention_is_not_warned_of(wan, render):
    model = wan.clone()
    model.add_object_patch("diffusion_model.blocks.1.forward", lambda x, **_: x)
    _, report = render("PyTorch", model=model)
    assert counts(report) == {"PyTorch": 20} and not report["warnings"]


@pytest.mark.parametrize("density", [0.3, 1.0])
def test_a_sparse_run_of_an_unknown_model_warns_that_its_text_is_not_protected(comfy, density):
    import families

    case, reports = families.aura_flow(), []
    network = case.model.model.diffusion_model
    network.__class__ = type("Novel", (type(network),), {})
    settings = Settings("PyTorch", density=density, sparse_start=0.0, min_tokens=0)
    case.sample(patch(case.model, settings, on_report=reports.append))
    assert ["Novel" in each for each in reports[0]["warnings"]] == [True] * (density < 1)

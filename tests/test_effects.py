"""What another node does to attention, beyond picking a kernel, is never lost."""

import itertools

import pytest
import torch
from in_comfyui import counts, with_override
from later_comfyui import hooked, modernise
from oracle import distance

pytestmark = pytest.mark.xdist_group("comfyui")
SPARSE = {"density": 0.3, "min_tokens": 384}


def is_late(options):
    return float(options["transformer_options"]["sigmas"][0]) < 0.9


def effects(stock):
    """Overrides that pass calls on, and ones with a kernel of their own."""
    count = itertools.count()
    return {
        "passes on": lambda func, q, *x, **o: func(q * 2, *x, **o),
        "passes on, late": lambda func, *x, **o: func(*x, **o) * (1 + is_late(o)),
        "passes on, by count": lambda func, *x, **o: func(*x, **o) * (1 + (next(count) % 30 > 9)),
        "own, late": lambda func, *x, **o: stock(*x, **o) * (1 + is_late(o)),
        "own, gain": lambda func, *x, **o: stock(*x, **o) * 1.02,
        "own, temperature": lambda func, q, *x, **o: stock(q * 1.04, *x, **o),
        "own, other keys": lambda func, q, k, *x, **o: stock(q, k.flip(1), *x, **o),
        "own, in place": lambda func, q, k, v, *x, **o: stock(q, k, v.neg_(), *x, **o),
    }


@pytest.mark.parametrize("in_containers", [False, True])
@pytest.mark.parametrize("name", effects(None))
def test_an_earlier_override_keeps_its_effect(
    stock, render, sample, monkeypatch, name, in_containers
):
    import weightless

    plain = weightless.wan(heads=2, layers=3, head_dim=32)
    if in_containers:
        modernise(plain, hooked(stock), monkeypatch)
    model = with_override(plain, effects(stock)[name])
    expected = sample(model)[0]
    out, report = render("PyTorch", "exact", model=model)
    assert distance(out, expected) < 1e-5 < distance(sample(plain)[0], expected) / 5
    assert counts(report) == ({"PyTorch": 30} if name.startswith("passes on") else {})
    (warning,) = report["warnings"]
    assert "stood aside for code in test_effects" in warning


def test_what_an_earlier_override_passes_on_can_be_sparse(wan, stock, render):
    _, report = render("PyTorch", model=with_override(wan, effects(stock)["passes on"]), **SPARSE)
    assert report["sparse_steps"] == [1, 2, 3, 4]


@pytest.mark.parametrize("is_known", [False, True])
def test_an_override_that_only_picks_a_kernel_leaves_the_calls_to_the_node(
    wan, stock, render, is_known
):
    """One that is known may be as coarse as Sage 3."""

    def attention_override_sage(func, q, *args, **kwargs):
        return stock((q / step).round() * step, *args, **kwargs)

    step = 1.0 if is_known else 0.05
    attention_override_sage.__name__ += "" if is_known else "_of_another_pack"
    out, report = render("PyTorch", model=with_override(wan, attention_override_sage), **SPARSE)
    assert torch.equal(out, render("PyTorch", **SPARSE)[0])
    (warning,) = report["warnings"]
    assert "gets only the calls that fall back" in warning


@pytest.mark.parametrize("in_containers", [False, True])
def test_another_packs_function_within_the_hook_keeps_its_calls(
    comfy, stock, render, sample, monkeypatch, in_containers
):
    """As Raylight's Ulysses is. With containers, the hook does not say which function it holds."""
    import weightless

    model, attention = (
        weightless.wan(heads=2, layers=3, head_dim=32),
        hooked(lambda *x, **o: -stock(*x, **o)),
    )
    if in_containers:
        modernise(model, attention, monkeypatch)
        monkeypatch.setattr(comfy.ldm.modules.attention, "optimized_attention", hooked(stock))
    monkeypatch.setattr(comfy.ldm.wan.model, "optimized_attention", attention)
    out, report = render("PyTorch", model=model, **SPARSE)
    assert torch.equal(out, sample(model)[0]) and "stood aside" in report["warnings"][0]

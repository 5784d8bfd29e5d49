"""The node inside real ComfyUI code: its attention wrapper, its sampler and a tiny Wan."""

import pytest
import torch
from in_comfyui import (
    SLOT,
    options_of,
    timed_as,
)
from oracle import error, exact, qkv

from attention_pilot.backend_loader.backends.pytorch import Fused
from attention_pilot.session.settings import parse_layers

pytestmark = pytest.mark.xdist_group("comfyui")


def merged(x):
    return x.transpose(1, 2).flatten(2)


@pytest.mark.parametrize("skip_reshape", [False, True])
@pytest.mark.parametrize("skip_output_reshape", [False, True])
@pytest.mark.parametrize("mask_shape", [None, (30, 50), (2, 30, 50), (2, 1, 50), (2, 4, 30, 50)])
@pytest.mark.parametrize("additive", [False, True])
def test_the_hook_agrees_with_comfyui(
    comfy, node, skip_reshape, skip_output_reshape, mask_shape, additive
):
    tensors = qkv(30, 50, 16, heads=4, kv_heads=2, batch=2)
    tensors = tensors if skip_reshape else [merged(x) for x in tensors]
    mask = mask_shape and (torch.randn(mask_shape) if additive else torch.rand(mask_shape) < 0.7)
    layout = {"skip_reshape": skip_reshape, "skip_output_reshape": skip_output_reshape}
    keywords = {**layout, "scale": 0.4, "enable_gqa": True, "from_the_future": 1}
    attention, options = comfy.ldm.modules.attention.attention_pytorch, options_of(node())
    out = attention(*tensors, 4, mask, transformer_options=options, **keywords)
    torch.testing.assert_close(out, attention(*tensors, 4, mask, **keywords))
    assert options[SLOT].session.statistics.calls == {"PyTorch": 1}


@pytest.mark.parametrize(
    "demand", [{"low_precision_attention": False}, {"attn_precision": torch.float32}]
)
def test_a_model_can_forbid_approximation(node, stock, demand):
    override = options_of(node(quality="fast", density=0.1, min_tokens=0))[SLOT]
    q, k, v = qkv(300, 300)
    layout = {"heads": 2, "skip_reshape": True, "skip_output_reshape": True}
    assert error(override(stock, q, k, v, **layout, **demand), exact(q, k, v)) < 1e-5
    assert error(override(stock, q, k, v, **layout), exact(q, k, v)) > 0.1
    assert override.session.report["kept_dense"] == [
        {"reason": "required by the model", "count": 1}
    ]


def test_a_call_that_nothing_serves_reaches_comfyui_whole(node):
    q, k, _ = (merged(x) for x in qkv())
    args, kwargs = (q, k, k[..., :64], 2, None), {"_inside_attn_wrapper": True, "func": "new"}
    override = options_of(node())[SLOT]
    assert override(lambda *a, **k: (a, k), *args, **kwargs) == (args, kwargs)
    summary = override.session.report["summary"]
    assert "ComfyUI's own function x1" in summary and "k and v must share a shape" in summary


def test_exact_matches_the_unpatched_model_which_stays_unpatched(wan, node, sample):
    stock, _ = sample(wan)
    patched, summary = sample(node(quality="exact"))
    torch.testing.assert_close(patched, stock, atol=1e-4, rtol=1e-4)
    assert summary.startswith("Attention Pilot (PyTorch, exact): PyTorch x30. No fallbacks.")
    again, summary = sample(wan)
    assert torch.equal(again, stock) and not summary and SLOT not in options_of(wan)


def test_the_demo_model_is_whole_under_dynamic_vram(comfy, monkeypatch):
    import weightless

    eager = weightless.wan(1, 1).model.state_dict()
    monkeypatch.setattr(comfy.memory_management, "aimdo_enabled", True)
    torch.testing.assert_close(weightless.wan(1, 1).model.state_dict(), eager)


@pytest.mark.parametrize(
    ("settings", "sampling", "sparse_by_evaluation"),
    [
        ({}, {}, [0, 3, 3, 3, 3]),
        ({}, {"steps": 10}, [0, 0] + [3] * 8),
        ({"sparse_start": 0.0, "sparse_end": 0.6}, {}, [3, 3, 3, 0, 0]),
        ({"dense_layers": "0, 2"}, {}, [0, 1, 1, 1, 1]),
        ({"min_tokens": 385}, {}, [0] * 5),
        ({"density": 1.0}, {}, [0] * 5),
        ({}, {"start_step": 3}, [3, 3]),  # the second of two samplers
        ({}, {"steps": 3, "sampler": "heun"}, [0, 0, 3, 3, 3]),  # both evaluations of step 1
        ({}, {"steps": 3, "sampler": "heun", "cfg": 3.0}, [0] * 4 + [3] * 6),
        ({}, {"steps": 3, "sampler": "dpm_2"}, [0, 0, 3, 3, 3]),
        ({"sparse_end": 0.6}, {"steps": 3, "sampler": "heun"}, [0, 0, 3, 3, 0]),
        ({}, {"steps": 4}, [0, 3, 3, 3]),
        ({}, {"steps": 8}, [0, 0] + [3] * 6),
        ({}, {"steps": 8, "last_step": 3}, [0, 0, 3]),  # the first of two samplers
        ({"dense_layers": "1"}, {"steps": 2, "cfg": 3.0}, [0, 0, 2, 2]),
    ],
)
def test_which_calls_are_sparse(node, sample, settings, sampling, sparse_by_evaluation):
    def watched(func, *args, **kwargs):
        out = ours(func, *args, **kwargs)
        sparse.append(not torch.allclose(out, func(*args, **kwargs), atol=1e-4))
        return out

    model, sparse = node(**{"density": 0.3, "min_tokens": 384, **settings}), []
    ours, options_of(model)[SLOT] = options_of(model)[SLOT], watched
    out, summary = sample(model, **sampling)
    assert [sum(sparse[i : i + 6]) for i in range(0, len(sparse), 6)] == sparse_by_evaluation
    assert not any(sparse[1::2])  # cross-attention
    assert (f"at 30% density x{sum(sparse)}" in summary) == any(sparse)
    assert out.isfinite().all()


def test_a_missing_backend_does_not_stop_the_render(wan, node, sample, site):
    out, summary = sample(node(backend="Sparge"))
    torch.testing.assert_close(out, sample(wan)[0], atol=1e-4, rtol=1e-4)
    assert "Fallbacks: Sparge: not installed x30" in summary


def test_the_last_resort_is_the_override_that_was_there_before(
    wan, node, sample, stock, monkeypatch
):
    monkeypatch.setattr(Fused, "run", lambda self, call: 1 / 0)
    timed_as(monkeypatch, {})
    model = wan.clone()
    options_of(model)[SLOT] = lambda func, *a, **k: stock(*a, **k)
    out, summary = sample(node(node(model, "Sage"), quality="exact"))
    torch.testing.assert_close(out, sample(wan)[0], atol=1e-4, rtol=1e-4)
    assert summary.startswith("Attention Pilot (PyTorch, exact): code in test_node x30.")


def test_the_summary_warns_when_the_hook_was_taken(node, sample):
    model = node()
    options_of(model)[SLOT] = lambda func, *a, **k: func(*a, **k)
    assert "No attention call was seen." in sample(model)[1]


@pytest.mark.parametrize(
    "text",
    ["0,2-4", " 0 ; 2 - 4, ", "0 2\u20134", "[0, 2, 3, 4]", "0\n2-4", "0,2-3,-1", "-5 2--1",
     "0 -3 - -1", "0, 2, \u22122, \u22121",
     pytest.param("0" + " " * 1_000_000 + "2-4", id="spaces")],
)  # fmt: skip
def test_layer_lists_as_people_type_them(text):
    assert [layer for part in parse_layers(text, 5) for layer in part] == [0, 2, 3, 4]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dense_layers": "0, first"}, "dense_layers: 'first'"),
        ({"dense_layers": "5-2"}, "dense_layers: '5-2'"),
        ({"dense_layers": "-1--3"}, "dense_layers: '-1--3'"),
        ({"dense_layers": "-2-5"}, "dense_layers: '-2-5'"),
        ({"density": 20}, "density must be from 0 to 1"),
        ({"sparse_start": 0.9, "sparse_end": 0.5}, "is after sparse_end"),
    ],
)
def test_bad_settings_stop_at_the_node(node, settings, message):
    with pytest.raises(ValueError, match=message):
        node(**settings)

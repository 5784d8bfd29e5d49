"""The node beside other nodes and features of ComfyUI."""

import pytest
import torch
from test_node import SLOT, node, options_of, sample, wan  # noqa: F401 (fixtures)

# ruff: noqa: F811 (the fixtures above are arguments below)
pytestmark = pytest.mark.xdist_group("comfyui")
SPARSE = {"density": 0.3, "min_tokens": 384}


def test_two_models_choose_separately(wan, node, sample):
    sparse, dense = node(**SPARSE), node(quality="exact")
    first = sample(sparse)[0]
    torch.testing.assert_close(sample(dense)[0], sample(wan)[0], atol=1e-4, rtol=1e-4)
    assert torch.equal(sample(sparse)[0], first) and not torch.allclose(first, sample(wan)[0])


def test_of_two_nodes_in_a_row_the_later_counts(node, sample):
    out, summary = sample(node(node(**SPARSE), quality="exact"))
    assert torch.equal(out, sample(node(quality="exact"))[0]) and "PyTorch x30." in summary


def test_an_override_that_chains_to_ours_keeps_both(node, sample):
    model, seen = node(**SPARSE), []
    alone, ours = sample(model)[0], options_of(model)[SLOT]
    model = model.clone()
    options_of(model)[SLOT] = lambda func, *a, **k: seen.append(1) or ours(func, *a, **k)
    out, summary = sample(model)
    assert torch.equal(out, alone) and len(seen) == 30 and "30% density x12" in summary


def test_the_report_says_when_an_earlier_override_is_passed_over(wan, node, sample):
    model = wan.clone()
    options_of(model)[SLOT] = lambda func, *a, **k: func(*a, **k)
    assert "An earlier node's attention override" in sample(node(model))[1]
    assert "An earlier node's" not in sample(node(node()))[1]


@pytest.mark.parametrize("lora_first", [False, True])
def test_a_lora_applies_before_or_after(wan, node, sample, lora_first):
    def with_lora(model):
        model = model.clone()
        change = torch.randn(64, 64, generator=torch.Generator().manual_seed(2)) * 0.2
        assert model.add_patches({"diffusion_model.blocks.1.self_attn.v.weight": (change,)})
        return model

    out, summary = sample(node(with_lora(wan)) if lora_first else with_lora(node()))
    torch.testing.assert_close(out, sample(with_lora(wan))[0], atol=1e-4, rtol=1e-4)
    assert "PyTorch x30" in summary and not torch.allclose(out, sample(wan)[0], atol=1e-3)

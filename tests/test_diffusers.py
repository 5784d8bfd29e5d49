"""`patch_diffusers` on diffusers' own models."""

import json
import os
import subprocess
import sys
from pathlib import Path

import diffusers_models as models
import pytest
import torch
from diffusers_models import built
from in_comfyui import counts

import attention_pilot as ap
from attention_pilot.backend_loader.backends.pytorch import Fused

pytestmark = pytest.mark.xdist_group("diffusers")
SPARSE = {"density": 0.2, "min_tokens": 0, "sparse_start": 0.0}


def is_patched(model):
    return any("_attention_pilot" in name for x in model.modules() for name in vars(x))


def test_a_second_model_is_untouched():
    (model, forward), (_, other) = built(models.wan), built(models.wan)
    expected = other()
    with ap.patch_diffusers(model, **SPARSE) as handle:
        assert not torch.equal(forward(), expected) and torch.equal(other(), expected)
    assert sum(counts(handle.report).values()) == 2


def test_steps_layers_and_renders_are_told_apart():
    def render():
        return [forward(timestep) for timestep in (1000, 1000, 937, 937, 833, 833, 625, 625)][-1]

    model, forward = built(models.wan)
    options = SPARSE | {"steps": 4, "sparse_start": 0.5, "dense_layers": "-1"}
    with ap.patch_diffusers(model, **options) as handle:
        assert torch.equal(render(), render())
    sparse = [(x["step"], x["layer"]) for x in handle.report["cells"] if x["density"] < 1]
    assert sparse == [(2, 0), (3, 0)] and sum(counts(handle.report).values()) == 16


@pytest.mark.parametrize("steps", [{}, {"steps": 30}])
def test_a_bare_transformer_goes_by_the_noise_level_whatever_the_number_of_steps(steps):
    model, forward = built(models.wan)
    with ap.patch_diffusers(model, density=0.2, min_tokens=0, **steps) as handle:
        for timestep in (1000, 937, 833, 625):
            forward(timestep)
    assert handle.report["sparse_steps"] == [1, 2, 3] and handle.report["steps"] == 4


def test_training_is_untouched():
    def gradient():
        model.zero_grad()
        forward.__wrapped__().square().sum().backward()
        return model.blocks[0].attn1.to_q.weight.grad

    model, forward = built(models.wan)
    model.enable_gradient_checkpointing()
    expected = gradient()
    with ap.patch_diffusers(model, **SPARSE):
        assert torch.equal(gradient(), expected)


def test_an_interrupt_leaves_pytorchs_attention_as_it_was(monkeypatch):
    def interrupt(self, call):
        raise KeyboardInterrupt

    monkeypatch.setattr(Fused, "run", interrupt)
    model, forward = built(models.wan)
    with pytest.raises(KeyboardInterrupt), ap.patch_diffusers(model, "pytorch") as handle:
        forward()
    assert not torch.overrides._get_current_function_mode_stack()
    assert not handle.report["finished"]


def test_another_attention_backend_runs_as_it_is_with_a_warning():
    model, forward = built(models.wan)
    for block in model.blocks:
        block.attn1.processor = lambda attn, hidden, *_, **__: hidden
    expected = forward()
    with ap.patch_diffusers(model, **SPARSE) as handle:
        assert torch.equal(forward(), expected)
    (warning,) = handle.report["warnings"]
    assert 'set_attention_backend("native")' in warning


@pytest.mark.parametrize("change", ["class", "blocks"])
def test_an_unknown_model_is_named_as_soon_as_it_is_patched(change):
    model = torch.nn.Linear(2, 2) if change == "class" else built(models.wan)[0]
    model._modules.pop("blocks", None)
    (warning,) = ap.patch_diffusers(model).report["warnings"]
    assert ("Linear" if change == "class" else "blocks") in warning


def test_bad_arguments_are_refused_before_anything_is_patched():
    model, _ = built(models.wan)
    with pytest.raises(ValueError, match="density must be"):
        ap.patch_diffusers(model, density=2)
    with pytest.raises(ValueError, match="not object"):
        ap.patch_diffusers(object())
    with pytest.raises(ValueError, match="on_report must be"):
        ap.patch_diffusers(model, on_report="print")
    assert not is_patched(model)
    with ap.patch_diffusers(model), pytest.raises(ValueError, match="patched already"):
        assert is_patched(model)
        ap.patch_diffusers(model)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, comfyui):
    """What tests/two_ranks.py found on each rank, by case."""
    if sys.platform != "linux":
        pytest.skip("xfuser runs on Linux")
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, Path(__file__).with_name("two_ranks.py"), folder, comfyui]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    workers = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [worker.wait(600) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    found = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    return {case: [each[case] for each in found] for case in found[0]}


SEAMS = ("wan", "later wan", "h3", "unsplit")
RAYLIGHT = [f"raylight {name}{odd}" for name in SEAMS for odd in ("", " odd")]
ENGINES = [
    "diffusers wan", "diffusers wan odd", "diffusers flux", "diffusers flux odd", "xdit wan",
    "xdit wan odd", "xdit flux", "diffusers flux2", "diffusers qwen_image", "diffusers minimax_h3",
    *RAYLIGHT,
]  # fmt: skip


@pytest.mark.parametrize("case", ENGINES)
def test_two_ranks_equal_one_process(ranks, case):
    for rank in ranks[case]:
        assert rank["exact"]["off"] < 1e-5 and not rank["exact"]["report"]["warnings"]
        assert counts(rank["exact"]["report"])["PyTorch"] >= 2


@pytest.mark.parametrize("case", ENGINES)
def test_a_sparse_run_on_two_ranks_equals_that_of_one_process(ranks, case):
    """So text is protected, and padding takes no part."""
    for rank in ranks[case]:
        assert rank["sparse"]["off"] < 1e-5 < rank["sparse"]["off_dense"] / 10


@pytest.mark.parametrize("case", ["diffusers wan", "xdit wan", "raylight wan"])
def test_a_fault_on_one_rank_is_repaired_there(ranks, case):
    first, second = (rank["fault"] for rank in ranks[case])
    assert first["off"] < 1e-5 and second["off"] < 1e-5 and not first["report"]["fallbacks"]
    assert "returned NaN" in second["report"]["summary"]


@pytest.mark.parametrize("engine", ["diffusers", "xdit"])
def test_ring_attention_is_declined_with_the_reason(ranks, engine):
    for report in ranks[f"{engine} ring"]:
        assert not report["calls"] and "log-sum-exp" in report["warnings"][0]


@pytest.mark.parametrize("case", ["phantom", "later phantom", "h3"])
def test_raylights_padding_is_no_reference(ranks, case):
    for alone, *others in ranks[f"raylight references of {case}"]:
        _, keys, *_, references, _ = alone
        assert keys % 2 and references and others == [alone] * 3


@pytest.mark.parametrize("case", RAYLIGHT)
def test_raylight_makes_all_its_exchanges_whatever_computes_between_them(ranks, case):
    """Four for each of the two blocks: q, k, v and the output."""
    for rank in ranks[case]:
        made = [rank[each]["report"]["exchanges"] for each in ("exact", "sparse", "fault")]
        assert made == [rank["unpatched"]["exchanges"]] * 3 == [8] * 3


@pytest.mark.parametrize(
    ("case", "cause"),
    [("sla", "SLA node"), ("wrapped", "wrapped xFuser's kernel"), ("moved", "no Ulysses layer")],
)
def test_a_seam_of_raylights_that_is_not_known_runs_as_it_would_alone(ranks, case, cause):
    for rank in ranks[f"raylight {case}"]:
        (warning,) = rank["report"]["warnings"]
        assert rank["is_equal"] and cause in warning and not rank["report"]["calls"]
        assert rank["report"]["exchanges"] == rank["unpatched"]["exchanges"] == 8

"""Each family's whole pipeline in diffusers, and its layout against what the model really does.

The real order is found by experiment. With attention switched off no token sees another, so the
rows of v that change along with the noise are those of the image or video being made.
"""

import contextlib
import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import diffusers_models as models
import diffusers_pipelines as pipelines
import PIL.Image
import pytest
import torch
import torch.nn.functional as F
from diffusers import Flux2KleinKVPipeline
from diffusers_pipelines import FAMILIES
from in_comfyui import counts
from oracle import distance
from torch.utils._pytree import tree_map_only

import attention_pilot as ap
from attention_pilot.integrations.diffusers import families

pytestmark = pytest.mark.xdist_group("diffusers")
SPARSE = {"density": 0.2, "min_tokens": 0, "sparse_start": 0.0}


@pytest.fixture
def calls(monkeypatch):
    """Each call that comes to a session, and its result."""

    def spy(self, call, *args):
        seen.append((call, out := run(self, call, *args)))
        return out

    seen, run = [], ap.Session.run
    monkeypatch.setattr(ap.Session, "run", spy)
    return seen


def classes(pipe):
    parts = (x for x in vars(pipe).values() if isinstance(x, torch.nn.Module))
    return [type(pipe), *(type(x) for part in parts for x in part.modules())]


@pytest.mark.parametrize("family", FAMILIES)
def test_exact_equals_the_unpatched_pipeline_and_the_patch_comes_off(family):
    case = family()
    expected, before = case(), classes(case.pipe)
    with ap.patch_diffusers(case.pipe, "pytorch", "exact") as handle:
        assert distance(case(), expected) < 1e-5
        report = handle.report
    assert report["finished"] and report["steps"] == 2 and not report["warnings"]
    assert sum(counts(report).values()) >= 4
    assert classes(case.pipe) == before and torch.equal(case(), expected)


def made_rows(case, calls, *changes):
    """For each call of a step, the keys that come from the noise, or from these changed inputs."""

    def silence(module, args, out):
        return tree_map_only(torch.Tensor, torch.zeros_like, out)

    modules = (x for x in case.pipe.transformer.modules() if hasattr(x, "processor"))
    hooks, runs = [x.register_forward_hook(silence) for x in modules], []
    for inputs in changes or ({}, {"latents": -case.noise}):
        calls.clear()
        case(1, **inputs)
        runs.append([call.v for call, _ in calls])
    for hook in hooks:
        hook.remove()
    calls.clear()
    return [(a != b).any(3).any(1)[0] for a, b in zip(*runs, strict=True)]


def assert_only_the_made_rows_are_sparse(case, calls):
    with ap.patch_diffusers(case.pipe, **SPARSE) as handle:
        made = made_rows(case, calls)
        case(1)
    assert handle.report["sparse_steps"] == [0] and not handle.report["warnings"]
    for rows, (call, out) in zip(made, calls, strict=True):
        assert rows.nonzero()[:, 0].tolist() == [*range(call.layout.start, call.layout.stop)]
        exact = F.scaled_dot_product_attention(call.q, call.k, call.v, call.mask)
        assert distance(out[:, :, rows], exact[:, :, rows]) > 1e-3
        assert rows.all() or distance(out[:, :, ~rows], exact[:, :, ~rows]) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_text_audio_and_references_stay_exact_while_the_video_is_sparse(family, calls):
    assert_only_the_made_rows_are_sparse(family(), calls)


@pytest.mark.parametrize("family", FAMILIES)
def test_two_requests_on_one_patch_have_their_own_steps_and_reports(family):
    case, reports = family(), []
    with ap.patch_diffusers(case.pipe, **SPARSE | {"sparse_start": 0.5}, on_report=reports.append):
        case(4), case(2)
    found = [(x["steps"], x["sparse_steps"], x["finished"]) for x in reports]
    assert found == [(4, [2, 3], True), (2, [1], True)]


@pytest.mark.parametrize("family", FAMILIES)
def test_two_threads_on_one_transformer_each_get_their_own_result_and_report(family):
    """Each has a pipeline of its own, since a scheduler serves one request. They take turns."""

    def request(steps):
        own = copy.copy(case.pipe)
        for name in {"scheduler", "audio_scheduler", "guider"} & vars(own).keys():
            vars(own)[name] = copy.deepcopy(vars(own)[name])
        return case(steps, own), handle.report

    def take_turns(*_):
        with contextlib.suppress(threading.BrokenBarrierError):
            turns.wait(60)

    def until_done(steps):
        try:
            return request(steps)
        finally:
            turns.abort()

    case, turns = family(), threading.Barrier(2)
    with ap.patch_diffusers(case.pipe, **SPARSE | {"sparse_start": 0.5}) as handle:
        expected = [request(steps) for steps in (2, 4)]
        for module in case.pipe.transformer.modules():
            if hasattr(module, "processor"):
                module.register_forward_pre_hook(take_turns)
        with ThreadPoolExecutor(2) as threads:
            found = list(threads.map(until_done, (2, 4)))
    for (out, report), (alone, its_report) in zip(found, expected, strict=True):
        assert torch.equal(out, alone) and report["finished"] and report["sparse_steps"]
        assert all(report[key] == its_report[key] for key in ("steps", "sparse_steps", "calls"))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_bare_transformer_is_dense_at_pure_noise_and_sparse_later(family):
    case = family()
    with ap.patch_diffusers(case.pipe.transformer, density=0.2, min_tokens=0) as handle:
        case(4)
    if family is not pipelines.wan22:  # its first transformer has only the first steps
        assert 3 in handle.report["sparse_steps"]
    assert 0 not in handle.report["sparse_steps"]


@pytest.mark.parametrize(
    ("family", "changes", "layout"),
    [
        (models.qwen_image, {}, (16, 484, None, ((484, 556),))),
        (
            models.ltx_video, {"num_frames": 2, "video_coords": torch.rand(1, 3, 486)},
            (162, 486, None, ((0, 162),)),
        ),
    ],
    ids=["Qwen-Image-Edit", "LTX-Video's guides"],
)  # fmt: skip
def test_references_in_the_latent_are_not_among_the_visual_tokens(family, changes, layout, calls):
    model, inputs = family()
    with ap.patch_diffusers(model, **SPARSE), torch.no_grad():
        text = torch.randn(models.TEXT)
        model(**inputs | changes, encoder_hidden_states=text, timestep=torch.tensor([0.5]))
    assert {call.layout for call, _ in calls} == {ap.Layout(*layout)}


def rows_of(*spans):
    return [row for span in spans for row in range(*span)]


@pytest.mark.parametrize(
    ("family", "name", "other"),
    [
        (pipelines.flux_kontext, "image", torch.randn(1, 16, 8, 16)),
        (pipelines.flux2, "image", PIL.Image.new("RGB", (128, 64), "red")),
        (pipelines.minimax_h3, "condition_latents", [torch.randn(1, 24, 1, 6, 8)]),
    ],
)
def test_the_references_are_the_rows_that_come_from_the_given_picture(family, name, other, calls):
    case = family()
    with ap.patch_diffusers(case.pipe):
        given = made_rows(case, calls, {}, {name: other})
        case(1)
    for rows, (call, _) in zip(given, calls, strict=True):
        assert rows.nonzero()[:, 0].tolist() == rows_of(*call.layout.references) != []


def test_the_sound_between_h3s_references_is_none():
    inputs = {"video_indices": torch.tensor([4, 5, 8, 9, 10, 14, 15]), "position_ids": range(16)}
    family = families._FAMILIES["MiniMaxH3Transformer3DModel"]
    assert family.references(inputs, family.tokens(None, inputs)) == ((4, 6), (8, 11))


def test_vaces_first_frame_is_a_reference_if_others_follow(calls):
    case = pipelines.wan_vace()
    with ap.patch_diffusers(case.pipe):
        case(1, num_frames=5, height=64, width=96, latents=torch.randn(1, 16, 2, 8, 12))
    assert {call.layout for call, _ in calls} == {ap.Layout(24, 48, references=((0, 24),))}


def test_flux2s_cached_references_are_named_among_the_keys(calls):
    @torch.no_grad()
    def keys_after(reference, image):
        calls.clear()
        _, cache = model(
            torch.cat([reference, image], 1), img_ids=places.flip(1), kv_cache_mode="extract",
            num_ref_tokens=270, **shared,
        )  # fmt: skip
        model(image, img_ids=places[:, :270], kv_cache=cache, kv_cache_mode="cached", **shared)
        return [calls[0][0], calls[-2][0]]  # the first block's, in either pass

    model, inputs = models.flux2()
    Flux2KleinKVPipeline._set_kv_attn_processors(SimpleNamespace(transformer=model))
    places, (reference, image) = inputs["img_ids"], inputs["hidden_states"].chunk(2, 1)
    shared = {
        "encoder_hidden_states": torch.randn(models.TEXT), "timestep": torch.tensor([0.5]),
        "txt_ids": inputs["txt_ids"], "guidance": torch.ones(1), "return_dict": False,
    }  # fmt: skip
    with ap.patch_diffusers(model) as handle:
        runs = [
            keys_after(*x) for x in ((reference, image), (-reference, image), (reference, -image))
        ]
    for call, *changed in zip(*runs, strict=True):
        given, made = ((call.v != x.v).any(3).any(1)[0].nonzero()[:, 0].tolist() for x in changed)
        queries = (call.q != changed[1].q).any(3).any(1)[0].nonzero()[:, 0].tolist()
        layout, keys = call.layout, call.layout.keys
        assert queries == rows_of(*layout.spans) and given == rows_of(*keys.references)
        assert made == rows_of((keys.start, keys.stop))
    assert not handle.report["warnings"]


def test_a_vace_block_counts_with_the_main_block_that_it_feeds():
    case = pipelines.wan_vace()
    with ap.patch_diffusers(case.pipe, **SPARSE, dense_layers="-1") as handle:
        case(1)
    assert [(x["layer"], x["density"] < 1) for x in handle.report["cells"]] == [(0, 1), (1, 0)]


def test_an_unknown_class_gets_the_dense_kernels_and_is_told_why_it_is_not_sparse(calls):
    case = pipelines.sd3()
    expected = case(3)
    with ap.patch_diffusers(case.pipe, "pytorch", **SPARSE) as handle:
        assert distance(case(3), expected) < 1e-5
    assert len(calls) == 6 and all(out is not None for _, out in calls)
    assert handle.report["steps"] == 3 and not handle.report["sparse_steps"]
    assert "SD3Transformer2DModel" in handle.report["warnings"][-1]
    assert "register_diffusers_layout" in handle.report["warnings"][-1]


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setattr(families, "_FAMILIES", dict(families._FAMILIES))
    layout = {
        "attention": "transformer_blocks.*.attn",
        "tokens": lambda model, inputs: inputs["hidden_states"][0, 0].numel() // 4,
        "text": "last",
    }

    def register(**changes):
        case = pipelines.sd3()
        given = {"model_class": type(case.pipe.transformer)} | layout | changes
        ap.register_diffusers_layout(**given)
        return case

    return register


def test_a_registered_layout_makes_a_class_sparse(register, calls):
    assert_only_the_made_rows_are_sparse(register(), calls)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"attention": "blocks.*.attn"}, "no attribute 'blocks'"),
        ({"tokens": lambda model, inputs: inputs["latent"]}, "KeyError('latent')"),
        ({"tokens": lambda model, inputs: 1.5}, "1.5 are not numbers of tokens"),
        ({"tokens": lambda model, inputs: 10_000}, "not self-attention over the tokens"),
        ({"text": None}, "not self-attention over the tokens"),
    ],
)
def test_a_layout_that_does_not_fit_leaves_the_model_dense_and_says_why(register, changes, cause):
    case = register(**changes)
    expected = case()
    with ap.patch_diffusers(case.pipe, **SPARSE) as handle:
        assert distance(case(), expected) < 1e-5
    assert cause in handle.report["warnings"][-1]


@pytest.mark.parametrize(
    "bad", [{"model_class": "SD3"}, {"attention": []}, {"tokens": 5}, {"text": True}, {"shift": 0}]
)
def test_a_bad_layout_is_refused(register, bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))} must be"):
        register(**bad)

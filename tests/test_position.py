"""The node knows a call's layer, heads and step, however other nodes rearrange the run."""

import json
from dataclasses import replace

import pytest
import torch
from in_comfyui import SLOT, options_of, timed_as

from attention_pilot.nodes.method import Method
from attention_pilot.nodes.patch import patch
from attention_pilot.session.settings import Settings

pytestmark = pytest.mark.xdist_group("comfyui")
SPARSE = {"density": 0.3, "min_tokens": 0, "sparse_start": 0.0}


class Watching(Method):
    """Lists the place of each self-attention call, and leaves it dense."""

    title, scheduled = "Test", False

    def __init__(self):
        self.places = []

    def pattern(self, call, place):
        self.places.append(replace(place, options={}))
        return "watched"


@pytest.fixture
def families(comfy, monkeypatch):
    import families

    timed_as(monkeypatch, {})
    yield families
    comfy.model_management.unload_all_models()


def watched(model):
    method = Watching()
    return patch(model, Settings("PyTorch"), method), method.places


def in_head_chunks(model, *sizes):
    """As low-VRAM patches ask for attention."""

    def chunked(func, q, k, v, heads, **options):
        parts = zip(*(x.split([n * 32 for n in sizes], 2) for x in (q, k, v)), sizes, strict=True)
        return torch.cat([ours(func, *part, **options) for part in parts], 2)

    model = model.clone()
    ours, options_of(model)[SLOT] = options_of(model)[SLOT], chunked
    return model


@pytest.mark.parametrize("family", ["flux", "wan_vace", "sdxl", "hidream", "aura_flow", "boogu"])
def test_layers_run_through_the_whole_model_and_count_from_its_end(families, family):
    case = getattr(families, family)()
    model, places = watched(case.model)
    case.sample(model)
    layers = [place.layer for place in places]
    assert layers == sorted(layers) and set(layers) == set(range(layers[-1] + 1)) != {0}
    method = Watching()
    case.sample(patch(case.model, Settings(dense_layers="0--2"), method))
    assert {place.layer for place in method.places} == {layers[-1]}


def test_a_side_block_counts_with_the_main_block_before_it(families):
    case = families.wan_vace()
    model, places = watched(case.model)
    case.sample(model)
    assert len(places) > len({place.layer for place in places})
    dense = patch(case.model, Settings("PyTorch", dense_layers="0--1", **SPARSE))
    torch.testing.assert_close(case.sample(dense), case.sample(), atol=1e-4, rtol=1e-4)


def test_head_chunks_keep_their_layer_and_know_their_heads(sample, families):
    import weightless

    model, places = watched(weightless.wan(heads=3, layers=2, head_dim=32))
    sample(in_head_chunks(model, 2, 1), steps=1)
    chunks = [slice(0, 2), slice(2, 3)]
    assert [(x.layer, x.heads) for x in places] == [(n, heads) for n in (0, 1) for heads in chunks]


@pytest.mark.parametrize("kind", ["thresholds", "strategy", "gates"])
def test_files_with_settings_for_each_head_follow_head_chunks(
    wan, sample, families, tmp_path, kind
):
    from attention_pilot.files import load_strategy
    from attention_pilot.nodes.methods.sliding_tile import SlidingTileMethod
    from attention_pilot.nodes.methods.sparge import SpargeMethod
    from attention_pilot.nodes.methods.video_sparse import VideoSparseMethod
    from attention_pilot.patterns import Sparge

    windows = {f"0_{n}_{head}": [1, 1, 1 + 2 * head] for n in range(3) for head in range(2)}
    (tmp_path / "s.json").write_text(json.dumps(windows))
    tuned = [Sparge(cdf=[0.2, 0.7], block_size=(64, 64))] * 3
    gates = [(torch.randn(64, 64) / 8, torch.randn(64)) for _ in range(3)]
    method = {
        "thresholds": SpargeMethod(tuned[0], "t.json", tuned),
        "strategy": SlidingTileMethod(
            (1, 8, 8), (3, 3, 3), "s.json", load_strategy(tmp_path / "s.json")
        ),
        "gates": VideoSparseMethod(0.3, (4, 4, 4), file="g.safetensors", weights=gates),
    }[kind]
    model = patch(wan, Settings("PyTorch", "exact", sparse_start=0.0, min_tokens=0), method)
    (whole, _), (chunked, summary) = (sample(x, 1) for x in (model, in_head_chunks(model, 1, 1)))
    torch.testing.assert_close(chunked, whole, atol=1e-4, rtol=1e-4)
    assert "No fallbacks" in summary and not torch.allclose(whole, sample(wan, 1)[0], atol=1e-3)


def test_a_skipped_block_shifts_no_other(families):
    from comfy_extras.nodes_slg import SkipLayerGuidanceDiT

    case = families.ltx_video()
    case.model = families.build("LTXV", **families.LTX | {"num_layers": 2})
    model, places = watched(case.model)
    case.sample(SkipLayerGuidanceDiT.execute(model, 1.0, 0.0, 1.0, double_layers="0")[0])
    assert [place.layer for place in places] == [0, 1, 1]


def test_a_model_that_runs_in_pieces_starts_each_at_its_first_layer(wan, sample, families):
    def in_halves(executor, x, *args, **kwargs):
        return torch.cat([executor(half, *args, **kwargs) for half in x.chunk(2, 4)], 4)

    model, places = watched(wan)
    model.add_wrapper("diffusion_model", in_halves)
    sample(model, steps=1)
    assert [place.layer for place in places] == [0, 1, 2] * 2


@pytest.fixture
def steps_of(comfy, wan, families):
    """The step of each forward pass of one sampler node, and the number of steps."""
    import weightless

    @torch.inference_mode()
    def steps_of(sigmas, sampler="euler", adds_noise=True, prepare=lambda model: None):
        (model, places), latent = watched(wan), weightless.latent(1, 32, 32)
        prepare(model)
        sampler = comfy.samplers.ksampler(sampler) if isinstance(sampler, str) else sampler
        text, noise = weightless.conditioning(20), torch.randn_like(latent) * adds_noise
        comfy.sample.sample_custom(
            model, noise, 1.0, sampler, sigmas, text, text, latent, disable_pbar=True
        )
        return [place.step for place in places if place.layer == 0], places[0].steps

    return steps_of


@pytest.fixture
def schedule(comfy, wan):
    sampling = wan.get_model_object("model_sampling")
    return lambda steps, kind="simple": comfy.samplers.calculate_sigmas(sampling, kind, steps)


def altering(comfy, name, factors):
    """As detail nodes wrap a sampler. `factors` alter the sigma of each forward pass."""

    def wrapped(model, x, sigmas, **options):
        def lied_to(x, sigma, **extra):
            return model(x, sigma * next(left), **extra)

        left, lied_to.inner_model = iter(factors), model.inner_model
        return comfy.samplers.ksampler(name).sampler_function(lied_to, x, sigmas, **options)

    return comfy.samplers.KSAMPLER(wrapped)


@pytest.mark.parametrize(
    ("sampler", "factors", "steps"),
    [
        ("euler", [0.9] * 6, [0, 1, 2, 3, 4, 5]),
        ("euler", [1.1] * 6, [0, 1, 2, 3, 4, 5]),
        ("euler", [1, 0.8, 0.7, 1.2, 1.3, 1], [0, 1, 2, 3, 4, 5]),
        ("dpm_2", [0.9] * 11, [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5]),
    ],
)
def test_an_altered_sigma_moves_no_step(comfy, steps_of, schedule, sampler, factors, steps):
    assert steps_of(schedule(6), altering(comfy, sampler, factors)) == (steps, 6)


@pytest.mark.parametrize(
    ("kind", "cut"),
    [("simple", torch.clone), ("karras", lambda part: part), ("beta", lambda part: part)],
    ids=["copies", "karras slices", "beta slices"],
)
def test_split_samplers_count_within_the_whole_schedule(steps_of, schedule, kind, cut):
    whole = schedule(7, kind)
    assert steps_of(cut(whole[:3])) == ([0, 1], 7)
    assert steps_of(cut(whole[2:6]), adds_noise=False) == ([2, 3, 4], 7)
    assert steps_of(cut(whole[5:]), adds_noise=False) == ([5, 6], 7)


def evaluating(comfy, levels):
    """A sampler that evaluates the model at these levels, with a callback after each."""

    def sample(model, x, sigmas, extra_args, callback, disable):
        for i, level in enumerate(levels):
            callback({"x": x, "i": i, "denoised": model(x, level * x.new_ones(1), **extra_args)})
        return x

    return comfy.samplers.KSAMPLER(sample)


@pytest.mark.parametrize(
    "places",
    [
        [0, 1, 2, 2, 2, 3],
        [0, 1, 2, 3, 1.5, 2.2, 2.8, 3, 4],
        [0, 1, 2, 0, 1, 2, 3, 4, 5, 3, 4, 5],
        [0, 1, 3, 5],
    ],
    ids=["repeats a step", "restarts", "in pieces", "leaves steps out"],
)
def test_the_noise_level_gives_the_step_in_any_order(comfy, steps_of, schedule, places):
    whole = schedule(6)
    levels = [whole[int(x)].lerp(whole[int(x) + 1], float(x % 1)) for x in places]
    assert steps_of(whole, evaluating(comfy, levels)) == ([int(x) for x in places], 6)


@pytest.mark.parametrize("adds_noise", [False, True])
def test_a_chained_sampler_starts_in_the_middle_of_a_padded_schedule(
    comfy, steps_of, schedule, adds_noise
):
    """As RES4LYF's do, here with two stages a step."""
    whole = schedule(8)
    levels = [whole[step].lerp(whole[step + 1], x) for step in range(4, 8) for x in (0.0, 0.5)]
    padded = torch.nn.functional.pad(whole, (1, 2))
    assert steps_of(padded, evaluating(comfy, levels), adds_noise) == ([4, 4, 5, 5, 6, 6, 7, 7], 8)


def test_two_chained_samplers_render_what_one_does(comfy, node, schedule):
    """The second is given the whole schedule, padded, and the latent outside ComfyUI."""

    def part(steps):
        def two_stages(model, x, sigmas, extra_args, callback, disable):
            x, one = latents[-1] if steps.start else x, x.new_ones(1)
            for now, then in (whole[i : i + 2] for i in steps):
                half = (now + then) / 2
                middle = x + (half - now) * (x - model(x, now * one, **extra_args)) / now
                x = x + (then - now) * (middle - model(middle, half * one, **extra_args)) / half
            latents.append(x)
            return x

        sigmas = torch.nn.functional.pad(whole, (1, 2)) if steps.start else whole.clone()
        noise = torch.randn(1, 16, 3, 16, 32, generator=torch.manual_seed(0))
        with torch.inference_mode():
            comfy.sample.sample_custom(
                model, noise, 1.0, comfy.samplers.KSAMPLER(two_stages), sigmas, text, text,
                noise * 0, disable_pbar=True,
            )  # fmt: skip
        return latents[-1]

    import weightless

    whole, latents, text = schedule(8), [], weightless.conditioning(20)
    model = node(density=0.25, min_tokens=256)
    one = part(range(8))
    part(range(4))
    assert torch.equal(part(range(4, 8)), one)
    model = node(density=1.0)
    assert not torch.allclose(part(range(8)), one, atol=1e-4)


@pytest.mark.parametrize(
    "levels", [[1, 0.9, 0.6, 0.9, 0.6, 0.3, 0], [0.1, 0.3, 0.5, 0.6, 0.8, 0.9, 1]]
)
def test_a_schedule_may_rise(steps_of, levels):
    assert steps_of(torch.tensor(levels)) == ([0, 1, 2, 3, 4, 5], 6)


def test_a_partial_denoise_has_the_steps_that_the_user_set(steps_of, schedule):
    assert steps_of(schedule(8)[-4:]) == ([0, 1, 2], 3)


def test_a_sampler_that_runs_twice_starts_again_at_its_first_step(steps_of, schedule):
    def twice(executor, *args, **kwargs):
        executor(*args, **kwargs)
        return executor(*args, **kwargs)

    steps = steps_of(schedule(3), prepare=lambda model: model.add_wrapper("outer_sample", twice))
    assert steps == ([0, 1, 2] * 2, 3)


@pytest.mark.parametrize("cache_first", [False, True])
def test_a_replay_that_runs_no_block_leaves_the_report_of_the_real_run(wan, sample, cache_first):
    def twice(executor, *args, **kwargs):
        executor(*args, **kwargs)
        replay.extend(recorded)
        return executor(*args, **kwargs)

    def recall(executor, *args, **kwargs):
        recorded.append(replay.pop(0) if replay else executor(*args, **kwargs))
        return recorded[-1]

    def cached(model):
        model = model.clone()
        model.add_wrapper_with_key("outer_sample", "cache", twice)
        model.add_wrapper_with_key("diffusion_model", "cache", recall)
        return model

    recorded, replay, reports, settings = [], [], [], Settings("PyTorch", **SPARSE)
    model = patch(cached(wan) if cache_first else wan, settings, on_report=reports.append)
    sample(model if cache_first else cached(model), steps=2)
    assert len(recorded) == 4
    assert [(report["sparse_steps"], report["warnings"]) for report in reports] == [([0, 1], [])]


@pytest.mark.parametrize("reentrant", [False, True])
def test_training_with_checkpointing_has_the_gradients_of_the_unpatched_model(
    comfy, families, monkeypatch, reentrant
):
    def train(model, x, sigmas, extra_args, **_):
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            model(x, sigmas[:1], **extra_args).square().sum().backward()
        return x.grad

    def checkpointed(forward):
        return lambda x, **rest: torch.utils.checkpoint.checkpoint(
            lambda x: forward(x, **rest), x, use_reentrant=reentrant
        )

    def gradient(model):
        text, sampler = [[case.text, {}]], comfy.samplers.KSAMPLER(train)
        sigmas, latent = torch.tensor([0.5, 0]), torch.zeros_like(case.latent)
        return comfy.sample.sample_custom(
            model, case.latent, 1.0, sampler, sigmas, text, text, latent, disable_pbar=True
        )

    monkeypatch.setattr(comfy.model_management, "in_training", True)
    case, reports = replace(families.wan(), latent=torch.randn(1, 16, 3, 16, 32)), []
    for block in case.model.model.diffusion_model.blocks:
        block.forward = checkpointed(block.forward)
    found = gradient(patch(case.model, Settings(**SPARSE), on_report=reports.append))
    assert torch.equal(found, gradient(case.model)) and found.any()
    assert "with gradients were left untouched" in reports[0]["summary"]
    assert not reports[0]["warnings"]

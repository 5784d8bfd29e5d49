"""Every model family through ComfyUI's sampler, and the token layouts against what it really does.

The real order is found by experiment. With attention switched off no token sees another, so the
rows of q and k that change along with an input are the tokens made from that input.
"""

import ast
import copy
import gc
import math
import re
import sys
import threading
import weakref
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from in_comfyui import (
    SLOT,
    TRANSFORMERS,
    UNETS,
    counts,
    with_override,
)
from pack_plugin import ROOT

from attention_pilot.core.choices import Quality
from attention_pilot.core.inputs import validated_inputs
from attention_pilot.core.layout import NO_VISUAL_TOKENS, Layout
from attention_pilot.nodes.blocks import Blocks
from attention_pilot.nodes.families import FAMILIES
from attention_pilot.nodes.hook import read_call
from attention_pilot.nodes.layouts import Layouts
from attention_pilot.nodes.patch import patch
from attention_pilot.nodes.sequence_layout import PADDING
from attention_pilot.session.settings import Settings

pytestmark = pytest.mark.xdist_group("comfyui")
#: The builders in families.py that have no sizes for a GPU.
CPU_ONLY = [
    "aura_flow", "mage_flow", "krea2", "krea2_edit", "omnigen2", "boogu", "ideogram4", "joy_image",
    "lens", "hidream", "pixel_dit", "pid", "wan_dancer", "mochi",
    "minimax_h3_reference_video", "minimax_h3_keyframe",
]  # fmt: skip
DENSE = ["cascade_b", "cascade_c", "hidream_edit", "hunyuan3d"]
#: The builders in later_families.py whose picture attends itself.
DOUBLES = ["flux3", "flux3_flow_map", "pan2", "moss_image", "fibo2"]


@pytest.fixture
def families(comfy):
    import families

    yield families
    comfy.model_management.unload_all_models()


@pytest.fixture
def later(families):
    import later_families

    return later_families


@dataclass
class Seen:
    q: torch.Tensor
    k: torch.Tensor
    layout: Layout | None


def watch(case, layouts=None, **sampling):
    """The attention calls of one step, each of which is answered with zeros."""
    model, layouts, seen = case.model.clone(), layouts or Layouts(), []

    def spy(func, q, k, v, *args, **kwargs):
        hooked = read_call(Quality.EXACT, q, k, k, *args, **kwargs)
        call = hooked.call
        layout = layouts.find(call, kwargs["transformer_options"])
        seen.append(Seen(call.q.clone(), call.k.clone(), layout))
        return hooked.result(torch.zeros_like(call.q))

    layouts.install(model)
    model.model_options["transformer_options"][SLOT] = spy
    case.sample(model, **sampling)
    return seen


def changed_rows(before, after):
    """For each call, the queries and the keys that differ."""

    def rows(a, b):
        assert a.isfinite().all()
        return (a != b).any(3).any(1).any(0).nonzero().flatten().tolist()

    return [(rows(a.q, b.q), rows(a.k, b.k)) for a, b in zip(before, after, strict=True)]


def made_from(case, calls, *parts, **sampling):
    """For each call, the queries and the keys that are made from these views of inputs."""
    kept = [part.clone() for part in parts]
    for part in parts:
        part.normal_()
    after = watch(case, **sampling)
    for part, values in zip(parts, kept, strict=True):
        part.copy_(values)
    return changed_rows(calls, after)


def own_rows(layout):
    return [*range(layout.start, layout.stop)]


def reference_rows(layout):
    return [row for span in layout.references for row in range(*span)]


def assert_the_rows_are(case, calls, parts, rows_of, **sampling):
    for call, found in zip(calls, made_from(case, calls, *parts, **sampling), strict=True):
        if call.layout != NO_VISUAL_TOKENS:
            assert found == (rows_of(call.layout), rows_of(call.layout.of_keys))


def assert_each_token_is_named(case, calls, **sampling):
    """The picture and its references exactly, and nothing else as either."""
    latent = case.latent if case.latent.dim() == 5 else case.latent[:, :, None]
    made = range(latent.shape[2])[case.frames]
    given = [latent[:, :, : made.start], latent[:, :, made.stop :], *case.references]
    assert_the_rows_are(case, calls, [latent[:, :, case.frames]], own_rows, **sampling)
    assert_the_rows_are(case, calls, given, reference_rows, **sampling)
    for other in [case.text, *case.others, *([] if case.audio is None else [case.audio])]:
        found = made_from(case, calls, other, **sampling)
        assert any(keys for _, keys in found)
        for call, sides in zip(calls, found, strict=True):
            for layout, rows in zip((call.layout, call.layout.of_keys), sides, strict=True):
                assert not {*rows} & {*own_rows(layout), *reference_rows(layout)}


def landmarks(*sizes):
    """The origin, the far end of each axis, and a point inside."""
    ends = [tuple(n - 1 if a == axis else 0 for a, n in enumerate(sizes)) for axis in range(3)]
    return sorted({(0, 0, 0), *ends, tuple(n // 2 for n in sizes)})


def token_at(layout, point, sizes):
    """Where the layout says that a point of a latent of these sizes is."""
    index = 0
    for position, size, cells in zip(point, sizes, layout.grid, strict=True):
        index = index * cells + position // math.ceil(size / cells)
    return layout.start + index


def unlisted(case):
    """The case, with its model as another pack's subclass."""
    model = case.model.model.diffusion_model
    model.__class__ = type("Custom", (type(model),), {"__module__": "/home/someone/pack.model"})
    return case


def square(tokens):
    return validated_inputs(*[torch.zeros(1, 1, tokens, 8)] * 3)


@pytest.mark.parametrize("name", [*UNETS, *TRANSFORMERS, *CPU_ONLY, "causal_wan"])
def test_exact_matches_the_unpatched_model(comfy, families, name):
    """On its PyTorch attention. ComfyUI's default for a CPU rounds otherwise."""

    def on_pytorch(_, *args, **kwargs):
        return comfy.ldm.modules.attention.attention_pytorch(*args, **kwargs)

    case, reports = getattr(families, name)(), []
    sampling = {"steps": 2, "cfg": 2.0 if case.batches else 1.0}
    model = patch(case.model, Settings("PyTorch", "exact"), on_report=reports.append)
    stock = case.sample(with_override(case.model, on_pytorch), **sampling)
    patched = case.sample(model, **sampling)
    torch.testing.assert_close(patched, stock, atol=1e-4, rtol=1e-4)
    assert counts(reports[0]) == {"PyTorch": len(watch(case, **sampling))}

    # The comparison means something only if attention has a say in the result.
    def mute(func, *args, **kwargs):
        return torch.zeros_like(func(*args, **kwargs))

    model.model_options["transformer_options"][SLOT] = mute
    assert not torch.allclose(case.sample(model, **sampling), stock, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", [*TRANSFORMERS, *CPU_ONLY, *DOUBLES])
def test_the_layout_is_the_models_real_order(families, later, name):
    case = getattr(later if name in DOUBLES else families, name)()
    calls = watch(case)
    layouts = [call.layout for call in calls]
    assert None not in layouts and set(layouts) != {NO_VISUAL_TOKENS}
    latent = case.latent if case.latent.dim() == 5 else case.latent[:, :, None]
    visual = latent[:, :, case.frames]

    for layout, (queries, keys) in zip(layouts, made_from(case, calls, visual), strict=True):
        if layout == NO_VISUAL_TOKENS:
            assert not (queries and keys)
        else:
            assert queries == keys == list(range(layout.start, layout.stop))
            assert math.prod(layout.grid) == layout.tokens

    sizes = visual.shape[2:]
    for point in landmarks(*sizes):
        found = made_from(case, calls, visual[0, :, point[0], point[1], point[2]])
        for layout, (queries, _) in zip(layouts, found, strict=True):
            # Circular padding repeats the first row and column further on.
            assert layout == NO_VISUAL_TOKENS or queries[0] == token_at(layout, point, sizes)

    assert_each_token_is_named(case, calls)
    assert any(x.references for x in layouts) == bool(
        case.references or visual.shape != latent.shape
    )


@pytest.mark.parametrize("name", UNETS)
def test_each_level_of_a_unet_has_its_own_grid(comfy, families, name):
    """Convolutions mix the positions, so the marks go into each transformer's feature map."""
    case, maps, landmark = getattr(families, name)(), [], None

    def mark(module, args, features):
        marked = torch.zeros_like(features)
        maps.append((1, *features.shape[2:]))
        if landmark is not None:
            _, row, column = landmarks(*maps[-1])[landmark]
            marked[0, :, row, column].normal_()
        return marked

    depths = []
    for module in case.model.model.modules():
        if isinstance(module, comfy.ldm.modules.attention.SpatialTransformer):
            module.norm.register_forward_hook(mark)
            module.register_forward_hook(lambda m, *_: depths.append(len(m.transformer_blocks)))
    calls = watch(case)
    grids = [grid for grid, depth in zip(maps, depths, strict=True) for _ in range(depth)]
    assert len(set(grids)) > 1
    assert [call.layout for call in calls[::2]] == [Layout(0, math.prod(g), g) for g in grids]
    assert {call.layout for call in calls[1::2]} == {NO_VISUAL_TOKENS}
    for landmark in range(4):
        found = changed_rows(calls, watch(case))
        for call, grid, (queries, keys) in zip(calls[::2], grids, found[::2], strict=True):
            assert queries == keys == [token_at(call.layout, landmarks(*grid)[landmark], grid)]


def test_causal_wan_without_a_cache_is_unknown_apart_from_its_cross_attention(families):
    layouts = Layouts()
    calls = watch(families.causal_wan(), layouts)
    assert {call.layout for call in calls[::2]} == {None}
    assert {call.layout for call in calls[1::2]} == {NO_VISUAL_TOKENS}
    assert layouts.warnings() == []


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("flux_kv_cache", ()), ("wan_animate2", ()), ("wan_animate2", (False,)),
        ("qwen_image21", ()), ("moss_image", (None,)), ("sensenova", ()),
    ],
)  # fmt: skip
def test_calls_with_more_keys_than_queries_name_both(families, later, name, arguments):
    case, layouts = (
        getattr(later if hasattr(later, name) else families, name)(*arguments),
        Layouts(),
    )
    calls = watch(case, layouts, steps=2)
    assert_each_token_is_named(case, calls, steps=2)
    long = [x for x in calls if x.q.shape[2] < x.k.shape[2] and x.layout.tokens]
    assert bool(long) == (arguments != (False,)) and all(x.layout.keys for x in long)
    assert layouts.warnings() == []


def test_the_real_wan_animate2_has_the_order_of_its_double(comfy, families):
    if not hasattr(comfy.supported_models, "WAN_Animate2"):
        pytest.skip("needs ComfyUI 0.33")
    case = families.wan_animate2()
    assert_each_token_is_named(case, calls := watch(case))
    assert {call.layout.of_keys.sparse_tokens for call in calls} == {0, 40, 60, 80}


@pytest.mark.parametrize("references", [0, 7])
def test_hidream_o1_keeps_its_text_and_timestep_dense_with_its_cache_or_without(
    families, references
):
    def with_patches(**given):
        conds = own(**given)
        for name in ("position_ids", "vinput_mask"):
            old = conds[name].cond
            conds[name] = type(conds[name])(torch.cat([old, old[..., -references:]], -1))
        return conds | {"ref_patches": type(conds["input_ids"])(patches)}

    case, patches = families.hidream_o1(), torch.randn(1, references, 3 * 32 * 32)
    own = case.model.model.extra_conds
    if references:
        case.model.model.extra_conds, case.references = with_patches, [patches]
    calls = watch(case, steps=2)
    keys = Layout(11, 26, (1, 3, 5), ((26, 26 + references),))
    assert {x.layout for x in calls} == {Layout(1, 16, (1, 3, 5), ((16, 16 + references),), keys)}
    assert_the_rows_are(case, calls, [case.latent], own_rows, steps=2)
    assert_the_rows_are(case, calls, case.references, reference_rows, steps=2)


def test_causal_wans_chunks_attend_all_the_video_so_far(comfy, families):
    def sample(model):
        sampler = comfy.samplers.ksampler("ar_video", {"num_frame_per_block": 1})
        conds = [[case.text, {}]]
        comfy.sample.sample_custom(
            model, case.latent, 1.0, sampler, torch.tensor([1.0, 0.0]), conds, conds, case.latent,
            disable_pbar=True, seed=0,
        )  # fmt: skip

    case = families.causal_wan()
    case.sample = sample
    Blocks(case.model)  # it hands the options to the blocks
    found = {(call.k.shape[2], call.layout) for call in watch(case)}
    cached = {(n, Layout(0, 20, keys=Layout(0, n))) for n in (40, 60)}
    assert found == {(11, NO_VISUAL_TOKENS), (20, None), *cached}


@pytest.mark.parametrize(
    ("guide", "cause"),
    [
        ({"strength": 1.0}, None),
        ({"strength": 0.7}, "a guide has a strength of 0.7."),
        ({"strength": 1.0, "pixel_mask": torch.rand(1, 1, 9, 8, 8)}, "has an attention mask."),
    ],
)
def test_the_report_names_the_guide_for_which_ltx_asks_for_exact_attention(families, guide, cause):
    case, reports = families.ltx_video_guides(), []
    entry = guide | {"pre_filter_count": 40, "latent_shape": (2, 4, 5)}
    case.extras["guide_attention_entries"] = [entry]
    settings = Settings("PyTorch", density=0.3, sparse_start=0.0, min_tokens=0)
    case.sample(patch(case.model, settings, on_report=reports.append))
    (report,) = reports
    assert bool(report["sparse_steps"]) == (cause is None)
    assert cause in report["warnings"][-1] if cause else not report["warnings"]


@pytest.mark.parametrize("name", ["ernie", "pixart"])
def test_a_model_that_bypasses_the_hook_makes_no_call(families, name):
    assert watch(getattr(families, name)()) == []


@pytest.mark.parametrize("name", DENSE)
def test_a_model_with_no_run_of_visual_tokens_stays_dense(families, name):
    calls = watch(getattr(families, name)(), steps=2)
    assert {call.layout for call in calls} == {NO_VISUAL_TOKENS}
    if name.startswith("cascade"):
        assert all(call.q.shape[2] < call.k.shape[2] for call in calls)


def test_weighted_ltx_guides_stay_dense(families):
    """The model then makes one call for the video's queries and another for the guides'."""
    case = families.ltx_video_guides()
    case.extras["guide_attention_entries"] = [{"pre_filter_count": 40, "strength": 0.5}]
    calls = watch(case)
    assert [(call.q.shape[2], call.k.shape[2]) for call in calls[:2]] == [(60, 90), (30, 90)]
    assert {call.layout for call in calls} == {NO_VISUAL_TOKENS}


def test_what_a_host_may_have_added_as_padding_is_no_guide():
    patcher, guides = Patcher("lightricks.model.LTXVModel"), torch.zeros(1, 3, 63, 2)
    for tokens, options, stop in ((160, {}, 160), (160, {PADDING: 3}, 157), (192, {}, 189)):
        layout = patcher.find(tokens, VIDEO, options, keyframe_idxs=guides)
        assert layout == Layout(0, 126, (2, 7, 9), ((126, stop),))


def test_text_as_long_as_the_video_stays_dense(families):
    case = families.wan()
    case.text = families.text(3 * 4 * 5)
    assert {call.layout for call in watch(case)} == {NO_VISUAL_TOKENS}


def test_each_prompt_of_a_step_has_its_own_layout(comfy, families):
    case, texts = families.flux(), [families.text(11), families.text(17)]
    case.sample = lambda model: comfy.sample.sample(
        model, case.latent, 1, 2.0, "euler", "simple", *([[x, case.extras]] for x in texts),
        case.latent, disable_pbar=True,
    )  # fmt: skip
    assert {call.layout for call in watch(case)} == {Layout(n, n + 35, (1, 5, 7)) for n in (11, 17)}


def test_a_single_vace_frame_is_the_picture(families):
    case = families.wan_vace()
    case.latent, case.extras = case.latent[:, :, :1], {}
    assert watch(case)[0].layout == Layout(0, 20, (1, 4, 5))


@pytest.mark.parametrize(
    "name", ["flux_kontext", "flux_kv_cache", "qwen_image_edit", "mage_flow", "chroma"]
)
def test_what_an_unknown_class_publishes_gives_its_real_layout(families, name):
    """Chroma has no references to count, and publishes `img_slice` in its single blocks only."""
    case, layouts = getattr(families, name)(), Layouts()
    real = [call.layout for call in watch(case, steps=2)]
    found = [call.layout for call in watch(unlisted(case), layouts, steps=2)]
    assert found == (2 * [None, real[1]] if name == "chroma" else real)
    assert len(layouts.warnings()) == (name == "chroma")


@pytest.mark.parametrize("name", ["krea2", "krea2_edit"])
@pytest.mark.parametrize("is_listed", [True, False])
def test_text_is_exact_at_a_fixed_density(families, name, is_listed):
    case, outs = getattr(families, name)(), []
    case.latent = torch.randn(1, 16, 1, 40, 48)
    attention = case.model.model.diffusion_model.blocks[0].attn
    attention.register_forward_hook(lambda module, args, out: outs.append(out.clone()))
    case.sample()
    settings = Settings("Auto", "balanced", density=0.25, sparse_start=0.0, min_tokens=256)
    case.sample(patch((case if is_listed else unlisted(case)).model, settings))
    stock, sparse = (out.tensor_split([41, 41 + 480], 1) for out in outs)
    torch.testing.assert_close(sparse[::2], stock[::2], atol=1e-4, rtol=1e-4)
    assert not torch.allclose(sparse[1], stock[1], atol=1e-2)


@pytest.mark.parametrize("name", ["flux", "sd3", "joy_image", "minimax_h3", "hidream_o1"])
def test_an_unknown_class_that_publishes_too_little_is_warned_of_once(families, name):
    case, layouts = getattr(families, name)(), Layouts()
    watch(case, layouts)
    assert layouts.warnings() == []
    watch(unlisted(case), layouts, steps=2)
    (warning,) = layouts.warnings()
    assert "(Custom) is unknown" in warning and "text is not protected" in warning
    assert "density" in warning and "someone" not in warning
    assert layouts.warnings() == []


@pytest.mark.parametrize("name", ["wan", "wan_i2v", "ltx_video", "cosmos_predict2"])
def test_an_unknown_class_whose_picture_attends_only_itself_needs_no_warning(families, name):
    case, layouts = unlisted(getattr(families, name)()), Layouts()
    found = {(call.k.shape[2] == 60, call.layout) for call in watch(case, layouts)}
    assert found == {(True, None), (False, NO_VISUAL_TOKENS)}
    assert layouts.warnings() == []


def test_a_compiled_model_is_recognised(families):
    patcher = Patcher("wan.model.WanModel")
    patcher.model = torch.compile(families.wan().model.model.diffusion_model, backend="eager")
    assert patcher.find(60, VIDEO) == Layout(0, 60, (3, 4, 5))


def test_every_listed_class_exists(comfy):
    import comfy.model_base

    def exists(name):
        found = comfy.ldm
        for part in name.split("."):
            found = getattr(found, part, None)
        return found is not None

    later = {
        "wan.model_animate2.WanAnimate2Model", "trellis2.model.Trellis2", "pan2.model.PAN2",
        "flux3.model.Flux3", "qwen_image21.model.QwenImage21Transformer2DModel",
        "moss_image.model.MOSSImage", "fibo2.model.Fibo2", "sensenova.model.SenseNovaU15",
    }  # fmt: skip
    assert {name for name in FAMILIES if not exists(name)} <= later


def test_every_model_has_a_layout_or_is_documented_to_bypass_the_hook(comfy):
    import comfy.model_base
    from comfyui_version import __version__

    if not __version__.startswith(("0.30.", "0.33.")):
        pytest.skip("a later ComfyUI may have any model")
    source = Path(comfy.model_base.__file__).read_text("utf-8")
    classes = {}
    for name in set(re.findall(r"unet_model=([\w.]+)", source)) - {"unet_model"}:
        kind = attrgetter(name)(comfy.model_base)
        classes[f"{kind.__module__}.{kind.__name__}".removeprefix("comfy.ldm.")] = kind
    docs = (ROOT / "docs" / "models.md").read_text("utf-8")
    section = docs.split("## Models that never reach the hook")[1].split("\n## ")[0]
    bypassing = set(re.findall(r"`(\w+(?:\.\w+)+)`", section))
    assert classes.keys() - FAMILIES.keys() == bypassing & classes.keys()
    assert bypassing - classes.keys() <= {"minimax_music.dit.MiniMaxMusic3DiT"}  # from 0.33
    assert not [name for name in bypassing & classes.keys() if hands_on_options(classes[name])]


def hands_on_options(kind):
    """Whether the source of a model's class gives any call the options that hold the hook."""
    nodes = ast.walk(ast.parse(Path(sys.modules[kind.__module__].__file__).read_text("utf-8")))
    calls = (node for node in nodes if isinstance(node, ast.Call))
    arguments = (x for call in calls for x in (*call.args, *(k.value for k in call.keywords)))
    return any(isinstance(x, ast.Name) and x.id == "transformer_options" for x in arguments)


class Patcher:
    """Runs the installed wrapper around a function, for a model that is only a class name."""

    def __init__(self, name, **attributes):
        module, _, name = f"comfy.ldm.{name}".rpartition(".")
        self.model = type(name, (), {"__module__": module, **attributes})()
        self.layouts = Layouts()
        self.layouts.install(self)

    def remove_wrappers_with_key(self, kind, key):
        self.wrapper = None

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrapper = wrapper

    def during(self, function, x, text=11, **extras):
        def executor(*args, **kwargs):
            return function()

        executor.class_obj = SimpleNamespace(diffusion_model=self.model)
        return self.wrapper(executor, x, None, None, torch.zeros(1, text, 8), None, {}, **extras)

    def find(self, tokens, x, options=None, **extras):
        return self.during(lambda: self.layouts.find(square(tokens), options or {}), x, **extras)


VIDEO = torch.zeros(1, 16, 3, 7, 9)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("audio.dit.AudioDiffusionTransformer", NO_VISUAL_TOKENS),
        ("ace.model.ACEStepTransformer2DModel", NO_VISUAL_TOKENS),
        ("triposplat.model.LatentSeqMMFlowModel", NO_VISUAL_TOKENS),
        ("trellis2.model.Trellis2", None),
    ],
)
def test_audio_and_3d_need_no_warning(name, layout):
    patcher, x, embeds = Patcher(name), torch.zeros(1, 64, 35), torch.zeros(1, 17, 8)
    assert patcher.find(36, x, embeds=embeds) == layout
    assert {patcher.find(n, x, embeds=embeds) for n in (11, 17)} == {NO_VISUAL_TOKENS}
    assert patcher.layouts.warnings() == []


def test_a_published_slice_counts_only_where_it_fits():
    patcher, counted = Patcher("new.Model"), {"reference_image_num_tokens": [4, 5]}
    assert patcher.find(71, VIDEO, {"img_slice": [0, 60]}) == Layout(0, 60, (3, 4, 5))
    assert patcher.find(80, VIDEO, {"img_slice": (14, 80)} | counted) == Layout(
        14, 71, None, ((71, 80),)
    )
    assert patcher.layouts.warnings() == []
    for misfit in ([11, 81], [71, 11], [-1, 80], [72, 80], [11.0, 80.0], [11], "no slice", None):
        assert patcher.find(80, VIDEO, {"img_slice": misfit} | counted, text=12) is None
        assert len(patcher.layouts.warnings()) == 1


def test_an_unknown_class_with_more_keys_that_it_does_not_count_stays_dense():
    patcher, keys = Patcher("new.Model"), torch.zeros(1, 1, 80, 8)
    call, options = validated_inputs(keys[:, :, :71], keys, keys), {"img_slice": [11, 71]}
    assert patcher.during(lambda: patcher.layouts.find(call, options), VIDEO) == NO_VISUAL_TOKENS


def test_a_length_that_fits_with_text_and_without_is_warned_of():
    patcher, x = Patcher("new.Model"), torch.zeros(1, 16, 8, 8)
    assert patcher.find(64, x, text=47) is None and patcher.layouts.warnings() == []
    assert patcher.find(64, x, text=48) is None and len(patcher.layouts.warnings()) == 1


def test_a_call_that_does_not_fit_is_warned_of_if_the_family_attends_text_there():
    flux, wan = (Patcher(n, patch_size=2) for n in ("flux.model.Flux", "wan.model.WanModel"))
    assert flux.find(30, VIDEO) is wan.find(30, VIDEO) is None
    (warning,) = flux.layouts.warnings()
    assert "changed the tokens of this model (Flux)" in warning
    assert wan.layouts.warnings() == []


def test_a_call_outside_any_pass_is_warned_of_unless_it_must_be_exact():
    layouts = Layouts()
    assert layouts.find(replace(square(71), may_approximate=False), {}) is None
    assert layouts.find(square(71), {"img_slice": [11, 71]}) == Layout(11, 71)
    assert layouts.warnings() == []
    assert layouts.find(square(71), {}) is None
    (warning,) = layouts.warnings()
    assert "text is not protected" in warning


@pytest.mark.parametrize(
    ("name", "queries"), [("ar_model.CausalWanModel", 60), ("model_animate2.WanAnimate2Model", 20)]
)
def test_text_as_long_as_the_cached_keys_stays_dense(name, queries):
    patcher, keys = Patcher(f"wan.{name}", patch_size=(1, 2, 2)), torch.zeros(1, 1, 80, 8)
    find = partial(patcher.layouts.find, validated_inputs(keys[:, :, :queries], keys, keys), {})
    assert patcher.during(find, VIDEO, pose_latents=VIDEO).keys.sparse_tokens == 80
    assert patcher.during(find, VIDEO, pose_latents=VIDEO, text=80) == NO_VISUAL_TOKENS


def test_moss_images_references_are_known_by_their_cache():
    patcher, keys = Patcher("moss_image.model.MOSSImage"), torch.zeros(1, 1, 80, 8)
    find = partial(patcher.layouts.find, validated_inputs(keys[:, :, :74], keys, keys), {})
    layout = patcher.during(find, VIDEO[:, :, 0], ref_kv=torch.zeros(1, 2, 2, 6, 8))
    assert layout == Layout(0, 63, (1, 7, 9), keys=Layout(0, 63, (1, 7, 9), ((74, 80),)))


def test_an_older_hunyuan_puts_its_text_last():
    blocks = [SimpleNamespace(flipped_img_txt=True)]
    patcher = Patcher(
        "hunyuan_video.model.HunyuanVideo", patch_size=[1, 2, 2], double_blocks=blocks
    )
    layout = patcher.find(91, VIDEO, ref_latent=VIDEO[:, :, :1])
    assert layout == Layout(20, 80, (3, 4, 5), ((0, 20),))


def test_h3s_own_table_is_followed():
    """The table has the form of comfy/ldm/minimax/model.py at 03bf566, where video comes last."""
    patcher = Patcher("minimax.model.MiniMaxH3Model", patch_size=(1, 2, 2))
    table = SimpleNamespace(seq_len=80, segments=[(0, 11, "text"), (11, 71, "video"), (71, 80, "")])
    assert patcher.find(80, VIDEO) == Layout(20, 80, (3, 4, 5))
    assert patcher.find(80, VIDEO, {"minimax_h3_layout": table}) == Layout(11, 71, (3, 4, 5))
    assert patcher.find(80, VIDEO, minimax_payload={"layout": table}) == Layout(11, 71, (3, 4, 5))


def test_h3s_references_count_only_where_its_table_is_that_of_the_call():
    patcher = Patcher("minimax.model.MiniMaxH3Model", patch_size=(1, 2, 2))
    kinds = [(0, 11, "text"), (11, 15, "new"), (15, 20, "ref_img"), (20, 80, "video")]
    options = {"minimax_h3_layout": SimpleNamespace(seq_len=80, segments=kinds)}
    assert patcher.find(80, VIDEO, options).references == ((15, 20),)
    assert patcher.find(82, VIDEO, options) == Layout(22, 82, (3, 4, 5))
    assert patcher.find(80, VIDEO[:, :, :2], options) == Layout(40, 80, (2, 4, 5))


def test_a_surprise_makes_the_layout_unknown():
    flux, image = Patcher("flux.model.Flux", patch_size=2), torch.zeros(1, 16, 9, 13)
    assert flux.find(46, image) == Layout(11, 46, (1, 5, 7))
    assert flux.find(45, image) is flux.find(47, image) is None
    assert flux.find(46, "no tensor") is flux.find(46, image, ref_latents=[1]) is None
    assert Patcher("flux.model.Flux").find(46, image) is None
    assert Patcher("modules.diffusionmodules.openaimodel.UNetModel").find(117, image) is None


def test_only_shapes_are_read_and_no_tensor_is_kept():
    patcher, x = Patcher("wan.model.WanModel", patch_size=(1, 2, 2)), VIDEO.to("meta")
    assert patcher.find(60, x) == Layout(0, 60, (3, 4, 5))
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None


def test_a_pass_ends_even_by_an_error_and_the_outer_one_resumes():
    patcher = Patcher("wan.model.WanModel", patch_size=(1, 2, 2))

    def outer():
        with pytest.raises(ZeroDivisionError):
            patcher.during(lambda: 1 / 0, VIDEO[:, :, :1])
        return patcher.layouts.find(square(60), {})

    assert patcher.during(outer, VIDEO) == Layout(0, 60, (3, 4, 5))
    assert patcher.layouts.find(square(60), {}) is None


def test_threads_do_not_share_a_pass():
    patcher, found = Patcher("wan.model.WanModel", patch_size=(1, 2, 2)), {}
    both_inside = threading.Barrier(2, timeout=10)

    def look(frames):
        both_inside.wait()
        found[frames] = patcher.layouts.find(square(60), {}).grid
        both_inside.wait()

    threads = [
        threading.Thread(target=patcher.during, args=(lambda n=n: look(n), VIDEO[:, :, :n]))
        for n in (2, 3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {2: (2, 4, 5), 3: (3, 4, 5)}


def test_installing_replaces_the_earlier_wrapper_on_that_clone_only(families):
    first, earlier, later = families.wan().model, Layouts(), Layouts()
    earlier.install(first)
    second = first.clone()
    later.install(second)
    for model, layouts in [(first, earlier), (second, later)]:
        wrappers = copy.deepcopy(model.get_wrappers("apply_model", "attention_pilot"))
        assert [wrapper.__self__ for wrapper in wrappers] == [layouts]

"""Every model family through ComfyUI's sampler, and the token layouts against what it really does.

The real order is found by experiment. With attention switched off no token sees another, so the
rows of q and k that change along with an input are the tokens made from that input.
"""

import copy
import gc
import math
import threading
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from in_comfyui import (
    SLOT,
    TRANSFORMERS,
    UNETS,
    counts,
)

from attention_pilot.core.choices import Quality
from attention_pilot.core.inputs import validated_inputs
from attention_pilot.core.layout import NO_VISUAL_TOKENS, Layout
from attention_pilot.nodes.families import FAMILIES, read_sequence_layout
from attention_pilot.nodes.hook import read_call
from attention_pilot.nodes.layouts import Layouts
from attention_pilot.nodes.patch import patch
from attention_pilot.session.settings import Settings

pytestmark = pytest.mark.xdist_group("comfyui")
#: The builders in families.py that have no sizes for a GPU.
CPU_ONLY = [
    "aura_flow", "mage_flow", "krea2", "krea2_edit", "omnigen2", "boogu", "ideogram4", "joy_image",
    "lens", "hidream", "pixel_dit", "pid", "wan_dancer", "mochi",
]  # fmt: skip
DENSE = ["cascade_b", "cascade_c", "hidream_o1", "hidream_edit", "hunyuan3d"]


@pytest.fixture
def families(comfy):
    import families

    yield families
    comfy.model_management.unload_all_models()


@dataclass
class Seen:
    q: torch.Tensor
    k: torch.Tensor
    layout: Layout | None


def watch(case, **sampling):
    """The attention calls of one step, each of which is answered with zeros."""
    model, layouts, seen = case.model.clone(), Layouts(), []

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


def made_from(case, calls, part):
    """For each call, the queries and the keys that are made from this view of an input."""
    kept = part.clone()
    part.normal_()
    after = watch(case)
    part.copy_(kept)
    return changed_rows(calls, after)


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


def square(tokens):
    return validated_inputs(*[torch.zeros(1, 1, tokens, 8)] * 3)


@pytest.mark.parametrize("name", [*UNETS, *TRANSFORMERS, *CPU_ONLY, "causal_wan"])
def test_exact_matches_the_unpatched_model(families, name):
    case, reports = getattr(families, name)(), []
    sampling = {"steps": 2, "cfg": 2.0 if case.batches else 1.0}
    model = patch(case.model, Settings("PyTorch", "exact"), on_report=reports.append)
    stock, patched = case.sample(**sampling), case.sample(model, **sampling)
    torch.testing.assert_close(patched, stock, atol=1e-4, rtol=1e-4)
    assert counts(reports[0]) == {"PyTorch": len(watch(case, **sampling))}

    # The comparison means something only if attention has a say in the result.
    def mute(func, *args, **kwargs):
        return torch.zeros_like(func(*args, **kwargs))

    model.model_options["transformer_options"][SLOT] = mute
    assert not torch.allclose(case.sample(model, **sampling), stock, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", [*TRANSFORMERS, *CPU_ONLY])
def test_the_layout_is_the_models_real_order(families, name):
    case = getattr(families, name)()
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

    for other in [case.text, *case.references, *([] if case.audio is None else [case.audio])]:
        found = made_from(case, calls, other)
        assert any(keys for _, keys in found)
        for layout, (queries, keys) in zip(layouts, found, strict=True):
            assert not any(layout.start <= row < layout.stop for row in queries + keys)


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


def test_causal_wan_is_unknown_apart_from_its_cross_attention(families):
    calls = watch(families.causal_wan())
    assert {call.layout for call in calls[::2]} == {None}
    assert {call.layout for call in calls[1::2]} == {NO_VISUAL_TOKENS}


@pytest.mark.parametrize("name", DENSE)
def test_a_model_with_no_run_of_visual_tokens_stays_dense(families, name):
    calls = watch(getattr(families, name)(), steps=2)
    assert {call.layout for call in calls} == {NO_VISUAL_TOKENS}
    if name.startswith(("cascade", "hidream_o1")):
        assert all(call.q.shape[2] < call.k.shape[2] for call in calls)


def test_weighted_ltx_guides_stay_dense(families):
    """The model then makes one call for the video's queries and another for the guides'."""
    case = families.ltx_video_guides()
    case.extras["guide_attention_entries"] = [{"pre_filter_count": 40, "strength": 0.5}]
    calls = watch(case)
    assert [(call.q.shape[2], call.k.shape[2]) for call in calls[:2]] == [(60, 90), (30, 90)]
    assert {call.layout for call in calls} == {NO_VISUAL_TOKENS}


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


def test_a_subclass_is_an_unknown_family(families):
    case = families.wan()
    model = case.model.model.diffusion_model
    model.__class__ = type("WanModel", (type(model),), {})
    assert {call.layout for call in watch(case)} == {None}


def test_a_compiled_model_is_recognised(families):
    case = families.wan()
    model, inputs = case.model.model.diffusion_model, {"x": case.latent}
    assert read_sequence_layout(torch.compile(model, backend="eager"), inputs).grid == (3, 4, 5)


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
    }  # fmt: skip
    assert {name for name in FAMILIES if not exists(name)} <= later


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


def test_pan2_puts_its_text_last():
    patcher = Patcher("pan2.model.PAN2", patch_size=(1, 2, 2))
    assert patcher.find(71, VIDEO) == Layout(0, 60, (3, 4, 5))
    assert patcher.find(11, VIDEO) == NO_VISUAL_TOKENS


@pytest.mark.parametrize("name", ["ar_model.CausalWanModel", "model_animate2.WanAnimate2Model"])
def test_cached_video_keys_are_not_taken_for_text(name):
    patcher, keys = Patcher(f"wan.{name}", patch_size=(1, 2, 2)), torch.zeros(1, 1, 120, 8)
    call = validated_inputs(keys[:, :, :60], keys, keys)
    assert patcher.during(lambda: patcher.layouts.find(call, {}), VIDEO) is None
    assert (
        patcher.during(lambda: patcher.layouts.find(call, {}), VIDEO, text=120) == NO_VISUAL_TOKENS
    )


def test_an_older_hunyuan_puts_its_text_last():
    blocks = [SimpleNamespace(flipped_img_txt=True)]
    patcher = Patcher(
        "hunyuan_video.model.HunyuanVideo", patch_size=[1, 2, 2], double_blocks=blocks
    )
    assert patcher.find(91, VIDEO, ref_latent=VIDEO[:, :, :1]) == Layout(20, 80, (3, 4, 5))


def test_h3s_own_table_is_followed():
    patcher = Patcher("minimax.model.MiniMaxH3Model", patch_size=(1, 2, 2))
    table = SimpleNamespace(seq_len=80, segments=[(0, 11, "text"), (11, 71, "video"), (71, 80, "")])
    assert patcher.find(80, VIDEO) == Layout(20, 80, (3, 4, 5))
    assert patcher.find(80, VIDEO, {"minimax_h3_layout": table}) == Layout(11, 71, (3, 4, 5))
    assert patcher.find(80, VIDEO, minimax_payload={"layout": table}) == Layout(11, 71, (3, 4, 5))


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

"""The nodes for FlashVSR's packs, WanVideoWrapper and Raylight, on doubles of those."""

import contextlib
import copy
import functools
import gc
import queue
import runpy
import sys
from types import SimpleNamespace

import host_doubles
import pytest
import torch
import torch.nn.functional as F
from host_doubles import FlashVSRPipeline, RayActor, WrapperWanModel, wrapper_sampler
from in_comfyui import counts, timed_as
from oracle import distance, qkv
from pack_plugin import ROOT

import attention_pilot as ap
from attention_pilot.integrations import flash_vsr
from attention_pilot.integrations.wan_video_tokens import video_layout
from attention_pilot.report.records import HOST

pytestmark = pytest.mark.xdist_group("comfyui")
SPARSE = {"backend": "PyTorch", "quality": "balanced", "density": 0.3, "min_tokens": 0}
EXACT = {"backend": "PyTorch", "quality": "exact"}
#: Four steps at a shift of 8.
SCHEDULE = (1000, 960, 889, 727)


@pytest.fixture
def reports(comfy, fresh, monkeypatch):
    """What the nodes send to the page."""
    from attention_pilot.nodes.hosts import schema

    sent = queue.Queue()
    monkeypatch.setattr(schema, "reporter", lambda *_: sent.put)
    return sent


def only(reports):
    report = reports.get(timeout=60)
    assert reports.empty()
    return report


@pytest.fixture
def upscaler(reports):
    from attention_pilot.nodes.hosts.flash_vsr import FlashVSRPipeline as Node

    return lambda pipeline: Node.execute(pipeline, "Auto", "exact")[0]


@pytest.mark.parametrize("block_k", [64, 128])
@pytest.mark.parametrize("in_parts", [False, True])
def test_flashvsr_gets_its_own_mask_over_its_cache(
    upscaler, reports, monkeypatch, block_k, in_parts
):
    if in_parts:
        monkeypatch.setattr(flash_vsr, "_PART_BYTES", 1024)
    pipeline = FlashVSRPipeline(block_k)
    expected = pipeline()
    monkeypatch.setattr(host_doubles, "sdpa", None)  # its own kernel is not needed
    assert distance(upscaler(pipeline)(), expected) < 1e-5
    report = only(reports)
    assert counts(report) == {"PyTorch chunked with a block mask": 12 if in_parts else 6}
    assert report["sparse_steps"] == [0, 1, 2] and report["time"] is None


def test_flashvsrs_pipeline_is_patched_only_on_this_wire_and_keeps_its_state(upscaler, reports):
    pipeline = FlashVSRPipeline(64)
    piloted, *settings = upscaler((upscaler(pipeline), True, "tiny"))
    assert isinstance(piloted, FlashVSRPipeline) and settings == [True, "tiny"]
    piloted()
    pipeline()
    assert only(reports)["finished"] and pipeline.calls == piloted.calls == 2
    assert not any("forward" in vars(module) for module in pipeline.modules())


@pytest.mark.parametrize("change", ["forward", "blocks"])
def test_what_flashvsr_is_not_known_to_do_stays_with_it(upscaler, reports, change):
    pipeline = FlashVSRPipeline(32 if change == "blocks" else 64)
    piloted, module = upscaler(pipeline), pipeline.dit.blocks[1].self_attn.attn
    if change == "forward":
        module.forward = lambda q, k, v, attention_mask=None: -q
    assert torch.equal(piloted(), pipeline())
    assert "not one that Attention Pilot knows" in only(reports)["summary"]


@pytest.fixture
def wrapper(comfy):
    model = torch.nn.Module()
    model.diffusion_model, cpu = WrapperWanModel(), torch.device("cpu")
    return comfy.model_patcher.ModelPatcher(model, cpu, cpu)


@pytest.fixture
def wan_video(reports):
    from attention_pilot.nodes.hosts.wan_video_wrapper import WanVideo

    return lambda model, **settings: WanVideo.execute(model, **settings)[0]


def test_the_wrappers_exact_run_equals_its_own_and_the_other_branch_is_untouched(
    wrapper, wan_video, reports
):
    expected, patched = wrapper_sampler(wrapper, SCHEDULE), wan_video(wrapper, **EXACT)
    assert distance(wrapper_sampler(patched, SCHEDULE), expected) < 1e-5
    assert torch.equal(wrapper_sampler(wrapper, SCHEDULE), expected)
    report = only(reports)
    assert counts(report) == {"PyTorch": 16} and report["finished"] and report["steps"] == 4
    assert report["time"]["baseline"] == "WanVideoWrapper's own attention"
    del patched
    gc.collect()
    assert not wrapper.model.diffusion_model._forward_pre_hooks


@pytest.mark.parametrize(
    ("timesteps", "sparse"),
    [(SCHEDULE, [1, 2, 3]), (SCHEDULE[:2], [1]), (SCHEDULE[2:], [0, 1]), ((1000, 990, 980), [])],
    ids=["whole", "first half", "second half", "the start of a long one"],
)
def test_the_wrappers_window_follows_the_schedule(wrapper, wan_video, reports, timesteps, sparse):
    wrapper_sampler(wan_video(wrapper, **SPARSE, dense_layers="-1"), timesteps)
    report = only(reports)
    cells = [(x["step"], x["layer"]) for x in report["cells"] if x["density"] < 1]
    assert cells == [(step, 0) for step in sparse]


def test_the_wrappers_chained_samplers_are_sparse_where_one_is(wrapper, wan_video, reports):
    def sparse(timesteps):
        wrapper_sampler(wan_video(wrapper, **SPARSE, sparse_end=0.8), timesteps, passes=1)
        return [timesteps[step] for step in only(reports)["sparse_steps"]]

    whole = (1000, 965, 926, 882, 833, 769, 682, 556)
    assert sparse(whole) == sparse(whole[:3]) + sparse(whole[3:]) == [965, 926, 882, 833, 769, 682]


@pytest.mark.parametrize("passes", [(2, 1), (1, 1), (2,)])
def test_each_of_the_wrappers_runs_reports_once(wrapper, wan_video, reports, passes):
    patched = wan_video(wrapper, **EXACT)
    for _ in range(2):
        wrapper_sampler(patched, SCHEDULE[: len(passes)], passes)
        report = only(reports)
        assert counts(report) == {"PyTorch": 2 * sum(passes)} and report["finished"]


def test_a_cancelled_run_of_the_wrapper_reports_that_it_did_not_finish(wrapper, wan_video, reports):
    with pytest.raises(ZeroDivisionError):
        wrapper_sampler(wan_video(wrapper, **EXACT), SCHEDULE, after_step=lambda: 1 / 0)
    gc.collect()
    assert not only(reports)["finished"]
    assert not any("forward" in vars(module) for module in wrapper.model.modules())


FRAME = torch.ones(64, 1, 8, 16)


@pytest.mark.parametrize(
    ("inputs", "frames"),
    [
        ({}, (0, 4)),
        ({"fun_ref": FRAME.transpose(0, 1), "phantom_ref": FRAME}, (1, 5)),
        ({"vace_data": [{}]}, (1, 4)),
        ({"num_memory_frames": 2}, (2, 4)),
        ({"camera_embed": FRAME}, (0, 2)),
        ({"humo_audio": FRAME, "y": [torch.cat([FRAME, 0 * FRAME, 0 * FRAME, FRAME], 1)]}, (0, 3)),
    ],
    ids=["plain", "Fun and Phantom", "VACE", "StoryMem", "ReCamMaster", "HuMo"],
)
def test_the_wrappers_references_stay_exact_while_its_video_is_sparse(
    wrapper, wan_video, inputs, frames
):
    seen, made = [], slice(*(128 * frame for frame in frames))
    first = wrapper.model.diffusion_model.blocks[0].self_attn.o
    first.register_forward_hook(lambda module, args, out: seen.append(out[0]))
    for model in (wrapper, wan_video(wrapper, **SPARSE)):
        wrapper_sampler(model, [500], passes=1, inputs=inputs)
    differs = (seen[0] - seen[1]).abs().amax(1) > 1e-5
    assert differs.nonzero()[:, 0].tolist() == [*range(len(differs))][made]


DURING = {"ref_start_percent": 0, "ref_end_percent": 1, "start_percent": 0, "end_percent": 1}
POSES = {"pose_latent": torch.ones(20, 4, 4, 8), "pose_start_percent": 0, "pose_end_percent": 0.4}


@pytest.mark.parametrize(
    ("inputs", "made", "references"),
    [
        ({"seq_len": 140}, (0, 128), ()),
        ({"fun_ref": FRAME.transpose(0, 1), "phantom_ref": FRAME}, (32, 160),
         ((0, 32), (160, 192))),
        ({"vace_data": [{}]}, (32, 128), ((0, 32),)),
        ({"camera_embed": FRAME}, (0, 64), ((64, 128),)),
        ({"attn_cond": FRAME[None], "sdancer_input": DURING}, (0, 128), ((128, 224),)),
        ({"scail_input": DURING | POSES | {"ref_latent_pos": FRAME}}, (32, 160),
         ((0, 32), (160, 192))),
        ({"scail_input": DURING | POSES, "current_step_percentage": 0.5}, (0, 128), ()),
        ({"s2v_ref_latent": FRAME[None], "s2v_ref_motion": FRAME[None], "seq_len": 140}, (0, 128),
         ((128, 160), (172, 172 + 32 + 8 + 8))),
    ],
)  # fmt: skip
def test_the_wrappers_references_are_named_and_its_padding_is_not(inputs, made, references):
    model = SimpleNamespace(patch_size=(1, 2, 2), ref_conv=True)
    layout = video_layout(model, {"x": [torch.ones(16, 4, 8, 16)], **inputs})
    assert layout == ap.Layout(*made, references=references)


def test_the_wrapper_under_fullgraph_runs_unchanged_and_is_told_the_cure(
    wrapper, wan_video, caplog
):
    wrapper.model.pipeline = {"compile_args": {"fullgraph": True}}
    assert wan_video(wrapper, **SPARSE) is wrapper and "Turn fullgraph off" in caplog.text


def test_a_cancel_within_the_wrappers_pass_does_not_reach_the_next_run(wrapper, wan_video):
    def cancel(*_):
        raise KeyboardInterrupt

    expected, patched = wrapper_sampler(wrapper, SCHEDULE), wan_video(wrapper, **SPARSE)
    block = wrapper.model.diffusion_model.blocks[0]
    with block.self_attn.o.register_forward_hook(cancel), pytest.raises(KeyboardInterrupt):
        wrapper_sampler(patched, SCHEDULE[2:])
    assert torch.equal(wrapper_sampler(wrapper, SCHEDULE), expected)


@pytest.mark.parametrize("owner", ["module", "class", "file"])
def test_another_packs_self_attention_in_the_wrapper_is_kept(
    wrapper, wan_video, reports, monkeypatch, owner
):
    def attention(q, k, v, *_, **__):
        return -v

    attention.__module__ = "another_pack.nodes"
    patched = wan_video(wrapper, **SPARSE)
    if owner == "file":
        monkeypatch.setattr(host_doubles, "attention", attention)
    elif owner == "class":
        monkeypatch.setattr(host_doubles.WanSelfAttention, "forward", lambda *x: x[3].flatten(2))
    for block in wrapper.model.diffusion_model.blocks if owner == "module" else ():
        block.self_attn.forward = lambda *x: x[2].flatten(2)
    assert torch.equal(wrapper_sampler(patched, SCHEDULE), wrapper_sampler(wrapper, SCHEDULE))
    (warning,) = only(reports)["warnings"]
    assert "stood aside" in warning


@pytest.mark.parametrize(
    "extras", [{"onetoall_ref": 1.0}, {"attention_mode_override": "sageattn_ultravico"}]
)
def test_what_is_more_than_attention_stays_with_the_wrapper(wrapper, wan_video, reports, extras):
    out = wrapper_sampler(wan_video(wrapper, **SPARSE), SCHEDULE, **extras)
    assert torch.equal(out, wrapper_sampler(wrapper, SCHEDULE, **extras))
    assert "more than plain attention" in only(reports)["summary"]


def test_the_wrappers_own_mode_runs_where_it_is_faster(wrapper, wan_video, reports, monkeypatch):
    timed_as(monkeypatch, {HOST: 0.1, "PyTorch": 0.5})
    wrapper_sampler(wan_video(wrapper, backend="Auto", quality="high"), SCHEDULE)
    assert counts(only(reports)) == {"WanVideoWrapper's own attention": 16}


@pytest.fixture
def raylight(reports, monkeypatch):
    from attention_pilot.nodes.hosts.raylight import Raylight

    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(get=lambda result: result))
    return lambda actors, **settings: Raylight.execute(actors, **settings)[0]


def sample_on(actors):
    (latent, _), *_ = [actor.common_ksampler.remote() for actor in actors["workers"]]
    return latent


def test_raylights_workers_are_patched_for_a_run_and_report_as_one(wan, sample, raylight, reports):
    actors = {"workers": [RayActor(wan.clone(), sample) for _ in range(2)]}
    expected, piloted = sample_on(actors), raylight(actors, **SPARSE | {"min_tokens": 384})
    assert distance(sample_on(piloted), expected) > 1e-4
    report = only(reports)
    assert counts(report) == {"PyTorch chunked at 30% density": 24, "PyTorch": 36}
    assert report["ranks"] == 2 and report["error"]["checked_calls"] == 24
    assert len(report["cells"]) == 15 and "at 30% density x24" in report["summary"]
    assert torch.equal(sample_on(actors), expected) and reports.empty()
    assert copy.copy(piloted["workers"][0]) is actors["workers"][0]  # as it would be pickled


def test_raylights_ring_is_declined_with_the_reason(wan, sample, raylight, caplog):
    actors = {"workers": [RayActor(wan, sample, ring_degree=2)]}
    assert raylight(actors, **SPARSE) == actors and "log-sum-exp" in caplog.text


@pytest.mark.parametrize("host", ["FlashVSR", "WanVideoWrapper", "Raylight"])
def test_a_pack_that_has_changed_is_named_and_runs_unchanged(
    upscaler, wan_video, raylight, wrapper, caplog, host
):
    wrapper.model.diffusion_model.blocks[0].self_attn = torch.nn.Identity()
    given, node, commit = {
        "FlashVSR": ((SimpleNamespace(dit=None), True), upscaler, "9bd91d0"),
        "WanVideoWrapper": (wrapper, lambda x: wan_video(x, **EXACT), "088128b"),
        "Raylight": ({"workers": [object()]}, lambda x: raylight(x, **EXACT), "35344ab"),
    }[host]
    assert node(given) is given and f"This {host}" in caplog.text and commit in caplog.text


def test_the_docs_example_of_a_host_runs_on_the_public_names(tmp_path):
    class Model:
        device, kernel = torch.device("cpu"), staticmethod(F.scaled_dot_product_attention)
        blocks = tuple(SimpleNamespace(attention=torch.nn.Module()) for _ in range(2))

        def __call__(self, step):
            for block in self.blocks:
                assert distance(block.attention(*inputs), self.kernel(*inputs)) < 1e-5

    text = (ROOT / "docs" / "hosts.md").read_text("utf-8").partition("## Adding a host")[2]
    (file := tmp_path / "host.py").write_text(text.split("```")[1].removeprefix("python"), "utf-8")
    public = SimpleNamespace(**{name: getattr(ap, name) for name in ap.__all__})
    names = {"ap": public, "ExitStack": contextlib.ExitStack, "partial": functools.partial}
    render, inputs = runpy.run_path(str(file), names)["render"], qkv()
    assert sum(counts(render(Model(), 3)).values()) == 6
    with pytest.raises(ap.UnknownSeam, match="no blocks"):
        render(object(), 3)

"""Fixtures and helpers for the tests that run the node inside ComfyUI's own code."""

import json
import logging

import pytest
import torch
from stand_ins import sage

from attention_pilot.backend_loader import loader
from attention_pilot.backend_loader.backends.sage import Sage
from attention_pilot.backend_loader.registry import BACKENDS
from attention_pilot.budget.attend import attend
from attention_pilot.budget.guard import Request
from attention_pilot.budget.state import LayerState
from attention_pilot.core.choices import Quality
from attention_pilot.core.device import describe
from attention_pilot.core.problem import Kind, Problem
from attention_pilot.dispatch import timings
from attention_pilot.dispatch.context import DispatchContext, Host
from attention_pilot.dispatch.health import BackendHealth
from attention_pilot.nodes.patch import patch
from attention_pilot.session.settings import Settings

SLOT = "optimized_attention_override"
#: The builders in families.py.
UNETS = ["sd15", "sdxl"]
TRANSFORMERS = [
    "sd3", "flux", "flux_kontext", "flux_style_patch", "flux2", "chroma", "qwen_image",
    "qwen_image_edit", "lumina2", "z_image", "z_image_omni", "wan", "wan_i2v", "wan22_5b",
    "wan_fun_reference", "wan_phantom", "wan_vace", "wan_camera", "wan_animate", "wan_s2v",
    "wan_humo", "wan_scail", "hunyuan_video", "hunyuan_video_reference",
    "hunyuan_video_guiding_frame", "hunyuan_video_15", "ltx_video", "ltx_video_guides", "ltx2",
    "minimax_h3", "minimax_h3_references", "kandinsky5", "kandinsky5_start_image",
    "kandinsky5_image", "cosmos", "cosmos_predict2", "cogvideox",
]  # fmt: skip


def options_of(model):
    return model.model_options["transformer_options"]


def counts(report):
    return {each["backend"]: each["count"] for each in report["calls"]}


def timed_as(monkeypatch, seconds):
    """Each call takes this long, by title. `seconds` may be a function of the call and the host."""

    def rates(context, call, host, *_):
        given = seconds(call, host) if callable(seconds) else seconds
        return {x: given[x.title] / call.work for x in (Host, *BACKENDS) if x.title in given}

    monkeypatch.setattr(timings, "rates", rates)


def attended(call, choice, host, report, quality="fast"):
    """As a session has it computed: the output, or None for the host, and the outcome."""
    context = DispatchContext(choice, report, BackendHealth(), {})
    request = Request(context, Quality(quality), LayerState(), host)
    result = attend(call, request, may_plan=False)
    report.count(outcome := result.settle(request))
    return result.out, outcome


def with_override(model, override):
    model = model.clone()
    model.model_options["transformer_options"][SLOT] = override
    return model


def require(backend, device):
    """Skip if the dropdown's choice is not installed. One that is broken fails the test."""
    found = [
        loader.load(kind, describe(device)) for kind in BACKENDS if kind.choice.value == backend
    ]
    absent = (Kind.MISSING, Kind.NO_KERNEL)
    if found and all(isinstance(each, Problem) and each.kind in absent for each in found):
        pytest.skip(f"{backend}: {found[-1]}")


@pytest.fixture(scope="module")
def wan(comfy):
    import weightless

    return weightless.wan(heads=2, layers=3, head_dim=32)


@pytest.fixture
def node(comfy, wan):
    from attention_pilot.nodes.attention_pilot import AttentionPilot

    def node(model=wan, backend="PyTorch", quality="balanced", **advanced):
        return AttentionPilot.execute(model, backend, quality, **advanced)[0]

    return node


@pytest.fixture
def sample(comfy, caplog):
    """Samples 384 tokens, and returns the latent and the run's summary."""
    import weightless

    caplog.set_level(logging.INFO, "attention_pilot")

    @torch.inference_mode()
    def sample(model, steps=5, sampler="euler", cfg=1.0, **options):
        latent, text = weightless.latent(9, 128, 256), weightless.conditioning(20)
        caplog.clear()
        out = comfy.sample.sample(
            model, comfy.sample.prepare_noise(latent, 0), steps, cfg, sampler, "simple",
            text, weightless.conditioning(23), latent, disable_pbar=True, **options,
        )  # fmt: skip
        lines = [
            line
            for line in "\n".join(caplog.messages).splitlines()
            if line.startswith("Attention Pilot (")
        ]
        assert len(lines) <= 1
        return out, "".join(lines)

    return sample


@pytest.fixture
def stock(comfy):
    """What ComfyUI hands an override as `func`."""
    return comfy.ldm.modules.attention.attention_pytorch.__wrapped__


@pytest.fixture
def render(wan, sample, fresh):
    """Five steps of three layers. Returns the latent and the run's report."""

    def render(*choices, method=None, sampling=None, model=wan, **advanced):
        reports = []
        out, line = sample(
            patch(model, Settings(*choices, **advanced), method, reports.append), **sampling or {}
        )
        (report,) = json.loads(json.dumps(reports, allow_nan=False))
        assert report["summary"] == line
        return out, report

    return render


@pytest.fixture
def flaky(pretend, site, monkeypatch):
    """A Sage, taking float32, that spoils its results on the calls that `when` picks by number."""
    pretend("sm89", triton=False)
    timed_as(monkeypatch, {})
    monkeypatch.setattr(Sage, "not_supported_reasons", lambda self, call: iter(()))

    def flaky(when, statement="out[0, 0, 3, 1] = torch.nan"):
        body = f"""n = core.calls = getattr(core, "calls", 0) + 1
    out = attend(q, k, v, sm_scale, is_causal)
    if {when}:
        {statement}
    return out"""
        site.add("sageattention", sage(body))

    return flaky

"""Fallbacks on a pretended RTX 4090, whose bundled kernel is Triton's interpreter."""

import logging
from dataclasses import replace

import pytest
import torch
from in_comfyui import attended
from oracle import error, exact, qkv, random_blocks
from stand_ins import KITCHEN, gpu, sage, sparge

import attention_pilot as ap
from attention_pilot.backend_loader import loader
from attention_pilot.backend_loader.backends.bundled import BUNDLED, Bundled, Triton
from attention_pilot.backend_loader.backends.pytorch import Fused
from attention_pilot.core.choices import Choice, Quality
from attention_pilot.core.inputs import validated_inputs
from attention_pilot.core.problem import Kind, Problem
from attention_pilot.dispatch.context import Host
from attention_pilot.dispatch.priority import priority_list
from attention_pilot.kernels.engines.sm90 import Sm90Engine

Q, K, V = qkv(128, 256, heads=1, dtype=torch.float16)


@pytest.fixture
def report(pretend):
    pretend("sm89")
    return ap.Report()


def without_triton(monkeypatch):
    monkeypatch.setattr(Bundled, "installed", classmethod(lambda cls: False))


def run(report, backend, quality="balanced", **options):
    out = ap.attention(Q, K, V, backend=backend, quality=quality, report=report, **options)
    assert error(out, exact(Q, K, V, **options)) < 0.02


def with_host(call, choice, report):
    host = Host("slow", lambda call: exact(call.q, call.k, call.v), is_exact=False)
    return attended(call, choice, host, report)[0]


def reasons(report):
    return {str(fallback): count for fallback, count in report.fallbacks.items()}


def test_the_chosen_backend_runs(report, site):
    site.add("spas_sage_attn", sparge("fork", [89], (128, 64)))
    run(report, "sparge")
    assert report.summary() == "Sparge x1. No fallbacks. Estimated error 0.000, worst call 0.000."


def test_sparge_falls_to_triton(report):
    run(report, "sparge")
    assert report.calls == {"Triton-sparse 8-bit": 1}
    assert reasons(report) == {"Sparge: not installed": 1}


def test_then_to_the_best_dense_backend_with_one_message_each(report, monkeypatch, caplog):
    without_triton(monkeypatch)
    for _ in range(50):
        run(report, "sparge")
    assert report.calls == {"PyTorch": 50}
    assert reasons(report) == {"Sparge: not installed": 50, "Triton-sparse: not installed": 50}
    first, second = (r.getMessage() for r in caplog.records if r.levelno == logging.WARNING)
    assert "Sparge: not installed. PyTorch runs instead. Fix: " in first
    assert second.endswith("install.py --install")


def test_then_to_the_host(report, monkeypatch):
    without_triton(monkeypatch)
    monkeypatch.setattr(Fused, "run", lambda self, call: 1 / 0)
    assert with_host(validated_inputs(Q, K, V), Choice.SPARGE, report) is None
    assert report.calls == {"ComfyUI's own function": 1}
    assert "PyTorch: raised ZeroDivisionError: division by zero" in reasons(report)


@pytest.mark.parametrize("backend", ["Sage", "Flash", "Kitchen"])
def test_every_choice_falls_back(report, backend):
    run(report, backend)
    assert reasons(report) == {f"{backend}: not installed": 1}


def test_flash_points_to_the_version_that_needs_no_compiler(report):
    run(report, "flash")
    assert next(iter(report.fallbacks)).remedy.endswith("--install")


def test_eligibility_is_decided_per_call(report, site):
    site.add("sageattention", sage())
    run(report, "sage")
    run(report, "sage", mask=torch.arange(256) < 128)
    run(report, "sage", quality="exact")
    run(report, "sage", scale=0.05)
    assert report.calls == {"Sage 2": 2, "PyTorch": 2}
    assert reasons(report) == {
        "Sage: cannot apply a mask": 1,
        "Sage: quantises, and the call must be exact": 1,
    }


def test_head_dims_beyond_a_kernel_cost_one_message_each_and_a_count(report, site, caplog):
    site.add("sageattention", sage())
    for dim in (40, 64, 80, 96, 120, 128, 160, *[256] * 1000):
        q, k, v = qkv(8, 8, dim, dtype=torch.float16)
        out = ap.attention(q, k, v, backend="sage", quality="balanced", report=report)
        assert error(out, exact(q, k, v)) < 0.001
    assert report.calls == {"Sage 2": 6, "PyTorch": 1001}
    assert "Sage: has no kernel for head dim 256 x1000" in report.summary()
    assert sum(record.levelno == logging.WARNING for record in caplog.records) == 2


@pytest.mark.parametrize(
    ("switch", "reason"),
    [
        ("sol_attn_is_available", "has no sparse kernel switched on"),
        ("int8_attention_is_available", "its compiled kernels did not load"),
    ],
)
def test_a_kitchen_whose_kernels_are_off_gives_way_to_triton(report, site, switch, reason):
    site.add("comfy_kitchen", f"{KITCHEN}\n{switch} = lambda *_: False")
    call = validated_inputs(K, K, V, quality=Quality.FAST)
    with_host(replace(call, pattern=ap.patterns.TopK(0.5), binding=False), Choice.KITCHEN, report)
    assert report.calls == {"Triton-sparse 8-bit at 50% density": 1}
    assert reason in report.summary()


def test_a_kernel_that_fits_in_no_setting_gives_way(report, monkeypatch):
    import triton

    from attention_pilot.kernels.ops import attention

    stages = []

    def too_large(work, configs, *_):
        stages.append(configs.int8[64].stages)
        raise triton.OutOfResources(67_584, 65_536, "shared memory")

    monkeypatch.setattr(attention, "attend", too_large)
    for _ in range(2):
        run(report, "triton-sparse")
    assert stages == [3, 2, 1] and report.calls == {"PyTorch": 2}
    assert "Triton-sparse: raised OutOfResources" in report.summary()
    assert loader.load(Triton, gpu("sm89")).engine.configs.int8[64].stages == 3


@pytest.mark.parametrize(
    ("exception", "tries", "reason"),
    [
        ("TypeError('bad keyword')", 1, "raised TypeError: bad keyword"),
        ("torch.OutOfMemoryError()", 3, "ran out of memory"),
    ],
)
def test_a_backend_that_raises(report, site, exception, tries, reason):
    site.add(
        "sageattention", sage(f"core.tries = getattr(core, 'tries', 0) + 1; raise {exception}")
    )
    for _ in range(3):
        run(report, "sage")
    assert __import__("sageattention").core.tries == tries
    assert reasons(report) == {f"Sage: {reason}": 3}


def test_a_pattern_survives_the_loss_of_every_kernel(report, monkeypatch):
    without_triton(monkeypatch)
    blocks = random_blocks(Q, K) | torch.tensor([True, False])
    out = ap.block_sparse_attention(Q, K, V, blocks, backend="sage", report=report)
    assert error(out, exact(Q, K, V, blocks=blocks)) < 0.001
    assert report.calls == {"PyTorch chunked with a block mask": 1}


def test_a_mere_density_gives_way_to_dense(report, monkeypatch):
    without_triton(monkeypatch)
    call = replace(validated_inputs(Q, K, V), pattern=ap.patterns.TopK(0.5), binding=False)
    assert error(with_host(call, Choice.AUTO, report), exact(Q, K, V)) < 0.001
    assert report.calls == {"PyTorch": 1}
    assert "density: no backend here can skip blocks in such a call" in reasons(report)


def test_the_triton_kernel_stands_in_for_the_hopper_one(report, pretend):
    pretend("sm90")
    run(report, "triton-sparse", causal=True)
    assert report.summary().startswith("Triton-sparse 8-bit x1. No fallbacks.")
    loader._loaded[BUNDLED[Sm90Engine], gpu("sm90")] = Problem(Kind.BROKEN, "no NVRTC")
    run(report, "triton-sparse")
    assert reasons(report) == {"Triton-sparse (Hopper): installed but broken (no NVRTC)": 1}


@pytest.mark.parametrize("arch", ["sm75", "sm86", "sm90", "sm100", "sm120", "gfx1100"])
@pytest.mark.parametrize("sparse", [False, True])
def test_auto_offers_an_exact_call_to_nothing_that_quantises(arch, sparse):
    offered = priority_list(Choice.AUTO, gpu(arch), sparse, True, True, False)
    assert offered[-1].title == "PyTorch chunked"
    assert not any(backend.always_quantises for backend in offered)


def test_float32_blocks_stay_float32_at_exact(report):
    q, k, v = qkv(128, 256, heads=1)
    blocks = torch.tensor([[[[True, False]]]])
    out = ap.block_sparse_attention(q, k, v, blocks, backend="triton-sparse", report=report)
    assert error(out, exact(q, k, v, blocks=blocks)) < 1e-5
    assert "would round float32 to 16 bits" in report.summary()

"""What an RTX card runs: the CUDA engine, here in its emulator, and Triton behind it."""

import os
from types import SimpleNamespace

import pytest
import torch
from oracle import error, exact, qkv, random_blocks
from stand_ins import gpu

import attention_pilot as ap
from attention_pilot.backend_loader import loader
from attention_pilot.backend_loader.backends.bundled import BUNDLED
from attention_pilot.benchmarks import contenders, summary
from attention_pilot.benchmarks.suites import Table
from attention_pilot.benchmarks.timing import Result
from attention_pilot.core import device
from attention_pilot.core.problem import Kind, Problem
from attention_pilot.kernels.engines import ENGINES, Sm80Engine, Sm90Engine, TritonEngine, cuda

Q, K, V = qkv(128, 256, heads=1, dtype=torch.float16)
RTX = "Triton-sparse (RTX) 8-bit"


@pytest.fixture
def report(pretend):
    pretend("sm89", emulated=True)
    return ap.Report()


def run(report, quality="high", **options):
    out = ap.attention(Q, K, V, backend="triton-sparse", quality=quality, report=report, **options)
    assert error(out, exact(Q, K, V, **options)) < 0.02


@pytest.mark.parametrize(
    ("arch", "first"),
    [
        *((f"sm{sm}", Sm80Engine) for sm in (80, 86, 87, 89, 120, 121)),
        ("sm90", Sm90Engine),
        ("sm100", TritonEngine),
        ("gfx1100", TritonEngine),
    ],
)
def test_the_first_engine_of_each_gpu(arch, first):
    usable = [engine for engine in ENGINES if engine.supports(gpu(arch))]
    assert usable[0] is first and usable[-1] is TritonEngine


@pytest.mark.parametrize(
    ("options", "ran"),
    [
        ({}, RTX),
        ({"mask": torch.arange(256) < 200}, RTX),
        ({"quality": "exact"}, "Triton-sparse 16-bit"),
        ({"causal": True}, "Triton-sparse 8-bit"),
        ({"mask": torch.ones(128, 256, dtype=torch.bool).tril()}, "Triton-sparse 16-bit"),
    ],
)
def test_triton_takes_what_the_cuda_engine_does_not(report, options, ran):
    run(report, **options)
    assert report.calls == {ran: 1} and not report.fallbacks


@pytest.mark.parametrize("block_size", [(64, 64), (128, 64), (64, 128), (128, 128)])
def test_it_takes_blocks_of_64_and_128(report, block_size):
    blocks = random_blocks(Q, K, block_size)
    blocks[..., 0] = True
    options = {"backend": "triton-sparse", "quality": "high", "report": report}
    out = ap.block_sparse_attention(Q, K, V, blocks, block_size=block_size, **options)
    assert error(out, exact(Q, K, V, blocks=blocks, block_size=block_size)) < 0.02
    assert list(report.calls) == [f"{RTX} with a block mask"]


def test_triton_takes_over_if_the_kernel_does_not_load(report, monkeypatch):
    def load(*_):
        raise OSError("libnvrtc.so.13: cannot open shared object file")

    monkeypatch.setattr(cuda, "load", load)
    run(report)
    assert report.calls == {"Triton-sparse 8-bit": 1}
    assert "Triton-sparse (RTX): raised OSError: libnvrtc" in report.summary()


def test_auto_times_only_the_first_engine_that_takes_a_call(report, caplog):
    with caplog.at_level("INFO", "attention_pilot"):
        ap.attention(Q, K, V, quality="high", report=report)
    (line,) = [line for line in caplog.messages if " timing " in line]
    assert line.count("Triton-sparse") == line.count("Triton-sparse (RTX)") == 1


@pytest.fixture
def detect(monkeypatch):
    """`detect(9, 0, "sm89")`: what the pack makes of that GPU under that setting."""
    monkeypatch.setattr(os, "environ", {})

    def detect(major, minor, setting):
        os.environ[device.FORCE_ARCH] = setting
        properties = SimpleNamespace(name="GPU", major=major, minor=minor)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
        device._describe_gpu.cache_clear()
        return device.describe(torch.device("cuda:0"))

    yield detect
    device._describe_gpu.cache_clear()


def test_hopper_can_behave_as_an_rtx_card(detect):
    assert str(detect(9, 0, "")) == "GPU (sm90)" and "DISABLE_MMA_V3" not in os.environ
    forced = detect(9, 0, "sm89")
    assert str(forced) == "GPU as an RTX card (sm89)" and forced.native_sm == 90
    assert os.environ["DISABLE_MMA_V3"] == "1"
    assert str(detect(8, 6, "sm120")) == "GPU (sm86)"
    with pytest.raises(ValueError, match=r"FORCE_ARCH is '4090'\. Unset it, or use sm86, sm89"):
        detect(9, 0, "4090")


def test_bench_times_the_triton_kernel_beside_a_cuda_engine(report, monkeypatch):
    monkeypatch.setattr(contenders, "describe", lambda device: gpu("sm89"))
    field = contenders.ours(Q, K, V)
    assert list(field) == ["Triton-sparse 8-bit", "Triton-sparse 16-bit", "Triton kernel 8-bit"]
    outs = [contender() for contender in field.values()]
    assert all(error(out, exact(Q, K, V)) < 0.02 for out in outs)
    assert not torch.equal(outs[0], outs[2])


def test_bench_ends_in_a_table_for_a_bug_report(report):
    loader._loaded[BUNDLED[Sm80Engine], gpu("sm89")] = Problem(Kind.BROKEN, "no NVRTC")
    times = {"ours": 10, "ours too": 11, "slow": 30, "quick": 15}
    results = {name: Result(ms, ms / 1000, 0, 0) for name, ms in times.items()}
    tables = [
        Table("dense", results, 1, "ours", ("slow", "quick", "left out")),
        Table("no peers wanted", results, 1),
        Table("alone", results, 1, "ours", ("left out",)),
        Table("broken", results, 1, "left out", ("slow",)),
    ]
    lines = summary.summary(gpu("sm89"), tables).splitlines()
    assert lines[0].startswith("- Stand-in GPU (sm89), ")
    assert lines[2:4] == [
        "- Triton-sparse (RTX): installed but broken (no NVRTC)",
        "- Triton-sparse: ready",
    ]
    assert lines[7:] == [
        "| dense | 10 | 0.0100 | quick | 15 | 0.0150 | 1.50 |",
        "| alone | 10 | 0.0100 | none |  |  |  |",
        "| broken | failed |  | slow | 30 | 0.0300 |  |",
    ]

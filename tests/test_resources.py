"""Memory, offloading, torch.compile and threads, each on the CPU and on the GPU."""

import gc
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import psutil
import pytest
import torch
from in_comfyui import (
    SLOT,
    counts,
    options_of,
    require,
    with_override,
)
from oracle import distance, error, exact, on_a_ring, qkv
from torch.nn.attention import SDPBackend, sdpa_kernel

import attention_pilot as ap
from attention_pilot.nodes.method import Method
from attention_pilot.nodes.patch import patch
from attention_pilot.patterns import Grouped, SlidingTile
from attention_pilot.session.settings import Settings

KERNELS = [
    SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION,
    SDPBackend.MATH,
]  # fmt: skip
SPARSE = {"density": 0.3, "sparse_start": 0.0}
ON_CPU = pytest.param("cpu", marks=pytest.mark.xdist_group("comfyui"))
ON_GPU = pytest.param("gpu", marks=pytest.mark.gpu)


class Always(Method):
    title = "Test"

    def __init__(self, pattern_for):
        self.pattern_for = pattern_for

    def pattern(self, call, place):
        return self.pattern_for(call.layout)


class Rig:
    """A small Wan. On a GPU its video is long enough for the node's default `min_tokens`."""

    def __init__(self, comfy, device):
        import weightless

        self.comfy, self.device, self.reports = comfy, device, []
        self.is_gpu = device.type == "cuda"
        self.model = weightless.wan(heads=2, layers=2, head_dim=128 if self.is_gpu else 16)
        self.latent = weightless.latent(*(33, 480, 832) if self.is_gpu else (9, 128, 256))
        self.noise, self.text = torch.randn_like(self.latent), weightless.conditioning(20)
        self.backend = "Triton-sparse" if self.is_gpu else "Auto"

    def patched(self, backend=None, quality="balanced", method=None, **advanced):
        advanced |= {} if self.is_gpu else {"min_tokens": 256}
        settings = Settings(backend or self.backend, quality, **advanced)
        return patch(self.model, settings, method, self.reports.append)

    def sample(self, model, steps=2, **options):
        self.reports.clear()
        return self.comfy.sample.sample(
            model, self.noise, steps, 1.0, "euler", "simple", self.text, self.text, self.latent,
            disable_pbar=True, **options,
        )  # fmt: skip

    @property
    def summary(self):
        (report,) = self.reports
        return report["summary"]

    def bytes_held(self):
        """On the CPU, by the tensors that were made since `gc.freeze`."""
        if self.is_gpu:
            return torch.cuda.memory_stats()["requested_bytes.all.current"]
        tensors = (x for x in gc.get_objects() if issubclass(type(x), torch.Tensor))
        return sum(x.untyped_storage().nbytes() for x in tensors)


@pytest.fixture(params=[ON_CPU, ON_GPU])
def rig(comfy, comfy_device):
    yield Rig(comfy, comfy_device)
    gc.unfreeze()
    gc.enable()


@pytest.mark.parametrize("share", [0.5, 0.0001], ids=["half", "none"])
def test_offloading_weights_changes_nothing(comfy, rig, monkeypatch, share):
    def sample():
        shares = []
        out = rig.sample(model, callback=lambda *_: shares.append(model.loaded_size() / size))
        comfy.model_management.unload_all_models()
        return out, max(shares), rig.reports[0]["calls"]

    model, loaded = rig.patched(density=0.3), comfy.model_management.LoadedModel
    size, load = model.model_size(), loaded.model_load
    whole, all_of_it, calls = sample()
    monkeypatch.setattr(loaded, "model_load", lambda self, _, **k: load(self, size * share, **k))
    offloaded, part, same_calls = sample()
    assert part < 0.6 < all_of_it and "at 30% density x2" in rig.summary
    assert distance(offloaded, whole) < 1e-3 and same_calls == calls


def test_memory_is_flat_over_200_runs(rig, caplog):
    """A cached node and new ones take turns, as when a user changes the seed or a setting."""
    caplog.set_level("ERROR", "attention_pilot")  # pytest keeps each warning, as of a slow run
    cached, process = rig.patched(**SPARSE), psutil.Process()
    cached.parent = None  # for a clone, ComfyUI itself keeps a record of every run
    turns = itertools.cycle(
        [lambda: cached, rig.patched, lambda: cached, lambda: rig.patched(quality="exact")]
    )

    def after(runs):
        resident = []
        for _ in range(runs):
            rig.sample(next(turns)(), steps=2 if rig.is_gpu else 1)
            resident.append(process.memory_info().rss)
            assert rig.reports[0]["calls"]
        gc.collect()
        return rig.bytes_held(), len(gc.get_objects()), min(resident[-12:])

    gc.collect()
    gc.freeze()
    (held, objects, resident), later = after(40), after(160)
    assert later[0] == held
    assert later[1] - objects < 160  # not one for each run
    assert later[2] - resident < 32 << 20


def outliving(rig, model):
    """For each attention call of a run, the bytes that it leaves besides its result."""
    ours, left = options_of(model)[SLOT], []

    def watched(func, *args, **kwargs):
        before = rig.bytes_held()
        out = ours(func, *args, **kwargs)
        dtype, out = out.dtype, out.float().cpu().numpy().copy()
        left.append(rig.bytes_held() - before)
        return torch.from_numpy(out).to(rig.device, dtype)

    gc.freeze()
    gc.disable()  # a tensor that waits for the collector has outlived its block too
    rig.sample(with_override(model, watched), steps=3)
    assert "raised" not in rig.summary
    return left


@pytest.mark.parametrize(
    "settings",
    [
        {"quality": "exact"},
        {"quality": "fast"},
        {"density": 0.3},
        {"method": Always(lambda layout: Grouped(0.3))},
        {"method": Always(lambda layout: SlidingTile(layout.grid, (1, 8, 16), (1, 1, 1)))},
    ],
    ids=["exact", "budget", "density", "grouped", "tiles"],
)
def test_no_tensor_outlives_a_call(rig, settings):
    """Later ComfyUIs replay a block's allocations, and abort on one that is never freed."""
    rig.sample(rig.model)
    x = torch.ones(2, 64, 64, device=rig.device)
    assert (x @ x).all()  # PyTorch keeps the workspace of the first product
    if not rig.is_gpu:  # leave out what belongs in host memory: index tables
        rig.sample(rig.patched(**settings), steps=3)
    left = outliving(rig, rig.patched(**settings))
    assert len(left) == 12 and max(left) <= 0, left


@pytest.mark.parametrize("rig", [ON_GPU], indirect=True)
@pytest.mark.parametrize("backend", ["Auto", "Sparge", "Sage", "Flash", "Kitchen", "PyTorch"])
def test_no_tensor_outlives_a_call_to_another_package(rig, backend):
    require(backend, rig.device)
    rig.sample(rig.patched(backend, "fast"))  # what a package sets up once is its own
    left = outliving(rig, rig.patched(backend, "fast"))
    assert len(left) == 12 and max(left) <= 0, left
    assert backend == "Auto" or rig.reports[0]["calls"][0]["backend"].startswith(backend)


def test_torch_compile_equals_eager_and_does_not_recompile_at_each_step(rig):
    from comfy_api.torch_helpers import set_torch_compile_wrapper

    def sample(model, shorter):
        rig.latent, rig.noise = (x[:, :, : x.shape[2] - shorter] for x in whole)
        compiled = []
        out = rig.sample(model, steps=4, callback=lambda *_: compiled.append(len(graphs)))
        assert "at 30% density x6" in rig.summary
        return out, compiled

    eager, whole, graphs = rig.patched(density=0.3), (rig.latent, rig.noise), []
    model = eager.clone()
    set_torch_compile_wrapper(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    try:
        for shorter in (0, 1):  # frames
            expected, before = sample(eager, shorter)[0], len(graphs)
            (out, compiled), (again, recompiled) = sample(model, shorter), sample(model, shorter)
            assert distance(out, expected) < (1e-3 if rig.is_gpu else 1e-5) and again.equal(out)
            assert compiled[0] > before and len({*compiled, *recompiled}) == 1
    finally:
        torch.compiler.reset()


@pytest.mark.parametrize("backend", [None, "PyTorch"], ids=["default", "PyTorch"])
def test_threads_keep_their_own_layers_and_streams(rig, stock, backend):
    """As in a run on several GPUs. Each thread has tensors of its own, and layer 1 is dense."""
    settings = {"density": 0.3, "sparse_start": 0.0, "dense_layers": "1"}
    override, in_turn = (options_of(rig.patched(backend, "exact", **settings))[SLOT] for _ in "ab")
    together = threading.Barrier(4, timeout=120)
    size = (12_300, 12_300, 128, 1) if rig.is_gpu else (300, 300, 16, 2)
    inputs = [qkv(*size, dtype=rig.model.model_dtype(), device=rig.device) for _ in range(4)]
    layout = {"heads": size[3], "skip_reshape": True, "skip_output_reshape": True}

    def passes(tensors, branch, override=override, wait=together.wait):
        outs = []
        with torch.cuda.stream(torch.cuda.Stream()) if rig.is_gpu else nullcontext():
            for _ in range(5):
                options = {"uuids": ["cond"], "cond_or_uncond": [branch]}
                for _ in range(3):
                    wait()
                    outs.append(override(stock, *tensors, transformer_options=options, **layout))
            return [out.cpu() for out in outs]

    def kernels_enabled():
        cuda = torch.backends.cuda
        kinds = ("flash", "mem_efficient", "cudnn", "math")
        return [getattr(cuda, f"{kind}_sdp_enabled")() for kind in kinds]

    expected = [exact(*tensors).cpu() for tensors in inputs]
    with sdpa_kernel(KERNELS), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(passes, inputs, range(4)))
        assert all(kernels_enabled())  # PyTorch's switches are shared between threads
    assert (
        sum(counts(override.session.report).values()) == 60
        and not override.session.statistics.events
    )
    for branch, (tensors, outs, dense) in enumerate(zip(inputs, results, expected, strict=True)):
        assert all(map(torch.equal, outs, passes(tensors, branch, in_turn, lambda: None)))
        assert [error(out, dense) < 0.002 for out in outs[:3]] == [False, True, False]


@pytest.mark.gpu
@pytest.mark.parametrize("quality", ["high", "fast"])
def test_a_layers_calls_all_make_the_same_allocations(quality):
    """ComfyUI's compiler records each sequence of allocations that it has not seen."""

    def allocations(step):
        torch.cuda.memory._record_memory_history(context=None, clear_history=True)
        session.attention(*tensors, layer=0, step=step, scale=1 / 32)
        trace = torch.cuda.memory._snapshot()["device_traces"][0]
        torch.cuda.memory._record_memory_history(None)
        return tuple(each["size"] for each in trace if each["action"] == "alloc")

    ring = on_a_ring(0.3, 0.8, tokens=40_000)
    tensors = [x.repeat(1, 4, 1, 8).to("cuda", torch.bfloat16) for x in ring]
    with ap.Session("triton-sparse", quality) as session:
        (later,) = set([allocations(step) for step in range(6)][1:])
    assert later and bool(session.report["sparse_steps"]) == (quality == "fast")

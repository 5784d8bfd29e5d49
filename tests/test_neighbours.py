"""The node beside other nodes and features of ComfyUI."""

import contextlib
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from in_comfyui import (
    SLOT,
    options_of,
    timed_as,
)
from oracle import error, exact, qkv
from stand_ins import disabled

from attention_pilot.backend_loader.backends.pytorch import Fused
from attention_pilot.dispatch import timings
from attention_pilot.nodes.memory import free_memory
from attention_pilot.nodes.method import Method
from attention_pilot.nodes.wrappers import METHOD_KEY, set_wrapper
from attention_pilot.patterns import TopK
from attention_pilot.report.records import HOST

pytestmark = pytest.mark.xdist_group("comfyui")
SPARSE = {"density": 0.3, "min_tokens": 384}
HEADS_APART = {"heads": 2, "skip_reshape": True, "skip_output_reshape": True}


class Following(Method):
    """Like the methods that hook the model's blocks, and wrap the sampler."""

    title = "Test"

    def __init__(self, at_each_call=lambda: None):
        self.at_each_call, self.runs = at_each_call, 0

    def install(self, model, blocks):
        blocks.for_method(self.title)
        set_wrapper(model, "sampler_sample", METHOD_KEY, self.around_sampling)
        return self

    def around_sampling(self, executor, *args, **kwargs):
        self.runs += 1
        return executor(*args, **kwargs)

    def pattern(self, call, place):
        self.at_each_call()
        return TopK(0.3)


class Chaining:
    """Another pack's override, which passes every call on to the one that it displaced."""

    calls = 0

    def onto(self, model):
        model = model.clone()
        self.displaced, options_of(model)[SLOT] = options_of(model).get(SLOT), self
        return model

    def __call__(self, func, *args, **kwargs):
        self.calls += 1
        return self.displaced(func, *args, **kwargs) if self.displaced else func(*args, **kwargs)


def hooks_on(model):
    return sum(len(x._forward_hooks) + len(x._forward_pre_hooks) for x in model.model.modules())


def test_two_models_choose_separately(wan, node, sample):
    sparse, dense = node(**SPARSE), node(quality="exact")
    first = sample(sparse)[0]
    torch.testing.assert_close(sample(dense)[0], sample(wan)[0], atol=1e-4, rtol=1e-4)
    assert torch.equal(sample(sparse)[0], first) and not torch.allclose(first, sample(wan)[0])


def test_of_two_nodes_in_a_row_the_later_counts(node, sample):
    out, summary = sample(node(node(**SPARSE), quality="exact"))
    assert torch.equal(out, sample(node(quality="exact"))[0]) and "PyTorch x30." in summary


def test_the_earlier_nodes_method_goes_with_it(wan, node, sample):
    method, hooks = Following(), []
    first = node(pattern=method)
    wan.model.diffusion_model.head.register_forward_hook(lambda *_: hooks.append(hooks_on(wan)))
    try:
        sample(node(first), steps=1)
        sample(node(), steps=1)
        assert method.runs == 0 and hooks[0] == hooks[1]
        sample(first, steps=1)
        assert method.runs == 1 and hooks[2] > hooks[1]
    finally:
        wan.model.diffusion_model.head._forward_hooks.clear()


def test_the_later_counts_with_another_override_between_them(wan, node, sample, monkeypatch):
    monkeypatch.setattr(Fused, "run", lambda self, call: 1 / 0)  # so that calls fall back
    timed_as(monkeypatch, {})
    earliest, between = Chaining(), Chaining()
    out, _ = sample(node(between.onto(node(earliest.onto(wan), **SPARSE)), quality="exact"))
    assert torch.equal(out, sample(wan)[0]) and earliest.calls == between.calls == 30


def test_an_override_on_both_sides_of_ours_makes_no_loop(wan, node, sample, monkeypatch):
    """Some put themselves back on top, so that they and ours each fall back to the other."""
    monkeypatch.setattr(Fused, "run", lambda self, call: 1 / 0)
    other = Chaining()
    out, summary = sample(other.onto(node(other.onto(wan), quality="exact")))
    assert torch.equal(out, sample(wan)[0]) and "code in test_neighbours x30." in summary


def test_an_override_that_chains_to_ours_keeps_both(node, sample):
    model, other = node(**SPARSE), Chaining()
    alone, (out, summary) = sample(model)[0], sample(other.onto(model))
    assert torch.equal(out, alone) and other.calls == 30 and "30% density x12" in summary


@pytest.mark.parametrize("lora_first", [False, True])
def test_a_lora_applies_before_or_after(wan, node, sample, lora_first):
    def with_lora(model):
        model = model.clone()
        change = torch.randn(64, 64, generator=torch.Generator().manual_seed(2)) * 0.2
        assert model.add_patches({"diffusion_model.blocks.1.self_attn.v.weight": (change,)})
        return model

    out, summary = sample(node(with_lora(wan)) if lora_first else with_lora(node()))
    torch.testing.assert_close(out, sample(with_lora(wan))[0], atol=1e-4, rtol=1e-4)
    assert "PyTorch x30" in summary and not torch.allclose(out, sample(wan)[0], atol=1e-3)


def test_a_cancel_within_a_block_leaves_every_model_as_it_was(comfy, wan, node, sample):
    """The original stands for the node bypassed, and for any other model of the workflow."""

    def cancel():
        if cancels:
            raise cancels.pop()

    cancels, before = [], sample(wan)[0]
    model = node(pattern=Following(cancel), min_tokens=384)
    whole, summary = sample(model)
    cancels.append(comfy.model_management.InterruptProcessingException)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        sample(model)
    assert not hooks_on(wan) and torch.equal(sample(wan)[0], before)
    again, second_summary = sample(model)
    assert torch.equal(again, whole) and "33.3% density x12" in summary
    assert second_summary.partition(" Attention took")[0] == summary.partition(" Attention took")[0]


def test_a_replaced_sdpa_is_reported_and_not_taken_for_exact(
    comfy, wan, node, sample, monkeypatch, fresh
):
    """ComfyUI's function calls it, and here is the fastest."""
    expected, real = sample(wan)[0], torch.nn.functional.scaled_dot_product_attention
    assert "scaled_dot_product" not in sample(node(quality="exact"))[1]

    def coarse(*tensors, **options):
        return real(*(x.round() for x in tensors), **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", coarse)
    attention = comfy.ldm.modules.attention.attention_pytorch
    monkeypatch.setattr(comfy.ldm.wan.model, "optimized_attention", attention)
    timed_as(monkeypatch, {HOST: 1e-3, "PyTorch": 1})
    out, summary = sample(node(backend="Auto", quality="exact"))
    torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(sample(wan)[0], expected, atol=1e-3)
    assert "scaled_dot_product_attention has been replaced by code in test_neighbours," in summary


def test_the_node_can_be_added_to_and_taken_from_a_compiled_model(comfy, node, sample, monkeypatch):
    """With the options of ComfyUI's compile node, and an attention that does not break graphs."""
    import weightless
    from comfy_api.torch_helpers import set_torch_compile_wrapper
    from comfy_extras.nodes_torch_compile import skip_torch_compile_dict

    def backend(graph, inputs, **options):
        return graph.forward

    def compiled(model):
        model, options = model.clone(), {"guard_filter_fn": skip_torch_compile_dict}
        set_torch_compile_wrapper(model, backend=backend, options=options)
        return model

    attention = comfy.ldm.modules.attention.attention_pytorch
    monkeypatch.setattr(comfy.ldm.wan.model, "optimized_attention", attention)
    bypassed = weightless.wan(heads=2, layers=1, head_dim=32)
    patched = node(bypassed, sparse_start=0.0, **SPARSE)
    try:
        for model in (bypassed, patched, bypassed, patched):
            out, summary = sample(compiled(model), steps=2)
            if model is patched:  # the first pass may meet a graph that was compiled without it
                assert "30% density x" in summary
                out, summary = sample(compiled(model), steps=2)
            torch.testing.assert_close(out, sample(model, steps=2)[0], atol=1e-4, rtol=1e-4)
            assert ("30% density x2" in summary) == (model is patched)
    finally:
        torch.compiler.reset()


@pytest.fixture
def as_one_graph(comfy, monkeypatch):
    """Compiles the first block with fullgraph, as KJNodes' compile nodes can."""
    from comfy_api.torch_helpers import set_torch_compile_wrapper
    from comfy_extras.nodes_torch_compile import skip_torch_compile_dict

    def compiled(model):
        set_torch_compile_wrapper(
            model := model.clone(), lambda graph, inputs, **_: graph.forward,
            {"guard_filter_fn": skip_torch_compile_dict}, fullgraph=True, dynamic=False,
            keys=["diffusion_model.blocks.0"],
        )  # fmt: skip
        torch.compiler.reset()
        return model

    attention = comfy.ldm.modules.attention.attention_pytorch
    monkeypatch.setattr(comfy.ldm.wan.model, "optimized_attention", attention)
    yield compiled
    torch.compiler.reset()


@pytest.mark.parametrize("is_first", [False, True])
def test_under_fullgraph_the_render_finishes_and_the_cure_is_told_at_once(
    wan, node, sample, as_one_graph, caplog, is_first
):
    model = as_one_graph(node(**SPARSE)) if is_first else node(as_one_graph(wan), **SPARSE)
    told = []
    out, summary = sample(model, steps=2, callback=lambda *_: told.append(caplog.text))
    assert "Turn fullgraph off" in told[0] and "Turn fullgraph off" in summary
    torch.testing.assert_close(out, sample(wan, steps=2)[0], atol=1e-4, rtol=1e-4)


def test_under_fullgraph_a_method_is_refused_before_sampling(node, sample, as_one_graph):
    with pytest.raises(ValueError, match=r"Attention Pilot .* Turn fullgraph off"):
        sample(as_one_graph(node(pattern=(method := Following()))))
    assert method.runs == 0


def test_a_fullgraph_that_is_not_announced_fails_with_the_cure(node, sample, as_one_graph):
    model = as_one_graph(node())
    del model.model_options["torch_compile_kwargs"]
    with pytest.raises(RuntimeError, match=r"Attention Pilot .* Turn fullgraph off"):
        sample(model)


@pytest.mark.parametrize(("is_compiled", "resets"), [(False, 0), (True, 1)])
def test_a_model_that_never_uses_the_hook_is_compiled_anew_at_most_once(
    node, sample, monkeypatch, is_compiled, resets
):
    model, seen = node(), []
    options_of(model)[SLOT] = lambda func, *a, **k: func(*a, **k)
    model.model_options |= {"torch_compile_kwargs": {}} if is_compiled else {}
    monkeypatch.setattr(torch.compiler, "reset", lambda: seen.append(1))
    assert all("never called" in sample(model, steps=2)[1] for _ in range(2))
    assert len(seen) == resets


def test_timing_is_kept_out_of_comfyuis_record_of_allocations(node, sample, monkeypatch, fresh):
    @contextlib.contextmanager
    def pause_malloc_graph(sync=False):
        events.append("pause" if sync else "pause with work still queued")
        yield
        events.append("resume")

    events, benchmark = [], timings.benchmark
    prefetch = SimpleNamespace(pause_malloc_graph=pause_malloc_graph)
    monkeypatch.setitem(sys.modules, "comfy.model_prefetch", prefetch)
    monkeypatch.setattr(
        timings, "benchmark", lambda *args: events.append("benchmark") or benchmark(*args)
    )
    sample(node(quality="exact"), steps=2)
    assert events == ["pause", "benchmark", "resume"] * 2  # self-attention, and cross-attention


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("backend", ["Sparge", "Triton-sparse", "Sage", "Flash", "Kitchen"])
def test_a_call_runs_on_its_own_gpu_whichever_is_current(node, stock, backend):
    override = options_of(node(backend=backend))[SLOT]
    for device in ("cuda:1", "cuda:0"):
        tensors = qkv(2100, 2100, 128, dtype=torch.float16, device=device)
        assert error(override(stock, *tensors, **HEADS_APART), exact(*tensors)) < 0.05
        assert torch.cuda.current_device() == 0
    assert not disabled(override.session.statistics)


@pytest.mark.parametrize(("is_active", "live", "free"), [(True, 1, 4), (True, 9, 1), (False, 1, 1)])
def test_the_comfy_compilers_idle_pages_count_as_free(monkeypatch, is_active, live, free):
    graphs = {threading.get_ident(): SimpleNamespace(physical_bytes=4, _comfy_active=is_active)}
    monkeypatch.setitem(sys.modules, "comfy.model_prefetch", SimpleNamespace(MALLOC_GRAPHS=graphs))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: live)
    assert free_memory(SimpleNamespace(get_free_memory=lambda device: 1), None) == free

"""A patch that stays on a pipeline: its reports, and beside compilation, caches and offloading."""

import copy
import re
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor

import diffusers
import diffusers_pipelines as pipelines
import pytest
import torch
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from in_comfyui import counts
from oracle import distance
from pack_plugin import ROOT

import attention_pilot as ap
from attention_pilot.backend_loader.backends.pytorch import Fused

pytestmark = pytest.mark.xdist_group("diffusers")
SPARSE = {"density": 0.2, "min_tokens": 0, "sparse_start": 0.0}


def test_the_recipe_in_the_docs_runs_as_it_stands(tmp_path, monkeypatch, capsys):
    """A folder of the model's name holds a tiny one."""
    import tokenizers
    import transformers

    text = (ROOT / "docs" / "hosts.md").read_text("utf-8").partition("## diffusers")[2]
    recipe = re.search("```python\n(.*?)```", text, re.DOTALL)[1]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
    encoder = transformers.UMT5Config(vocab_size=8, d_model=24, d_ff=8, num_layers=1)
    pipe = pipelines.wan(
        tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?"),
        text_encoder=transformers.UMT5EncoderModel(encoder),
        vae=pipelines.wan_vae(scale_factor_spatial=16, scale_factor_temporal=80),
    ).pipe
    pipe.save_pretrained(tmp_path / re.search(r'"(\S+/\S+)"', recipe)[1])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipe.py").write_text(recipe, "utf-8")
    report = runpy.run_path("recipe.py")["handle"].report
    assert report["finished"] and sum(counts(report).values()) == 2 * 2 * report["steps"]
    assert report["summary"] in capsys.readouterr().out


@pytest.mark.parametrize("is_bare", [False, True])
def test_each_request_has_a_finished_report_while_the_patch_stays_on(is_bare):
    case, reports = pipelines.wan(), []
    target = case.pipe.transformer if is_bare else case.pipe
    handle = ap.patch_diffusers(target, **SPARSE, on_report=reports.append)
    for number, steps in enumerate((3, 1, 1), 1):
        case(steps)
        assert len(reports) == number and handle.report is reports[-1]
        assert handle.report["finished"] and handle.report["steps"] == steps
    handle.remove()
    assert len(reports) == 3


def test_threads_that_share_a_bare_transformer_each_get_their_report():
    def request(steps):
        own = pipelines.wan(case.pipe.transformer)
        return case(steps, own.pipe, callback_on_step_end=meet), handle.report["steps"]

    def meet(pipe, step, timestep, tensors):
        if step < 2:
            turns.wait(60)
        return tensors

    case, turns = pipelines.wan(), threading.Barrier(2)
    with ap.patch_diffusers(case.pipe.transformer, **SPARSE) as handle:
        with ThreadPoolExecutor(2) as threads:
            outs, steps = zip(*threads.map(request, (2, 3)), strict=True)
        assert steps == (2, 3) and all(map(torch.equal, outs, (case(2), case(3))))


@pytest.mark.parametrize("how", ["error", "interrupt"])
def test_a_request_that_stops_early_says_so_and_the_next_is_whole(how):
    def stop(pipe, step, timestep, tensors):
        pipe._interrupt = True if how == "interrupt" else 1 / 0
        return tensors

    case, reports = pipelines.wan(), []
    with ap.patch_diffusers(case.pipe, **SPARSE, on_report=reports.append):
        expected = case(3)
        try:
            case(3, callback_on_step_end=stop)
        except ZeroDivisionError:
            assert how == "error"
        assert torch.equal(case(3), expected)
    assert [report["finished"] for report in reports] == [True, False, True]


def test_a_callback_that_fails_does_not_lose_the_render(caplog):
    case = pipelines.wan()
    with ap.patch_diffusers(case.pipe, on_report=lambda report: 1 / 0) as handle:
        assert case().isfinite().all() and handle.report["finished"]
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("is_bare", [False, True])
def test_both_transformers_of_wan22_keep_to_one_window(is_bare):
    case, settings = pipelines.wan22(), {"density": 0.2, "min_tokens": 0, "sparse_end": 0.85}
    if not is_bare:
        with ap.patch_diffusers(case.pipe, **settings) as handle:
            case(8)
        assert handle.report["sparse_steps"] == [2, 3, 4, 5, 6]
        return
    with (
        ap.patch_diffusers(case.pipe.transformer, **settings, steps=8) as high,
        ap.patch_diffusers(case.pipe.transformer_2, **settings, steps=8) as low,
    ):
        case(8)
    later = [high.report["steps"] + step for step in low.report["sparse_steps"]]
    assert high.report["sparse_steps"] + later == [2, 3, 4, 5, 6]


def test_a_transformer_that_is_swapped_in_is_patched_and_a_copy_is_not():
    case = pipelines.wan()
    with ap.patch_diffusers(case.pipe, **SPARSE) as handle:
        sparse, duplicate = case(), pipelines.wan(copy.deepcopy(case.pipe.transformer))
        assert distance(case(pipe=duplicate.pipe), sparse) > 1e-4
        case.pipe.transformer = duplicate.pipe.transformer
        assert torch.equal(case(), sparse) and handle.report["sparse_steps"] == [0, 1]


def test_a_patched_pipeline_is_saved_as_the_plain_one(tmp_path):
    case = pipelines.wan()
    expected = case()
    with ap.patch_diffusers(case.pipe, **SPARSE):
        case.pipe.save_pretrained(tmp_path)
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path, **pipelines.NO_TEXT)
    assert type(loaded) is diffusers.WanPipeline and distance(case(pipe=loaded), expected) < 1e-5


def test_the_servers_own_backend_is_the_fallback_and_is_put_back(monkeypatch):
    def rounding(query, key, value, **_):
        return native((query * 4).round() / 4, key, value)

    backends, name = _AttentionBackendRegistry._backends, AttentionBackendName._NATIVE_MATH
    case, native = pipelines.wan(), backends[AttentionBackendName.NATIVE]
    plain = case()
    monkeypatch.setitem(backends, name, rounding)
    for block in case.pipe.transformer.blocks:
        block.attn1.set_attention_backend(name.value)
    own = case()
    with ap.patch_diffusers(case.pipe, "pytorch", "high") as handle:
        assert distance(case(), plain) < 1e-5 < distance(own, plain)
        monkeypatch.setattr(Fused, "run", lambda self, call: 1 / 0)
        assert torch.equal(case(), own)
    assert counts(handle.report) == {"diffusers' _native_math backend": 4}
    assert torch.equal(case(), own)


def compile_whole(pipe, **options):
    pipe.transformer = torch.compile(pipe.transformer, **options)


def compile_forward(pipe, **options):
    pipe.transformer.forward = torch.compile(pipe.transformer.forward, **options)


COMPILERS = {
    "wrapped": compile_whole,
    "forward": compile_forward,
    "in place": lambda pipe, **options: pipe.transformer.compile(**options),
    "blocks": lambda pipe, **options: pipe.transformer.compile_repeated_blocks(**options),
}


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("order", ["patched first", "compiled and run first"])
@pytest.mark.parametrize("how", COMPILERS)
def test_a_compiled_model_gives_the_result_of_the_uncompiled_patch(how, order, fullgraph):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    case, graphs, settings = pipelines.wan(), [], SPARSE | {"dense_layers": "0"}
    dense = case()
    with ap.patch_diffusers(case.pipe, **settings):
        sparse = case()
    torch.compiler.reset()
    try:
        if order != "patched first":
            COMPILERS[how](case.pipe, backend=backend, fullgraph=fullgraph)
            case()
        with ap.patch_diffusers(case.pipe, **settings) as handle:
            if order == "patched first":
                COMPILERS[how](case.pipe, backend=backend, fullgraph=fullgraph)
            assert distance(case(), sparse) < 1e-5 < distance(dense, sparse)
            compiled = len(graphs)
            case(3)
            assert len(graphs) == compiled and not handle.report["warnings"]
            assert any("attention_pilot" in graph.code for graph in graphs)
        assert distance(case(), dense) < 1e-5
    finally:
        torch.compiler.reset()


CACHES = {
    "TaylorSeer": lambda pipe: diffusers.TaylorSeerCacheConfig(
        cache_interval=2, disable_cache_before_step=2, taylor_factors_dtype=torch.float32,
        cache_identifiers=[r"blocks\.\d+\.attn1"],
    ),
    "Broadcast": lambda pipe: diffusers.PyramidAttentionBroadcastConfig(
        spatial_attention_block_skip_range=2, spatial_attention_timestep_skip_range=(100, 950),
        current_timestep_callback=lambda: pipe.current_timestep,
    ),
    "First Block": lambda pipe: diffusers.FirstBlockCacheConfig(threshold=0.5),
}  # fmt: skip


@pytest.mark.parametrize("cache", CACHES)
def test_a_cache_keeps_its_effect_and_the_report_is_true(cache):
    case = pipelines.wan()
    plain = case(6)
    case.pipe.transformer.enable_cache(CACHES[cache](case.pipe))
    cached = case(6)
    with ap.patch_diffusers(case.pipe, "pytorch", "exact"):
        assert distance(case(6), cached) < 1e-5 < distance(plain, cached)
    with ap.patch_diffusers(case.pipe, **SPARSE) as handle:
        assert distance(case(6), cached) > 1e-5
    assert handle.report["finished"] and not handle.report["warnings"]
    assert 0 < sum(counts(handle.report).values()) < 12


@pytest.mark.parametrize("is_first", [False, True])
def test_offloading_may_come_before_the_patch_or_after(is_first):
    def offload():
        cpu = torch.device("cpu")
        case.pipe.transformer.enable_group_offload(cpu, cpu, num_blocks_per_group=1)

    case = pipelines.wan()
    with ap.patch_diffusers(case.pipe, **SPARSE):
        sparse = case()
    dense = case()
    if is_first:
        offload()
    with ap.patch_diffusers(case.pipe, **SPARSE):
        if not is_first:
            offload()
        assert torch.equal(case(), sparse)
    assert torch.equal(case(), dense)

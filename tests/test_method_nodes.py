"""The method nodes through ComfyUI's sampler, against the same run with each definition."""

import gzip
import json
import shutil
from dataclasses import replace

import definitions as define
import pytest
import torch
from oracle import exact
from pack_plugin import ROOT
from public_files import STRATEGY, THRESHOLDS, public
from safetensors.torch import save_file

from attention_pilot import files
from attention_pilot.core.choices import Quality
from attention_pilot.nodes.hook import read_call

pytestmark = pytest.mark.xdist_group("comfyui")
SLOT = "optimized_attention_override"
LATENT, GRID = (1, 16, 5, 18, 21), (5, 9, 11)


@pytest.fixture
def families(comfy):
    import families

    yield families
    comfy.model_management.unload_all_models()


@pytest.fixture
def wan(families):
    return replace(families.wan(), latent=torch.randn(LATENT))


@pytest.fixture
def nodes(comfy):
    from attention_pilot.nodes.methods import NODES

    return {node.GET_SCHEMA().node_id.removeprefix("AttentionPilot"): node for node in NODES}


@pytest.fixture
def models(nodes, monkeypatch, tmp_path):
    """An empty models/attention_pilot, with an empty diffusion_models beside it."""
    import folder_paths

    monkeypatch.setattr(folder_paths, "filename_list_cache", {})
    for name in ("attention_pilot", "diffusion_models"):
        (tmp_path / name).mkdir()
        entry = ([str(tmp_path / name)], set())
        monkeypatch.setitem(folder_paths.folder_names_and_paths, name, entry)
    return tmp_path / "attention_pilot"


@pytest.fixture
def method(nodes, models):
    """A node's output, with its defaults for the inputs that are not given."""

    def method(node, /, **inputs):
        defaults = {each.id: each.default for each in nodes[node].define_schema().inputs}
        return nodes[node].execute(**defaults | inputs)

    return method


@pytest.fixture
def piloted(comfy):
    """The patched model, and the list that its reports go to."""
    from attention_pilot.nodes.patch import patch
    from attention_pilot.session.settings import Settings

    def piloted(model, output, **settings):
        reports = []
        return patch(
            model, Settings("PyTorch", "exact", **settings), output[0], reports.append
        ), reports

    return piloted


ALWAYS = {"min_tokens": 0, "sparse_start": 0.0}


def defined(model, tokens, attention):
    """The model with `attention(q, k, v, number)` for its self-attention calls of this length."""
    model, calls = model.clone(), []

    def override(func, *args, **kwargs):
        hooked = read_call(Quality.EXACT, *args, **kwargs)
        call = hooked.call
        if not call.seqlen_q == call.seqlen_k >= tokens:
            return func(*args, **kwargs)
        calls.append(None)
        return hooked.result(attention(call.q, call.k, call.v, len(calls) - 1).float())

    model.model_options["transformer_options"][SLOT] = override
    return model


def distance(out, expected):
    return ((out - expected).norm() / expected.norm()).item()


def check(case, patched, reference, **sampling):
    """The patched run is the reference run, and neither is the dense one."""
    expected = case.sample(reference, **sampling)
    assert distance(case.sample(patched, **sampling), expected) < 2e-5
    assert distance(case.sample(**sampling), expected) > 1e-3


def test_every_node_is_documented(nodes, models):
    assert len(nodes) == 7
    for node in nodes.values():
        schema = node.define_schema()
        page = (ROOT / "web" / "docs" / f"{schema.node_id}.md").read_text()
        assert schema.search_aliases and schema.outputs[0].get_io_type() == "ATTENTION_PATTERN"
        assert all(each.tooltip and f"`{each.id}`" in page for each in schema.inputs)


def test_sliding_tile_follows_the_models_grid_and_the_nodes_schedule(wan, method, piloted):
    output = method("SlidingTile", tile_frames=2, tile_rows=4, window_rows=1, window_columns=1)
    mask = define.sliding_tile(GRID, (2, 4, 8), [(3, 1, 1)])
    reference = defined(wan.model, 495, lambda q, k, v, n: exact(q, k, v, mask if n >= 2 else None))
    check(wan, piloted(wan.model, output, min_tokens=0)[0], reference, steps=3)


def test_a_strategy_gives_each_step_layer_and_head_its_window(wan, method, piloted, models):
    windows = [
        [(1, 1, 1), (3, 1, 1)],
        [(1, 3, 1), (1, 1, 2)],
        [(3, 3, 1), (1, 1, 1)],
        [(3, 3, 3)] * 2,
    ]
    table = {f"{n // 2}_{n % 2}_{h}": windows[n][h] for n in range(4) for h in range(2)}
    (models / "mine.json").write_text(json.dumps(table), encoding="utf-16")
    output = method("SlidingTile", strategy="mine.json", tile_frames=2, tile_rows=4)
    masks = [define.sliding_tile(GRID, (2, 4, 8), each) for each in windows]
    reference = defined(wan.model, 495, lambda q, k, v, n: exact(q, k, v, masks[n]))
    patched, reports = piloted(wan.model, output)
    check(wan, patched, reference, steps=2)
    assert "the windows cover the whole picture" in str(reports)


def test_the_public_strategy_drives_hunyuan_video(families, method, piloted, models):
    """At 60 layers of 24 heads, with text before the video. Tiles of two tokens keep it small."""
    stored = json.loads(gzip.decompress(public(STRATEGY).read_bytes()))
    shutil.copy(public(STRATEGY), models)
    size = {"hidden_size": 24 * 6, "num_heads": 24, "axes_dim": [2, 2, 2], "mlp_ratio": 0.25}
    model = families.hunyuan_model("HunyuanVideo", depth=20, depth_single_blocks=40, **size)
    case = families.Case(model, torch.randn(1, 16, 4, 8, 12), families.text(7), families.pooled())

    def attention(q, k, v, n):  # two steps stand for the file's steps 0 and 25
        windows = [stored[f"{n // 60 * 25}_{n % 60}_{head}"] for head in range(24)]
        return exact(
            q, k, v, define.with_text(define.sliding_tile((4, 4, 6), (4, 1, 1), windows), 7, 0)
        )

    output = method("SlidingTile", strategy=STRATEGY, tile_frames=4, tile_rows=1, tile_columns=1)
    check(case, piloted(model, output)[0], defined(model, 96, attention), steps=2)


def test_the_public_thresholds_drive_cogvideox(families, method, piloted, models):
    stored = torch.load(shutil.copy(public(THRESHOLDS), models), weights_only=True)
    model = families.build(
        "CogVideoX_T2V", num_attention_heads=30, num_layers=30, attention_head_dim=8,
        time_embed_dim=8, text_embed_dim=families.TEXT, max_text_seq_length=11,
    )  # fmt: skip
    for block in model.model.diffusion_model.blocks:
        block.norm_q.weight.data *= 3  # sharp enough attention for these thresholds to skip some
    latent = torch.randn(1, 16, 5, 1, 1) * 3 + torch.randn(1, 16, 5, 14, 14)
    latent /= 4500  # the first sigma, which this model does not divide out
    case, masks = families.Case(model, latent, families.text()), []

    def attention(q, k, v, layer):
        name = f"transformer_blocks.{layer}.attn1.inner_attention"
        cdf, similarity = (stored[f"{name}.{x}"].tolist() for x in ("cdfthreshd", "simthreshd1"))
        masks.append(define.sparge(q, k, (128, 64), similarity, cdf=cdf, sink=True))
        masks[-1][:, :, :128] = True  # the block of queries that holds the text
        return exact(q, k, v, masks[-1])

    patched, _ = piloted(model, method("Sparge", thresholds=THRESHOLDS), **ALWAYS)
    check(case, patched, defined(model, 200, attention))
    assert len(masks) == 30 and torch.stack(masks)[..., 128:, :].float().mean() < 0.9


def linears(path, module, layers, shape, bias=True):
    pairs = [
        (torch.randn(shape) / 4, torch.randn(shape[0]) if bias else None) for _ in range(layers)
    ]
    named = {
        f"{module.format(layer)}.{part}": tensor
        for layer, pair in enumerate(pairs)
        for part, tensor in zip(("weight", "bias"), pair, strict=True)
        if tensor is not None
    }
    save_file(named, path)
    return pairs


@pytest.mark.parametrize("family", ["wan", "minimax_h3"])
def test_the_gate_reaches_vsa_through_the_model(families, method, piloted, models, family):
    case, is_wan = getattr(families, family)(), family == "wan"
    case.latent = torch.randn(1, case.latent.shape[1], *LATENT[2:])
    module = "blocks.{}.to_gate_compress" if is_wan else "blocks.{}.attn.to_gate_compress"
    path = models.parent / "diffusion_models" / "fast.safetensors"
    gates = linears(path, module, 2, (32, 32) if is_wan else (64, 64), bias=is_wan)
    blocks, hidden = case.model.model.diffusion_model.blocks, []
    for block in blocks:
        attention = block.self_attn if is_wan else block.attn
        attention.register_forward_pre_hook(lambda _, args: hidden.append(args[0].clone()))

    def attention(q, k, v, n):
        text = q.shape[2] - 495
        mask = define.video_sparse(q[:, :, text:], k[:, :, text:], GRID, (4, 4, 4), 0.2)
        tiles = define.numbered(define.tile_of_each_token(GRID, (4, 4, 4)))
        coarse = define.coarse_branch(
            q, k, v, torch.cat([torch.zeros(text).long(), tiles + (text > 0)])
        )
        gate = torch.nn.functional.linear(hidden[-1], *gates[n % 2])
        gate = gate.view(len(q), -1, 2, q.shape[3]).transpose(1, 2)
        return exact(q, k, v, define.with_text(mask, text, 0)) + gate * coarse

    output = method("VideoSparse", weights="diffusion_models/fast.safetensors")
    patched, reports = piloted(case.model, output)
    check(case, patched, defined(case.model, 495, attention), cfg=2.0 if is_wan else 1.0)
    assert output.ui is None and "left out" not in str(reports)
    assert not any(block._forward_pre_hooks or block._forward_hooks for block in blocks)


def test_sla_takes_each_layers_projection(wan, method, piloted, models):
    module = "blocks.{}.self_attn.attn_op.local_attn.proj_l"
    projections = linears(models / "turbo.safetensors", module, 2, (16, 16))

    def attention(q, k, v, n):
        sparse = exact(q, k, v, define.sparse_linear(q, k, 0.3, (128, 64)))
        return sparse + define.linear_branch(q, k, v, "elu", *projections[n % 2])

    output = method("SparseLinear", density=0.3, weights="turbo.safetensors", features="elu")
    patched, reports = piloted(wan.model, output)
    check(wan, patched, defined(wan.model, 495, attention), steps=2)
    assert "at 25% density" in reports[0]["summary"]  # 2 of 8 blocks


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize(
    ("node", "module", "mask"),
    [
        (
            "VideoSparse",
            "to_gate_compress",
            lambda q, k: define.video_sparse(q, k, GRID, (4, 4, 4), 0.3),
        ),
        (
            "SparseLinear",
            "attn1.attn_impl.proj_l",
            lambda q, k: define.sparse_linear(q, k, 0.3, (128, 64)),
        ),
    ],
)
def test_an_untrained_branch_is_left_out_and_that_is_said(
    wan, method, piloted, models, node, module, mask, zeros
):
    save_file({f"blocks.0.{module}.weight": torch.zeros(4, 4)}, models / "new.safetensors")
    output = method(node, density=0.3, **({"weights": "new.safetensors"} if zeros else {}))
    patched, reports = piloted(wan.model, output, **ALWAYS)
    check(wan, patched, defined(wan.model, 495, lambda q, k, v, _: exact(q, k, v, mask(q, k))))
    for text in (output.ui.as_dict()["text"][0], str(reports[0]["warnings"])):
        assert "branch is left out" in text and ("all zero" in text) == zeros


def test_flash_vsr(wan, method, piloted):
    def attention(q, k, v, _):
        return exact(q, k, v, define.flash_vsr(q, k, GRID, 1.5, 11))

    patched, _ = piloted(wan.model, method("FlashVSR", ratio=1.5))
    check(wan, patched, defined(wan.model, 495, attention))


@pytest.mark.parametrize("start_image", [False, True])
def test_light_forcing_on_causal_wan(comfy, families, method, piloted, monkeypatch, start_image):
    import comfy.ldm.wan.ar_model as ar_model

    model, latent = families.causal_wan().model, torch.randn(1, 16, 12, 18, 20)
    text, dense_attention = [[families.text(), {}]], ar_model.optimized_attention
    if start_image:
        model.model_options["transformer_options"]["ar_config"] = {
            "initial_latent": latent[:, :, :1]
        }

    @torch.inference_mode()
    def sample(model):
        sampler = comfy.samplers.ksampler("ar_video", {"num_frame_per_block": 2})
        return comfy.sample.sample_custom(
            model, latent, 1.0, sampler, torch.tensor([1.0, 0.5, 0]), text, text, latent * 0,
            disable_pbar=True, seed=0,
        )  # fmt: skip

    def by_definition(q, k, v, heads, **options):
        if k.shape[1] <= q.shape[1]:  # the first chunk, or text
            return dense_attention(q, k, v, heads, **options)
        q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
        sparsity = define.chunk_sparsity(k.shape[2] // 90, q.shape[2] // 90, 12, 0.7, 0.9)
        mask = define.chunk_aware(q, k, 90, sparsity, 64, keep=4)
        return exact(q, k, v, mask).float().transpose(1, 2).flatten(2)

    output = method("ChunkAware", density=0.3, base_density=0.1, keep_frames=4, block_size="64x64")
    patched, reports = piloted(model, output)
    out, dense = sample(patched), sample(model)
    monkeypatch.setattr(ar_model, "optimized_attention", by_definition)
    expected = sample(model)
    assert distance(out, expected) < 2e-5 and distance(dense, expected) > 1e-3
    assert "the first chunk" in str(reports)


def test_light_forcing_says_what_it_needs(families, method, piloted):
    with pytest.raises(ValueError, match=r"needs a causal Wan model.* but this is a WanModel"):
        piloted(families.wan().model, method("ChunkAware"))
    case = families.causal_wan()
    patched, reports = piloted(case.model, method("ChunkAware"))
    assert distance(case.sample(patched), case.sample()) < 1e-5
    assert "the sampler is not the AR video one" in str(reports)


def test_tuned_thresholds_are_saved_and_drive_a_later_run(wan, nodes, method, piloted, models):
    wan.latent = torch.randn(1, 16, 8, 1, 1) * 3 + torch.randn(1, 16, 8, 16, 16)
    for block in wan.model.model.diffusion_model.blocks:
        block.self_attn.norm_q.weight.data *= 4
    (models / "mine.json").write_text("someone's work")
    output = method("SpargeTuner", l1=0.2, name="mine", block_size="64x64")
    patched, reports = piloted(wan.model, output, dense_layers="0", min_tokens=0)
    for _ in range(2):
        assert distance(wan.sample(patched, steps=2), wan.sample(steps=2)) < 1e-5
    told = reports[0]["verdict"]
    assert told["headline"] == "Thresholds are saved as models/attention_pilot/mine_2.json."
    assert (told["tone"], told["speedup"], reports[0]["warnings"]) == ("good", None, [])
    assert sorted(path.name for path in models.iterdir()) == ["mine.json", "mine_2.json"]
    assert (models / "mine.json").read_text() == "someone's work"
    assert "mine_2.json" in nodes["Sparge"].INPUT_TYPES()["required"]["thresholds"][1]["options"]

    first, tuned = files.load_thresholds(models / "mine_2.json")
    assert first.keeps_all

    def attention(q, k, v, n):
        mask = define.sparge(q, k, (64, 64), tuned.similarity, cdf=tuned.cdf, sink=True)
        return exact(q, k, v, mask if n % 2 else None)

    patched, _ = piloted(wan.model, method("Sparge", thresholds="mine_2.json"), **ALWAYS)
    check(wan, patched, defined(wan.model, 512, attention), steps=2)


@pytest.mark.parametrize(
    ("settings", "message", "passes"),
    [
        ({}, r"has 495 tokens, and sparsity starts at 12,288 \(min_tokens\)", 1),
        (ALWAYS | {"dense_layers": "0, -1"}, "dense_layers holds all 2 layers", 0),
        (ALWAYS | {"sparse_end": 0.0}, r"no step lies between sparse_start \(0\)", 0),
        ({"min_tokens": 0, "sparse_start": 0.99}, "no step lies between", 0),
    ],
)
def test_a_tuner_that_could_tune_nothing_stops_the_render(
    wan, method, piloted, models, settings, message, passes
):
    seen = []
    wan.model.model.diffusion_model.register_forward_pre_hook(lambda *_: seen.append(None))
    with pytest.raises(ValueError, match=f"could tune nothing: .*{message}"):
        wan.sample(piloted(wan.model, method("SpargeTuner"), **settings)[0], steps=4)
    assert len(seen) == passes and not any(models.iterdir())


def test_a_tuner_stops_for_a_later_patch_and_for_a_folder_that_takes_no_file(
    wan, method, piloted, models
):
    patched, _ = piloted(wan.model, method("SpargeTuner"), **ALWAYS)
    with pytest.raises(ValueError, match="another node takes this model's self-attention"):
        wan.sample(defined(patched, 495, lambda q, k, v, _: v))
    models.rmdir()
    models.touch()
    with pytest.raises(ValueError, match="cannot save in models/attention_pilot"):
        wan.sample(patched)


@pytest.mark.parametrize("window", [{"sparse_start": 0.4}, {"sparse_start": 0, "sparse_end": 0.4}])
def test_a_tuner_lets_either_of_two_samplers_have_the_sparse_steps(
    comfy, wan, method, piloted, models, window
):
    patched, _ = piloted(wan.model, method("SpargeTuner"), min_tokens=0, **window)
    text = [[wan.text, {}]]
    for part in ({"last_step": 1}, {"start_step": 1}):
        with torch.inference_mode():
            comfy.sample.sample(
                patched, wan.latent, 2, 1.0, "euler", "simple", text, text, wan.latent,
                disable_pbar=True, **part,
            )  # fmt: skip
    assert [path.name for path in models.iterdir()] == ["sparge.json"]


def test_a_model_keeps_its_file_when_the_nodes_run_anew(families, method, piloted, models):
    def tune(seed, bias=0.0):
        """Loads the model again, as ComfyUI does after another job."""
        torch.manual_seed(0)
        case = families.wan()
        case.model.model.diffusion_model.patch_embedding.bias.data += bias
        for block in case.model.model.diffusion_model.blocks:
            block.self_attn.norm_q.weight.data *= 4
        torch.manual_seed(seed)
        case.latent = torch.randn(1, 16, 8, 1, 1) * 3 + torch.randn(1, 16, 8, 16, 16)
        output = method("SpargeTuner", l1=0.2, block_size="64x64")
        case.sample(piloted(case.model, output, **ALWAYS)[0])
        return {path.name: files.load_thresholds(path) for path in models.iterdir()}

    first, both = tune(1), tune(2)
    (models / "sparge.json").unlink()
    second = tune(2)
    assert list(first) == list(both) == list(second) == ["sparge.json"] and both != second
    assert sorted(tune(2, bias=0.1)) == ["sparge.json", "sparge_2.json"]


def test_bad_values_are_refused_when_queued_and_links_are_let_through(nodes, method):
    tuner, chunks = nodes["SpargeTuner"].validate_inputs, nodes["ChunkAware"].validate_inputs
    assert "name must be a file name" in tuner(name="../elsewhere")
    assert "more than keep_frames (2)" in chunks(keep_frames=2, keep_sink=None, keep_near=3)
    assert tuner(name=None) is chunks(keep_frames=None, keep_sink=9, keep_near=9) is True
    with pytest.raises(ValueError, match="name must be a file name"):
        method("SpargeTuner", name="../elsewhere")


@pytest.mark.parametrize("selection", ["top_k", "cdf"])
def test_untuned_sparge(wan, method, piloted, selection):
    def attention(q, k, v, _):
        return exact(q, k, v, define.sparge(q, k, (64, 128), [0.005] * 2, **{selection: [0.6] * 2}))

    output = method("Sparge", selection=selection, keep=0.6, similarity=0.005, block_size="64x128")
    check(wan, piloted(wan.model, output, **ALWAYS)[0], defined(wan.model, 495, attention))


def test_a_file_for_another_model_is_refused_before_sampling(families, method, piloted, models):
    from attention_pilot.patterns import Sparge

    (models / "heads.json").write_text(
        json.dumps({f"0_{n // 3}_{n % 3}": [1, 1, 1] for n in range(6)})
    )
    files.save_thresholds(models / "layers.json", [Sparge(cdf=[0.5] * 2)] * 5)
    linears(models / "wide.safetensors", "blocks.{}.to_gate_compress", 2, (48, 48))
    linears(models / "proj.safetensors", "blocks.{}.attn1.attn_impl.proj_l", 2, (8, 8))
    wan = families.wan().model
    for model, node, inputs, message in [
        (
            wan,
            "SlidingTile",
            {"strategy": "heads.json"},
            "heads.json .* 3 heads, but this one has 2",
        ),
        (wan, "Sparge", {"thresholds": "layers.json"}, "of 5 layers, but this one has 2"),
        (wan, "Sparge", {"thresholds": "heads.json"}, "holds no Sparge thresholds"),
        (wan, "VideoSparse", {"weights": "wide.safetensors"}, r"\[48, 48\], .* needs \[32, 32\]"),
        (wan, "SparseLinear", {"weights": "proj.safetensors"}, r"\[8, 8\], .* needs \[16, 16\]"),
        (wan, "SparseLinear", {"weights": "wide.safetensors"}, "holds no proj_l weights"),
        (wan, "VideoSparse", {"weights": "../attention_pilot/wide.safetensors"}, "no such file"),
        (families.flux().model, "VideoSparse", {"weights": "wide.safetensors"}, "not to this Flux"),
        (families.sd15().model, "SpargeTuner", {}, "none was found in this UNetModel"),
    ]:
        with pytest.raises(ValueError, match=message):
            piloted(model, method(node, **inputs))


def test_a_changed_file_is_read_again(nodes, models):
    (models / "a.json").write_text("{}")
    before = nodes["SlidingTile"].fingerprint_inputs(strategy="a.json", tile_rows=8)
    assert nodes["SlidingTile"].fingerprint_inputs(strategy="a.json") == before
    (models / "a.json").write_text("{ }")
    assert nodes["SlidingTile"].fingerprint_inputs(strategy="a.json") != before


@pytest.mark.parametrize(
    "family",
    ["sd3", "flux", "qwen_image", "z_image", "wan_vace", "hunyuan_video", "ltx2", "minimax_h3",
     "kandinsky5", "cosmos", "cosmos_predict2"],
)  # fmt: skip
def test_layers_and_heads_are_counted_as_the_calls_show_them(families, family):
    from attention_pilot.nodes.blocks import Blocks
    from attention_pilot.nodes.layouts import Layouts

    case, layouts, seen = getattr(families, family)(), Layouts(), set()
    blocks = Blocks(case.model).for_method("The test")
    layouts.install(case.model)

    def spy(func, *args, **kwargs):
        call = read_call(Quality.EXACT, *args, **kwargs).call
        if (
            layouts.find(call, kwargs["transformer_options"]).tokens
            and blocks.now.layer is not None
        ):
            seen.add((blocks.now.layer, call.heads))
        return func(*args, **kwargs)

    case.model.model_options["transformer_options"][SLOT] = spy
    case.sample()
    assert seen and seen == {(layer, blocks.heads) for layer in range(blocks.layers)}

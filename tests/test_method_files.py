"""Strategies, thresholds and trained weights: as published, as people save them, and damaged."""

import codecs
import gzip
import json
import math
import os
import time
import zipfile

import pytest
import torch
from public_files import STRATEGY, THRESHOLDS, public
from safetensors.torch import save_file

from attention_pilot import files
from attention_pilot.patterns import SlidingTile, Sparge

WINDOWS = {
    f"{step}_{layer}_{head}": [1 + step, 1 + layer, 1 + head]
    for head in range(4)
    for step in range(2)
    for layer in range(3)
}
TUNED = [Sparge(cdf=[0.9, 1], similarity=[0.25, -1], sink=True), Sparge(0.3, block_size=(64, 128))]


def written(path, content):
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


def saved(path, tensors):
    (save_file if path.suffix == ".safetensors" else torch.save)(tensors, path)
    return path


def test_the_public_strategy():
    strategy = files.load_strategy(public(STRATEGY))
    assert (strategy.steps, strategy.layers, strategy.heads) == (50, 60, 24)
    stored = json.loads(gzip.decompress(public(STRATEGY).read_bytes()))
    for head, window in enumerate(strategy.windows(31, 17)):
        assert list(map(min, window, (5, 6, 10))) == stored[f"31_17_{head}"]
    for grid in [(30, 48, 80), (61, 68, 120)]:  # its dense steps are dense on a larger grid too
        assert SlidingTile(grid, window=strategy.windows(14, 0)).density == 1
        assert SlidingTile(grid, window=strategy.windows(15, 0)).density < 0.25


def test_the_public_thresholds():
    layers = files.load_thresholds(public(THRESHOLDS))
    stored = torch.load(public(THRESHOLDS), weights_only=True)
    assert [layer.heads for layer in layers] == [30] * 30
    for number, layer in enumerate(layers):
        name = f"transformer_blocks.{number}.attn1.inner_attention"
        sparse = stored[f"{name}.is_sparse"]
        assert torch.equal(torch.tensor(layer.cdf), stored[f"{name}.cdfthreshd"])
        similarity = torch.tensor(layer.similarity)
        assert torch.equal(similarity[sparse], stored[f"{name}.simthreshd1"][sparse])
        assert layer.sink and layer.block_size == (128, 64)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode(),
        lambda text: text.replace("3,\n", "3.0,\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: text.encode("utf-16-le"),
    ],
)
@pytest.mark.parametrize(("name", "pack"), [("a.json", bytes), ("A.JSON.GZ", gzip.compress)])
def test_json_as_people_save_it(tmp_path, resave, name, pack):
    path = written(tmp_path / name, pack(resave(json.dumps(WINDOWS, indent=2))))
    assert files.load_strategy(path).windows(1, 2) == ((2, 3, 1), (2, 3, 2), (2, 3, 3), (2, 3, 4))
    files.save_thresholds(tmp_path / "own.json", TUNED)
    written(path, pack(resave((tmp_path / "own.json").read_text())))
    assert files.load_thresholds(str(path)) == TUNED


def test_a_strategy_is_stretched_over_a_run_of_other_length(tmp_path):
    strategy = files.load_strategy(written(tmp_path / "a.json", WINDOWS))
    assert [strategy.windows(step, 0, 5)[0][0] for step in range(5)] == [1, 1, 1, 2, 2]
    with pytest.raises(ValueError, match="no layer 3 of 3"):
        strategy.windows(0, 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "damaged, or is not JSON"),
        (json.dumps(WINDOWS).encode()[:-9], "damaged, or is not JSON .*line 1"),
        (b"[" * 100_000, "damaged, or is not JSON"),
        (b"\x80\x02}q\x00.", "damaged, or is not JSON"),
        ([1, 2], "no strategy"),
        ({"nodes": []}, "'nodes' is not step_layer_head"),
        (WINDOWS | {"1_1_1": [3, 3]}, "Window 1_1_1 must be three positive integers"),
        (WINDOWS | {"1_1_1": [3, 0, 3]}, "Window 1_1_1 must be three positive integers"),
        (
            WINDOWS | {"999999_999999_999999": [3, 3, 3]},
            "lacks the window of step 0, layer 0, head 4",
        ),
    ],
    ids=range(9),
)
def test_a_bad_strategy_is_named(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"^mine.json: .*{message}"):
        files.load_strategy(written(tmp_path / "mine.json", content))


@pytest.mark.parametrize(
    ("load", "name"),
    [
        (files.load_strategy, "a.json"),
        (files.load_strategy, "a.gz"),
        (files.load_thresholds, "a.pt"),
    ],
)
def test_a_huge_file_is_refused_quickly(tmp_path, load, name):
    path = written(tmp_path / name, gzip.compress(b" " * (1 << 22)) * 2500)  # 10 GB unpacked
    if name != "a.gz":
        os.truncate(path, 40 << 20)
    start = time.process_time()
    with pytest.raises(ValueError, match="larger than 32 MiB"):
        load(path)
    assert time.process_time() - start < 2


def test_version_1_of_saved_thresholds_is_read(tmp_path):
    text = b"""{"format": "attention-pilot sparge thresholds", "version": 1, "layers": [
      {"top_k": null, "cdf": [0.9, 1.0], "similarity": [0.25, -1.0], "sink": true,
       "block_size": [128, 128]}, {"top_k": 0.3, "block_size": [64, 128]}]}"""
    assert files.load_thresholds(written(tmp_path / "a.json", text)) == TUNED


@pytest.mark.parametrize("version", ["1", 1.0])
def test_numbers_as_other_tools_write_them(tmp_path, version):
    files.save_thresholds(path := tmp_path / "a.json", TUNED)
    stored = json.loads(path.read_text(), parse_int=float) | {"version": version}
    assert files.load_thresholds(written(path, stored)) == TUNED


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version is 2, and this Attention Pilot reads 1"),
        ({"version": "2"}, "version is 2, and this Attention Pilot reads 1"),
        ({"version": True}, 'Its "version" must be 1, not true.$'),
        ({"version": None}, 'Its "version" must be 1, not null.$'),
        ({"version": 0}, 'Its "version" must be 1, not 0.$'),
        ({"layers": [{"cdf": 1, "block_size": [True, True]}]}, "must be two positive integers"),
        ({"layers": [{"cdf": 1, "block_size": [64.5, 64]}]}, "must be two positive integers"),
        ({"layers": [{"cdf": 1, "block_size": [1e300, 64]}]}, "limited to 16,777,216"),
        ({"layers": [{"cdf": 10**400}]}, "cdf must be from 0 to 1"),
        ({"format": None}, "holds no Sparge thresholds"),
        ({"layers": []}, 'no list of "layers"'),
        ({"layers": [{"cdf": 1}, {"cdf": [0.5, "0.6"]}]}, "Layer 1: cdf must be from 0 to 1"),
        ({"layers": [{"cdf": 1, "sink": "no"}]}, "Layer 0: sink must be true or false"),
        ({"layers": [{"cfd": 1}]}, "Layer 0: Its settings must be among top_k, cdf"),
    ],
)
def test_bad_thresholds_are_named(tmp_path, change, message):
    files.save_thresholds(path := tmp_path / "a.json", TUNED)
    assert os.listdir(tmp_path) == ["a.json"]
    with pytest.raises(ValueError, match=message):
        files.load_thresholds(written(path, json.loads(path.read_text()) | change))


def tuned_checkpoint(*modules):
    tensors = {}
    for number, module in enumerate(modules):
        vectors = {"is_sparse": [True, False], "cdfthreshd": [number / 16, 0.5]}
        vectors |= {"simthreshd1": [0.25, 1.0], "pvthreshd": [3.0, 50.0]}
        tensors |= {f"{module}.inner_attention.{k}": torch.tensor(x) for k, x in vectors.items()}
    return dict(sorted(tensors.items()))


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_the_authors_thresholds_come_in_the_order_of_the_layers(tmp_path, name):
    modules = [f"transformer_blocks.{n}.attn" for n in range(12)]
    modules += [f"single_transformer_blocks.{n}.attn" for n in range(2)]
    layers = files.load_thresholds(saved(tmp_path / name, tuned_checkpoint(*modules)))
    assert [layer.cdf for layer in layers] == [(n / 16, 1) for n in range(14)]


def test_incomplete_thresholds_are_named(tmp_path):
    tensors = tuned_checkpoint("blocks.0.attn1", "blocks.2.attn1")
    with pytest.raises(ValueError, match=r"lacks blocks\.N\.attn1\.inner_attention, N = 1"):
        files.load_thresholds(saved(tmp_path / "a.pt", tensors))
    tensors = tuned_checkpoint("blocks.0.attn1")
    del tensors["blocks.0.attn1.inner_attention.cdfthreshd"]
    with pytest.raises(ValueError, match="Layer 0 lacks cdfthreshd"):
        files.load_thresholds(saved(tmp_path / "a.pt", tensors))


@pytest.mark.parametrize("name", ["a.safetensors", "a.pth"])
@pytest.mark.parametrize(
    ("load", "module", "biased"),
    [
        (files.load_projections, "blocks.{}.self_attn.attn_op.local_attn.proj_l", True),
        (files.load_projections, "model.diffusion_model.blocks.{}.attn1.attn_impl.proj_l", True),
        (files.load_gates, "blocks.{}.to_gate_compress", True),
        (files.load_gates, "transformer_blocks.{}.attn.to_gate_compress", False),
    ],
)
def test_weights_in_each_layout(tmp_path, name, load, module, biased):
    tensors = {"blocks.0.ffn.weight": torch.ones(3)}
    tensors["token_refiner.blocks.0.attn.to_gate_compress.weight"] = torch.ones(4, 4)
    for block in range(11):
        tensors[f"{module.format(block)}.weight"] = torch.full((4, 4), block + 0.5)
        if biased:
            tensors[f"{module.format(block)}.bias"] = torch.full((4,), -block - 0.5)
    found = load(saved(tmp_path / name, tensors))
    assert [weight[0, 0] for weight, _ in found] == [block + 0.5 for block in range(11)]
    assert all(torch.equal(b, -w[0]) if biased else b is None for w, b in found)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"blocks.2.to_gate_compress.weight": torch.eye(4)}, "lacks to_gate_compress of block 1"),
        ({"blocks.1.to_gate_compress.bias": torch.ones(4)}, "block 1 has no weight matrix"),
        ({"blocks.0.to_gate_compress.bias": torch.ones(5)}, r"\[4, 4\] but a bias of \[5\]"),
        ({"blocks.0.to_gate_compress.scale_weight": torch.ones(1)}, "a quantised layer or a LoRA"),
        ({"blocks.0.to_gate_compress.weight": torch.eye(4).char()}, "a quantised layer or a LoRA"),
        ({"blocks.0.to_gate_compress.bias": torch.full((4,), math.nan)}, "NaN or infinity"),
        ({"net.blocks.0.to_gate_compress.weight": torch.eye(4)}, "under two names"),
    ],
)
def test_bad_weights_are_named(tmp_path, change, message):
    tensors = {"blocks.0.to_gate_compress.weight": torch.eye(4)} | change
    with pytest.raises(ValueError, match=message):
        files.load_gates(saved(tmp_path / "a.safetensors", tensors))


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt"])
@pytest.mark.parametrize("load", [files.load_projections, files.load_thresholds])
def test_a_wrong_missing_or_cut_file_is_named(tmp_path, name, load):
    with pytest.raises(ValueError, match=f"{name}: There is no such file"):
        load(tmp_path / name)
    path = saved(tmp_path / name, {"blocks.0.to_gate_compress.weight": torch.eye(40)})
    with pytest.raises(ValueError, match=f"{name}: It holds no (proj_l|Sparge)"):
        load(path)
    with pytest.raises(ValueError, match=f"{name}: It is damaged"):
        load(written(path, path.read_bytes()[:-100]))


def test_a_flipped_bit_never_loads_as_other_thresholds(tmp_path):
    path = saved(tmp_path / "a.pt", tuned_checkpoint("blocks.0.attn1"))
    whole, expected, refused = path.read_bytes(), files.load_thresholds(path), 0
    for place in range(0, len(whole), 3):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << place % 8
        try:
            assert files.load_thresholds(written(path, bytes(damaged))) == expected
        except ValueError:
            refused += 1
    assert refused > 100


def test_damaged_or_repacked_weights_are_refused(tmp_path):
    weight = torch.full((4, 4), 1.5)
    path = saved(tmp_path / "a.pt", {"blocks.0.to_gate_compress.weight": weight})
    with (
        zipfile.ZipFile(path) as plain,
        zipfile.ZipFile(tmp_path / "b.pt", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    with pytest.raises(ValueError, match="its archive has been compressed"):
        files.load_gates(tmp_path / "b.pt")
    flipped = path.read_bytes().replace(weight.numpy().tobytes(), (weight / 2).numpy().tobytes())
    with pytest.raises(ValueError, match=r"It is damaged.*CRC"):
        files.load_gates(written(path, flipped))


def test_a_file_saved_without_checksums_is_read(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        path = saved(tmp_path / "a.pt", tuned_checkpoint("blocks.0.attn1"))
    finally:
        torch.serialization.set_crc32_options(True)
    assert files.load_thresholds(path)[0].similarity == (0.25, -1)


def test_a_pickle_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(ValueError, match=r"not a PyTorch file of tensors alone\.$"):
        files.load_thresholds(saved(tmp_path / "a.pt", {"x": Trap()}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("again", ["0_0_0", "0_00_0"])
def test_a_repeated_key_is_refused(tmp_path, again):
    (path := tmp_path / "twice.json").write_text(f'{{"0_0_0": [1, 1, 1], "{again}": [3, 3, 3]}}')
    with pytest.raises(ValueError, match=f"twice.json: It has the key '{again}' more than once"):
        files.load_strategy(path)

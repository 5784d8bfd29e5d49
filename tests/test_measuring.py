"""The measuring scripts at a tiny size, with made-up activations in place of the encoder's."""

from functools import partial

import hard_cases
import projection
import pytest
import torch
from hard_activations import CASES, Size, video
from torch.nn.functional import scaled_dot_product_attention as exact_attention

from attention_pilot.benchmarks import timing

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, run the scripts themselves"),
    pytest.mark.xdist_group("measuring"),
]
PEER = "A peer"


def tables(capsys):
    """Each printed table, as its cells by row and by column."""
    found = []
    for block in capsys.readouterr().out.split("\n\n"):
        lines = [line[2:-2].split(" | ") for line in block.splitlines() if line.startswith("| ")]
        if lines:
            found.append({x[0]: dict(zip(lines[0], x, strict=True)) for x in lines[1:]})
    return found


@pytest.fixture
def whole_renders(comfy_device, monkeypatch, sparsity_pays):
    """Runs that script. Its one peer is exactly a quarter off."""
    import calls
    import contenders
    import real_set
    import whole_renders

    class Encoder:
        device = "cpu"

        def __init__(self, *_):
            self.activations = lambda clip: list(video(Size(4, (4, 16, 16), 64)))

    monkeypatch.setattr(real_set, "Encoder", Encoder)
    monkeypatch.setattr(real_set, "read_clip", lambda path: torch.zeros(1))
    monkeypatch.setattr(timing, "_MILLISECONDS_A_ROUND", 0.001)
    monkeypatch.setattr(timing, "_ROUNDS", 1)
    monkeypatch.setattr(calls, "_WARM_UP", 1)
    monkeypatch.setattr(calls.kernel_times, "_CALLS", 1)
    for module in (calls, contenders):
        monkeypatch.setattr(
            module, "dense_peers", lambda: {PEER: lambda *qkv: 1.25 * exact_attention(*qkv)}
        )
    return lambda *words: whole_renders.on_the_real_set(
        whole_renders.read_options(["clip", *words])
    )


def test_a_call_with_references_is_timed_judged_and_profiled(whole_renders, capsys):
    whole_renders("--calls", "1x640+384", "--profile")
    times, *profiles = tables(capsys)
    peer, sparse, kept = (times[x] for x in (PEER, "balanced", "balanced, references dense"))
    assert peer["Error"] == peer["References' rows"] == "0.2500"
    ratio = float(peer["ms"]) / float(sparse["ms"])
    assert float(sparse[f"Over {PEER}"]) == pytest.approx(ratio, abs=0.01)
    queued = float(peer["Queued, ms"]) / float(sparse["Queued, ms"])
    assert float(peer["Speed-up"]) == 1
    assert float(sparse["Speed-up"]) == pytest.approx(queued, abs=0.01)
    assert float(kept["References' rows"]) < 0.001 < float(sparse["References' rows"]) < 0.1
    assert int(sparse["Density"][:-1]) < int(kept["Density"][:-1])
    shares = [sum(float(row["Share"][:-1]) for row in each.values()) for each in profiles]
    assert shares == pytest.approx([100, 100], abs=3)


@pytest.mark.parametrize("name", ["h3", "ltx2"])
def test_whole_steps_get_the_activations(whole_renders, capsys, monkeypatch, name):
    import full_size
    import real_set

    narrow = {
        "h3": {"hidden_size": 32, "ffn_hidden_size": 32, "time_embed_hidden_size": 32,
               "time_embed_dim": 32},
        "ltx2": {"cross_attention_dim": 128, "audio_cross_attention_dim": 64,
                 "audio_num_attention_heads": 1, "caption_channels": 24,
                 "connector_num_attention_heads": 2, "connector_attention_head_dim": 12},
    }[name]  # fmt: skip
    build = partial(getattr(full_size, name), 2, (3, 6, 8), 9, num_attention_heads=1, **narrow)
    monkeypatch.setitem(real_set.RENDERS, name, build)
    whole_renders("--models", name, "--steps", "1", "1+1")
    _, table = tables(capsys)
    assert (table[PEER]["Error"], table["exact"]["Error"]) == ("0.2500", "0.0000")
    assert all(float(row["ms a step"]) > 2 * float(row["ms a call"]) for row in table.values())


def test_the_ceilings_table_has_every_case(sparsity_pays, capsys):
    hard_cases.main(["--seeds", "1", "--heads", "1", "--grid", "4", "16", "16", "--dim", "32"])
    (table,) = tables(capsys)
    assert list(table) == list(CASES)
    assert any(row["Sparse calls"] == "1" for row in table.values())
    assert all(float(row["Worst call"]) <= float(row["Worst frame"]) for row in table.values())


def test_a_faint_frame_that_is_wrong_counts_against_the_frames_only(monkeypatch, capsys):
    def attention(session, q, k, v, **_):
        out = exact_attention(q, k, v)
        out[:, :, -64:] *= 1.2
        return out

    monkeypatch.setattr("attention_pilot.Session.attention", attention)
    hard_cases.print_table(["fade"], Size(2, (16, 8, 8), 32), "balanced", 2)
    row = tables(capsys)[0]["fade"]
    assert row["Worst frame"] == "0.2000"
    assert (row["Over the ceiling"], row["A frame over 2.5 times it"]) == ("0", "2")


def test_the_projection_follows_from_the_bytes_and_the_products(capsys):
    pytest.importorskip("triton")
    heads, tokens = 2, 16_384
    projection.main([f"{heads}x{tokens}", "--density", "0.25", "--kernels"])
    (table,) = tables(capsys)
    call, dense, column = table["The call, at 25%"], table["Dense"], "RTX 5070, projected ms"
    products = 1000 * 4 * heads * tokens**2 * 128 / (0.75 * 247e12)
    assert products < float(dense[column]) < 1.2 * products
    assert float(table["attend"][column]) == pytest.approx(products * (0.25 + 1 / 32), abs=0.01)
    assert float(table["gather_key_runs"]["DRAM / q"]) == pytest.approx(3.3, abs=0.1)
    assert int(call["Launches"]) == int(table["Around the attention kernel"]["Launches"]) + 1
    assert {"fit_ridge", "compare_rows"} < set(table)

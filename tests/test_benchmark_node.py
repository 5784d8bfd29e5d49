"""The benchmark node, on a tiny Wan in real ComfyUI code."""

import math
import re

import pytest
import torch
from PIL import ImageColor

from attention_pilot.nodes.benchmark import chart
from attention_pilot.nodes.benchmark.results import Results, Row
from attention_pilot.nodes.benchmark.trials import parse_trials
from attention_pilot.nodes.method import Method
from attention_pilot.nodes.patch import patch
from attention_pilot.patterns import Sparge, TopK
from attention_pilot.session.settings import Settings

pytestmark = pytest.mark.xdist_group("comfyui")
TOO_SMALL = "this render has 960 tokens, and sparsity starts at 12,288 (min_tokens)"


@pytest.fixture(scope="module")
def wan(comfy):
    import weightless

    return weightless.wan(heads=2, layers=2, head_dim=32)


@pytest.fixture
def benchmark(wan):
    import weightless

    from attention_pilot.nodes.benchmark.compare import compare
    from attention_pilot.nodes.benchmark.sampling import Sampling

    @torch.inference_mode()
    def benchmark(text, model=wan, pattern=None, warm_up=1, sampler="euler", patched=None):
        prompt, latent = weightless.conditioning(20), {"samples": weightless.latent(17, 192, 256)}
        sampling = Sampling(prompt, prompt, latent, 7, 3, 1.0, sampler, "simple")
        return compare(model, sampling, parse_trials(text), pattern, warm_up, None, patched)

    return benchmark


class Halves(Method):
    title, scheduled = "Halves", False

    def pattern(self, call, place):
        return TopK(0.5) if call.seqlen_q == call.seqlen_k else "cross-attention"


def test_each_setting_is_compared_with_stock_from_the_same_noise(benchmark, comfy, wan):
    import weightless

    text = "PyTorch exact\nPyTorch exact density=0.2 min_tokens=512\nSparge exact"
    results, latents = benchmark(text, sampler="euler_ancestral")
    prompt, empty = weightless.conditioning(20), weightless.latent(17, 192, 256)
    with torch.inference_mode():
        stock = comfy.sample.sample(
            wan, comfy.sample.prepare_noise(empty, 7), 3, 1.0, "euler_ancestral", "simple",
            prompt, prompt, empty, seed=7, disable_pbar=True,
        )  # fmt: skip
    assert len(latents) == 5 and torch.equal(latents[0]["samples"], stock)
    for row, latent in zip(results.rows, latents, strict=True):
        expected = float((latent["samples"] - stock).norm() / stock.norm())
        assert row.difference == pytest.approx(expected, rel=1e-3) and row.seconds > 0
    exact, sparse, _ = results.trials
    assert 0 < results.floor.difference < 1e-4 and exact.difference < 1e-4 < sparse.difference
    assert "density" in sparse.ran and "density" not in exact.ran
    assert [row.fell_back for row in results.trials] == [False, False, True]
    assert [row.not_applied for row in results.trials] == [None, None, "Sparge never ran"]
    assert "Sparge exact: Sparge: not installed." in results.table()
    assert "optimized_attention_override" not in wan.model_options["transformer_options"]


def test_the_floor_is_another_kernel_whichever_is_stock(comfy):
    from comfy.ldm.modules.attention import attention_pytorch, attention_sub_quad

    from attention_pilot.nodes.benchmark.floor import OtherKernel

    q, k, v = torch.randn(3, 1, 700, 64)
    for stock in (attention_pytorch, attention_sub_quad):
        out, expected = OtherKernel()(stock, q, k, v, heads=2), stock(q, k, v, heads=2)
        assert not torch.equal(out, expected) and torch.allclose(out, expected, atol=1e-5)


def test_a_pattern_serves_only_the_lines_that_name_it(benchmark):
    results, _ = benchmark("PyTorch exact\nPyTorch exact pattern", pattern=Halves(), warm_up=0)
    without, with_it = results.trials
    assert without.difference < 1e-4 < with_it.difference
    assert "no warm-up" in results.table()


def test_a_setting_that_never_applied_is_marked_and_takes_no_credit(benchmark):
    sparse = "PyTorch exact density=0.2 min_tokens=512"
    lines = ["Auto high density=0.1", "Auto fastest", f"{sparse} sparse_start=1"]
    results, _ = benchmark("\n".join([*lines, f"{sparse} dense_layers=7-9"]), warm_up=0)
    assert [row.not_applied for row in results.trials] == [
        *[f"never went sparse: {TOO_SMALL}"] * 2,
        "never went sparse: no step of this sampler lies between sparse_start and sparse_end",
        "dense_layers names none of the layers 0-1",
    ]
    assert results.table().startswith("No setting can be ranked.")
    assert len(re.findall(r"\| +- \|[^|]+\|[^|]+ \(not applied\)\n", results.table())) == 4


def test_a_patched_model_is_timed_as_it_is(benchmark, wan):
    piloted = patch(wan, Settings("PyTorch", "exact", density=0.2, min_tokens=512))
    results, latents = benchmark("PyTorch exact density=0.2 min_tokens=512", patched=piloted)
    theirs, ours = results.trials
    assert theirs.name == "Your patched model" and theirs.not_applied is None
    assert theirs.difference == ours.difference > 1e-4 and len(latents) == 4
    idle = benchmark("PyTorch exact", patched=wan.clone(), warm_up=0)[0].trials[0]
    assert idle.not_applied == "its result is exactly that of stock"
    too_small = patch(wan, Settings("PyTorch", "exact", density=0.2))
    dense = benchmark("PyTorch exact", patched=too_small, warm_up=0)[0].trials[0]
    assert dense.not_applied == f"never went sparse: {TOO_SMALL}"


@pytest.mark.parametrize(
    ("keep", "similarity", "why"),
    [
        (0.5, -1, None),
        (0.5, 0.99, "the pattern kept every block"),
        (1, -1, "never went sparse: it keeps every block"),
    ],
)
def test_a_pattern_that_keeps_every_block_is_not_ranked(benchmark, keep, similarity, why):
    from attention_pilot.nodes.methods.sparge import SpargeMethod

    method = SpargeMethod(Sparge(keep, similarity=similarity))
    results, _ = benchmark("PyTorch exact pattern min_tokens=512", pattern=method, warm_up=0)
    (row,) = results.trials
    assert row.not_applied == why and (row.difference < 1e-4) == bool(why)


def test_a_late_refusal_keeps_the_other_rows(benchmark, tmp_path, monkeypatch):
    from attention_pilot.nodes.methods import sparge_tuner

    monkeypatch.setattr(sparge_tuner, "_folder", lambda: tmp_path)
    tuner = sparge_tuner.SpargeTunerMethod(0.1, (128, 128), "mine")
    results, latents = benchmark("PyTorch exact\nAuto high pattern\nPyTorch high", pattern=tuner)
    assert [row.name for row in results.trials] == ["PyTorch exact", "PyTorch high"]
    assert len(latents) == len(results.rows)
    assert "Auto high pattern failed: The Sparge Tuner could tune nothing: " in results.table()


def test_the_noise_is_measured_on_stock_before_and_after(benchmark, monkeypatch):
    from attention_pilot.nodes.benchmark.sampling import Sampling

    run, seconds = Sampling.run, iter([10, 2.0, 10, 8, 2.3, 10, 2.0, 10, 8, 2.0])
    monkeypatch.setattr(Sampling, "run", lambda *args: (run(*args)[0], next(seconds)))
    unsteady, steady = (benchmark("PyTorch exact", warm_up=0)[0].table() for _ in range(2))
    assert "Times within 30% count as the same" in unsteady and "1.25x" not in unsteady
    assert steady.startswith("Row 3 is fastest, at 1.25x.") and "within 3% count" in steady


@pytest.mark.parametrize(
    ("trials", "verdict", "speed_ups"),
    [
        ([(9.8, 0.1), (12.5, 0.1)], "Nothing that applied is faster than stock.", "same 0.80x"),
        ([(5.1, 0.1), (8, 0.1), (5, 0.1)], "Rows 3 and 5 tie for fastest.", "1.96x 1.25x 2.00x"),
        ([(2, math.nan), (5, 0.1)], "Row 4 is fastest, at 2.00x.", "5.00x 2.00x"),
        ([(2, 0.1, "never ran"), (5, 0.1)], "Row 4 is fastest, at 2.00x.", "- 2.00x"),
    ],
)
def test_only_clear_gains_are_ranked(trials, verdict, speed_ups):
    rows = [Row("Trial", seconds, moved, "", False, *why) for seconds, moved, *why in trials]
    results = Results(Row("Stock", 10, 0, ""), Row("Floor", 1, 0.01, ""), rows, "CPU", [])
    assert results.verdict() == verdict
    assert [results.figures(row)[1] for row in rows] == speed_ups.split()


def test_one_bar_covers_every_run(benchmark, comfy, monkeypatch):
    seen = []
    monkeypatch.setattr(
        comfy.utils.ProgressBar, "update_absolute", lambda bar, n: seen.append((n, bar.total))
    )
    benchmark("PyTorch exact")
    assert seen == [(done, 14) for done in range(1, 15)]


def test_what_cannot_be_compared_is_refused(benchmark, wan):
    with pytest.raises(ValueError, match="from before that node"):
        benchmark("Auto fast", model=patch(wan, Settings("PyTorch")))
    with pytest.raises(ValueError, match="none is connected"):
        benchmark("Auto high pattern")
    with pytest.raises(ValueError, match="no line of settings uses it"):
        benchmark("Auto high", pattern=Halves())


def test_audio_and_video_count_together(comfy):
    from attention_pilot.nodes.benchmark.sampling import difference

    def latent(audio):
        return {"samples": comfy.nested_tensor.NestedTensor([torch.ones(1, 3, 5), audio])}

    assert difference(latent(torch.zeros(1, 1)), latent(torch.ones(1, 1))) == 0.25


def test_settings_are_read_generously():
    text = (
        "# first\n\ntriton_sparse, FAST  dense_layers = 0, 2-3, Density=.2 # why\nauto high Pattern"
    )
    first, second = parse_trials(text)
    assert first.settings == Settings("Triton-sparse", "fast", density=0.2, dense_layers="0, 2-3")
    assert second.name == "Auto high pattern" and second.with_pattern and not first.with_pattern
    (switched,) = parse_trials("Auto fast dense_start=True dense_references=false")
    assert switched.settings == Settings("Auto", "fast", dense_start=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n# nothing", "settings is empty"),
        ("Auto fast\nbalanced", r"line 2 \(balanced\): Begin with a backend and a quality"),
        ("Auto quick", "Unknown quality 'quick'"),
        ("Auto fast densty=0.2", "Unknown input 'densty'. Choose from: density"),
        ("Auto fast density=half", "density must be a number"),
        ("Auto fast density=20", "density must be from 0 to 1"),
        ("Auto fast min_tokens=0.5", "min_tokens must be a whole number"),
        ("Auto fast density=0.1 density=0.2", "given twice"),
        ("Auto fast min_tokens=-5", "min_tokens must be"),
        ("Auto fast dense_layers=0 pattern", "Put the word pattern right after the quality"),
        ("Auto fast pattern=yes", "Put the word pattern right after the quality"),
        ("Auto fast pattern density=0.2", "density would be ignored"),
        ("Sage fast sparse_start=0", "sparse_start would be ignored"),
        ("Auto fast density=1 min_tokens=0", "min_tokens would be ignored"),
        ("Auto fast dense_start=maybe", "dense_start must be true or false"),
        ("Sage fast dense_references=true", "dense_references would be ignored"),
        ("Auto fast density=0.2 dense_start=true", "dense_start would be ignored"),
        ("Auto fast\n" * 13, "13 lines"),
    ],
)
def test_bad_settings_are_named(text, message):
    with pytest.raises(ValueError, match=message):
        parse_trials(text)


def drawn(seconds, difference, floor=0.02):
    rows = Row("Stock", 10, 0, ""), Row("Floor", 11, floor, "")
    return chart.chart(Results(*rows, [Row("Trial", seconds, difference, "")], "CPU", []))[0]


def middle(image, colour):
    """The mean row and column of a colour, above the legend."""
    wanted = torch.tensor(ImageColor.getrgb(colour)) / 255
    return (image[:450] == wanted).all(-1).nonzero().float().mean(0)


def test_the_chart_puts_faster_left_and_further_up():
    near, far = (middle(drawn(*at), chart.TRIAL_COLOUR) for at in ((8, 0.005), (3, 0.018)))
    assert far[0] < near[0] - 100 and far[1] < near[1] - 100
    low, high = (middle(drawn(5, 0.1, floor), chart.FLOOR_COLOUR) for floor in (0.01, 0.08))
    assert high[0] < low[0] - 100


def test_a_long_label_keeps_its_end():
    def image(end):
        name = f"Triton-sparse fastest density=0.25 dense_layers={'10,' * 40}{end}"
        rows = Row("Stock", 10, 0, ""), Row("Floor", 11, 0.01, "")
        return chart.chart(Results(*rows, [Row(name, 5, 0.1, "")] * 4, "CPU", []))[0]

    one, other = image(1), image(2)
    changed = (one != other).any(-1).nonzero()
    assert changed[:, 1].max() < 580, "the label runs into the figures"
    assert changed[:, 0].max() > len(one) - 100, "the last label is cut off"


def test_the_chart_leaves_out_a_latent_that_is_not_finite():
    image = drawn(5, math.nan, floor=math.inf)
    assert middle(image, chart.TRIAL_COLOUR).isnan().all()
    assert middle(image, chart.STOCK_COLOUR).isfinite().all()

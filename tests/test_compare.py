"""The server side of the panel's Compare, and what a copied report says of the machine."""

import subprocess
import time

import pytest
import torch
import yaml
from pack_plugin import ROOT

from attention_pilot.core.clock import setting_up
from attention_pilot.nodes.page import machine


@pytest.fixture
def timed(comfy):
    """`timed(model)` gives a model with a stopwatch, and the list of its laps."""
    from attention_pilot.nodes.compare.stopwatch import Stopwatch

    def timed(model):
        laps = []
        return Stopwatch(laps.append).patch(model), laps

    return timed


@pytest.fixture
def row(comfy, monkeypatch, tmp_path):
    import folder_paths

    from attention_pilot.nodes.compare.frames import Frames
    from attention_pilot.nodes.compare.rows import Take, Takes
    from attention_pilot.nodes.compare.stopwatch import Lap

    monkeypatch.setattr(folder_paths, "temp_directory", str(tmp_path))
    takes = Takes()

    def row(quality, images, seconds=1.0, seed=0, fps=None, comparison="one"):
        take = Take(comparison, quality, [Lap(seconds / 2, seed)] * 2)
        return takes.row(take, Frames.of(images, fps), [])

    return row


@pytest.mark.parametrize("sampler", ["euler_ancestral", "uni_pc", "ddpm"])
def test_the_warm_up_leaves_the_result_as_it_is(wan, sample, timed, sampler):
    """Without a seed, two of these draw from torch's own generator."""
    model, laps = timed(wan)
    assert torch.equal(sample(model, 3, sampler)[0], sample(wan, 3, sampler)[0])
    assert len(laps) == 1


@pytest.mark.parametrize("family", ["minimax_h3", "ltx2", "wan_i2v"])
def test_it_does_so_with_sound_and_guidance_and_through_the_node(comfy, node, timed, family):
    import families

    case = getattr(families, family)()
    piloted = node(case.model)
    model, laps = timed(piloted)
    assert torch.equal(case.sample(model, 2, cfg=2.0), case.sample(piloted, 2, cfg=2.0))
    assert len(laps) == 1


def test_an_earlier_cache_takes_the_warm_up_for_a_run_of_its_own(wan, sample, timed):
    from comfy_extras.nodes_easycache import EasyCacheNode

    cached = EasyCacheNode.execute(wan, 3.0, 0.0, 1.0, False)[0]
    expected = sample(cached, 6)[0]
    assert not torch.equal(expected, sample(wan, 6)[0])
    assert torch.equal(sample(timed(cached)[0], 6)[0], expected)


def test_loading_and_compiling_are_not_timed(wan, sample, timed, monkeypatch):
    skipped, real, passes = [0.0], time.perf_counter, []
    monkeypatch.setattr(time, "perf_counter", lambda: real() + skipped[0])

    def slow(executor, *args, **kwargs):
        skipped[0] += 1000 if passes else 1e6  # the first reads the weights
        passes.append(1)
        with setting_up():
            skipped[0] += 1e5
        return executor(*args, **kwargs)

    model = wan.clone()
    model.add_wrapper("apply_model", slow)
    model, laps = timed(model)
    sample(model, 3, seed=7)
    assert [(int(lap.seconds / 1000), lap.seed) for lap in laps] == [(3, 7)]


def test_a_row_has_the_speed_up_and_the_psnr(row):
    grey = torch.full((2, 8, 8, 3), 100 / 255)
    assert row("stock", grey, 6)["figures"] == ["6.00 s", "-", "-"]
    assert row("exact", grey, 6.1)["figures"] == ["6.10 s", "same", "identical"]
    other = grey.clone()
    other[1] += 10 / 255  # a mean squared error of 50
    assert row("fast", other, 4)["figures"] == ["4.00 s", "1.50x", "31.1 dB"]
    assert row("fast", grey[:1])["figures"][2] == "other size"


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({"seed": 1}, "changed the seed"),
        ({"comparison": "another"}, "no result without the node"),
        ({"images": torch.full((1, 8, 8, 3), torch.nan)}, "NaN"),
    ],
)
def test_a_row_that_cannot_be_compared_has_no_psnr_and_says_why(row, change, warning):
    row("stock", images := torch.rand(1, 8, 8, 3))
    told = row("fast", **{"images": images} | change)
    assert told["figures"][2] == "-" and warning in told["warnings"][0]


@pytest.mark.parametrize(
    ("count", "fps", "endings"),
    [(1, 24, [".png"]), (3, None, [".png"] * 3), (3, 23.976, [".mp4"]), (9, None, [".mp4"])],
)
def test_a_batch_is_pictures_or_a_clip_at_any_size(row, tmp_path, count, fps, endings):
    files = row("stock", torch.rand(count, 33, 35, 4), fps=fps)["files"]
    paths = [tmp_path / file["subfolder"] / file["filename"] for file in files]
    assert [path.suffix for path in paths if path.stat().st_size] == endings


def test_the_commit_is_gits_however_it_is_stored(tmp_path):
    def git(*arguments):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@b.invalid", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    assert machine.commit(tmp_path) is None
    git("init", "-q")
    git("commit", "-q", "--allow-empty", "-m", "a")
    for change in (["status"], ["pack-refs", "--all"], ["checkout", "-q", "--detach"]):
        git(*change)
        assert machine.commit(tmp_path) == git("rev-parse", "HEAD")[:10]


def test_launch_flags_keep_only_values_that_cannot_be_private():
    given = (
        "--fast fp16_accumulation --reserve-vram=1.5 --listen 10.0.0.2 --output-directory=client"
    )
    assert machine.launch_flags(given.split()) == (
        "--fast fp16_accumulation --reserve-vram 1.5 --listen <hidden> --output-directory <hidden>"
    )


def test_the_issue_form_names_the_pages_buttons():
    text = (ROOT / ".github" / "ISSUE_TEMPLATE" / "report.yml").read_text("utf-8")
    scripts = "".join(path.read_text("utf-8") for path in (ROOT / "web").glob("*.js"))
    named = yaml.safe_load(text)["body"][0]["attributes"]["value"].split("**")[1::2]
    assert named and all(f'"{label}"' in scripts for label in named)

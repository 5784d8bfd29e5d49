"""Auto's decisions, with stand-ins for the backends and a clock that only they advance."""

import contextlib
import itertools
from types import SimpleNamespace

import pytest
import torch
from in_comfyui import attended
from oracle import exact, head_errors, qkv
from stand_ins import KITCHEN, sage

import attention_pilot as ap
from attention_pilot.backend_loader.backends.bundled import Triton
from attention_pilot.backend_loader.backends.kitchen import Kitchen
from attention_pilot.backend_loader.backends.pytorch import Fused
from attention_pilot.backend_loader.backends.sage import Sage
from attention_pilot.core import clock
from attention_pilot.core.choices import Choice, Quality
from attention_pilot.core.inputs import validated_inputs
from attention_pilot.dispatch import autotune, benchmark, timings
from attention_pilot.dispatch.context import DispatchContext, Host
from attention_pilot.dispatch.health import BackendHealth
from attention_pilot.report.records import HOST

TENSORS = qkv(256, 256, heads=4, dtype=torch.float16)
WORK = 4 * 256 * 256 * 64


class Track:
    """`seconds` is what each backend takes for a call of TENSORS' size."""

    def __init__(self, monkeypatch):
        self.now, self.seconds, self.runs, self._patch = 0.0, {}, [], monkeypatch
        monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: self.now))
        for backend in (Sage, Kitchen, Fused, Triton):
            monkeypatch.setattr(backend, "run", self._timed(backend.title))

    def _timed(self, title):
        return lambda backend, call: self.run(title, call)

    def run(self, title, call):
        seconds = self.seconds[title]
        seconds = seconds(call) if callable(seconds) else seconds
        self.now += seconds * call.work / WORK
        self.runs.append(title)
        return exact(call.q, call.k, call.v).to(call.q.dtype)

    def restart(self):
        self._patch.setattr(timings, "_known", {})
        self.runs.clear()

    def host(self, is_exact, **options):
        return Host("stock", lambda call: self.run("host", call), is_exact, **options)


def route(call, host=None):
    context = DispatchContext(Choice.AUTO, ap.Report(), BackendHealth(), {})
    return autotune.route(call, context, host)


@pytest.fixture
def track(pretend, site, monkeypatch):
    pretend("sm89")
    site.add("sageattention", sage(), "2.2.0")
    site.add("comfy_kitchen", KITCHEN)
    track = Track(monkeypatch)
    track.seconds = {"Sage": 0.004, "Kitchen": 0.005, "PyTorch": 0.008, "Triton-sparse": 0.006}
    return track


def winner(quality="balanced", tensors=TENSORS, **options):
    ap.attention(*tensors, quality=quality, report=(report := ap.Report()), **options)
    return next(iter(report.calls)).split()[0]


@pytest.mark.parametrize("fastest", ["Sage", "Kitchen", "PyTorch", "Triton-sparse"])
def test_the_fastest_backend_runs(track, fastest):
    track.seconds[fastest] = 0.0039
    assert winner() == fastest


@pytest.mark.parametrize(("scale", "fastest"), [(1, "Sage"), (0.1, "Sage"), (0.04, "PyTorch")])
def test_on_a_long_call_the_winner_is_the_fastest_under_a_lasting_load(track, scale, fastest):
    def throttled(title, seconds):
        def cost(call):
            in_a_row = len(list(itertools.takewhile(title.__eq__, reversed(track.runs))))
            return seconds * scale * (1.25 if in_a_row * seconds * scale > 0.1 else 1)

        return cost

    track.seconds = {name: seconds * scale for name, seconds in track.seconds.items()}
    track.seconds |= {"PyTorch": throttled("PyTorch", 0.0035)}
    track.seconds |= {"Kitchen": throttled("Kitchen", 0.0037)}
    assert winner() == fastest and track.now <= timings.LIMIT


def test_the_gpu_gets_no_rest_in_a_lasting_load(track, monkeypatch):
    def throttled(call):
        in_a_row = len(list(itertools.takewhile("PyTorch".__eq__, reversed(track.runs))))
        return 0.00044 if in_a_row > 300 else 0.00035

    monkeypatch.setattr(autotune, "SHORT_CALL_SECONDS", 500e-6)
    monkeypatch.setattr(benchmark, "hold_back", lambda *_: track.runs.append("rest"))
    track.seconds |= {"host": 0.0008, "PyTorch": throttled, "Sage": 0.0004}
    call = validated_inputs(*TENSORS, quality=Quality.BALANCED)
    backends = route(call, track.host(is_exact=True)).before_host
    assert "rest" in track.runs and backends.index(Sage) < backends.index(Fused)


def test_a_leader_that_raises_under_load_does_not_win(track):
    track.seconds["Sage"] = lambda call: 0.004 / (track.runs.count("Sage") < 20)
    assert winner() == "Kitchen"


def test_only_what_the_quality_and_the_call_allow_is_timed(track):
    assert winner("high") == "Kitchen" and "Sage" not in track.runs  # it has FP8 values here
    assert winner("exact") == "Triton-sparse"
    assert winner(mask=torch.ones(256, dtype=torch.bool)) == "Kitchen"


def test_a_fast_backend_that_misses_the_ceiling_is_overruled(track, monkeypatch):
    monkeypatch.setattr(Sage, "run", lambda self, call: track.run("Sage", call) * 1.07)
    out = ap.attention(*TENSORS, quality="balanced", report=(report := ap.Report()))
    assert report.errors.worst_call <= 0.05 and head_errors(out, *TENSORS).mean() < 0.05


def test_the_choice_is_remembered_by_shape_class_and_across_restarts(track):
    assert winner() == "Sage"
    track.seconds["Kitchen"] = 0.001
    track.restart()
    assert winner() == winner(tensors=[x[:, :, :250] for x in TENSORS]) == "Sage"
    assert "Kitchen" not in track.runs and track.runs[-2:] == ["Sage"] * 2
    assert winner(tensors=[x[:, :, :128] for x in TENSORS]) == "Kitchen"


@pytest.mark.parametrize("change", ["package", "gpu", "damage"])
def test_it_measures_again_when_something_changed(track, site, pretend, tmp_path, change):
    winner()
    track.seconds["Kitchen"] = 0.001
    track.restart()
    if change == "package":
        site.add("sageattention", sage() | {"new.py": ""})
    elif change == "gpu":
        pretend("sm120")
    else:
        for file in (tmp_path / "cache").iterdir():
            file.write_bytes(file.read_bytes()[:-9])
    assert winner() == "Kitchen"


@pytest.mark.parametrize("slowdown", [1, 100, 2000])
def test_measuring_is_bounded_and_leaves_compiling_aside(track, monkeypatch, slowdown):
    monkeypatch.setitem(benchmark._FIRST_WORK, False, WORK // 64)
    compiling = iter([60.0])
    track.seconds = {name: seconds * slowdown for name, seconds in track.seconds.items()}
    track.seconds["Kitchen"] = lambda call: 0.003 * slowdown + next(compiling, 0) * WORK / call.work
    q, k, v = qkv(4096, 16, heads=4, dtype=torch.float16)
    found = route(validated_inputs(q, k, v, quality=Quality.FAST))
    assert track.now - 60 <= timings.LIMIT
    assert found.backends[:4] == (Kitchen, Sage, Triton, Fused)


def test_progress_is_shown(track):
    shown, track.seconds["host"] = [], 0.01
    measuring = lambda: contextlib.nullcontext(lambda *state: shown.append(state))  # noqa: E731
    for _ in range(2):
        route(
            validated_inputs(*TENSORS, quality=Quality.FAST), track.host(False, measuring=measuring)
        )
    assert shown == [(done, 5) for done in range(6)]


def test_a_backend_that_raises_while_timed_is_reported_and_tried_after_a_restart(track):
    track.seconds["Sage"] = lambda call: 1 / 0
    ap.attention(*TENSORS, quality="balanced", report=(report := ap.Report()))
    assert report.calls == {"Kitchen INT8": 1}
    assert "Sage could not be timed: it raised ZeroDivisionError" in report.summary()
    track.seconds["Sage"] = 0.001
    track.restart()
    assert winner() == "Sage"


@pytest.mark.parametrize(
    ("host_seconds", "is_exact", "quality", "goes_to_host"),
    [
        (0.003, True, "balanced", True),
        (0.00405, True, "balanced", True),
        (0.0042, True, "balanced", False),
        (0.003, False, "balanced", True),
        (0.003, True, "exact", True),
        (0.003, False, "exact", False),
    ],
)
def test_the_hosts_function_is_a_candidate(track, host_seconds, is_exact, quality, goes_to_host):
    track.seconds["host"] = host_seconds
    call = validated_inputs(*TENSORS, quality=Quality(quality))
    out, _ = attended(call, Choice.AUTO, track.host(is_exact), ap.Report(), quality)
    assert (out is None) == goes_to_host


@pytest.mark.parametrize(("host_seconds", "ran"), [(0.001, HOST), (0.1, "PyTorch")])
def test_a_chosen_backend_falls_back_to_nothing_slower_than_the_host(track, host_seconds, ran):
    track.seconds["host"] = host_seconds
    call = validated_inputs(*TENSORS, quality=Quality.HIGH)
    _, result = attended(call, Choice.FLASH, track.host(is_exact=False), ap.Report(), "high")
    assert result.label == ran and [str(why) for why in result.fallbacks] == [
        "Flash: not installed"
    ]


def test_nothing_is_compiled_for_a_call_that_the_host_does_in_no_time(track, monkeypatch):
    monkeypatch.setattr(autotune, "SHORT_CALL_SECONDS", 500e-6)
    track.seconds["host"] = 50e-6
    assert (
        attended(validated_inputs(*TENSORS), Choice.AUTO, track.host(True), ap.Report())[0] is None
    )
    assert set(track.runs) == {"host"}


def test_a_chosen_backend_is_not_timed_in_the_library(track):
    assert winner(backend="kitchen") == "Kitchen" and track.runs == ["Kitchen"]


def test_measuring_leaves_the_random_state_and_the_inputs_alone(track):
    before, copies = torch.get_rng_state(), [x.clone() for x in TENSORS]
    winner()
    assert torch.equal(before, torch.get_rng_state()) and all(map(torch.equal, copies, TENSORS))


def test_timings_that_a_stall_cut_short_are_not_kept(track):
    track.seconds["PyTorch"] = 1.0
    assert winner() == "PyTorch"  # the first to be timed, and then the time was up
    track.seconds["PyTorch"] = 0.008
    track.restart()
    assert winner() == "Sage"


def host_seconds(track):
    """As a new run finds them."""
    ap.Session()
    return route(validated_inputs(*TENSORS, quality=Quality.FAST), track.host(True)).host_seconds


@pytest.mark.parametrize("restarts", [False, True])
def test_a_reading_from_a_busy_gpu_ends_with_its_run(track, restarts):
    idle = track.seconds | {"host": 0.01}
    track.seconds = {name: 1.64 * seconds for name, seconds in idle.items()}
    assert host_seconds(track) == pytest.approx(0.0164)
    track.seconds = idle
    if restarts:
        track.restart()
    assert host_seconds(track) == pytest.approx(0.01)


def test_a_gpu_that_is_busy_later_changes_no_reading(track):
    track.seconds["host"] = 0.01
    host_seconds(track)
    track.seconds["host"] = 0.02
    assert host_seconds(track) == pytest.approx(0.01)
    track.runs.clear()
    assert host_seconds(track) == pytest.approx(0.01) and not track.runs


def test_running_out_of_memory_while_timing_ends_with_its_run(track):
    def full(call):
        raise torch.OutOfMemoryError

    track.seconds |= {"host": full}
    assert host_seconds(track) is None
    track.seconds |= {"host": 0.01}
    assert host_seconds(track) == pytest.approx(0.01)

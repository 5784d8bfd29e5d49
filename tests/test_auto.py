"""Auto's decisions, with stand-ins for the backends and a clock that only they advance."""

import contextlib
import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from oracle import error, exact, qkv
from stand_ins import KITCHEN, sage

import attention_pilot as ap
from attention_pilot.backend_loader.backends.bundled import Triton
from attention_pilot.backend_loader.backends.kitchen import Kitchen
from attention_pilot.backend_loader.backends.pytorch import Fused
from attention_pilot.backend_loader.backends.sage import Sage
from attention_pilot.budget.attend import attend
from attention_pilot.core import clock
from attention_pilot.core.choices import Choice, Quality
from attention_pilot.core.inputs import validated_inputs
from attention_pilot.dispatch import autotune, benchmark, timings
from attention_pilot.dispatch.context import HOST, DispatchContext, Host, Verify
from attention_pilot.dispatch.health import BackendHealth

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

    def request(self, is_exact=None, verify=Verify.NONE, **options):
        host = Host("stock", lambda call: self.run("host", call), bool(is_exact), **options)
        host = None if is_exact is None else host
        return DispatchContext(Choice.AUTO, ap.Report(), BackendHealth(), verify, host)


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
    assert winner() == fastest and track.now <= autotune._BACKEND_LIMIT


def test_the_gpu_gets_no_rest_in_a_lasting_load(track, monkeypatch):
    def throttled(call):
        in_a_row = len(list(itertools.takewhile("PyTorch".__eq__, reversed(track.runs))))
        return 0.00044 if in_a_row > 300 else 0.00035

    monkeypatch.setattr(autotune, "SHORT_CALL_SECONDS", 500e-6)
    monkeypatch.setattr(benchmark, "hold_back", lambda *_: track.runs.append("rest"))
    track.seconds |= {"host": 0.0008, "PyTorch": throttled, "Sage": 0.0004}
    call = validated_inputs(*TENSORS, quality=Quality.BALANCED)
    backends = autotune.route(call, track.request(is_exact=True)).before_host
    assert "rest" in track.runs and backends.index(Sage) < backends.index(Fused)


def test_a_leader_that_raises_under_load_does_not_win(track):
    track.seconds["Sage"] = lambda call: 0.004 / (track.runs.count("Sage") < 20)
    assert winner() == "Kitchen"


def test_only_what_the_quality_and_the_call_allow_is_timed(track):
    assert winner("high") == "Kitchen" and "Sage" not in track.runs  # it has FP8 values here
    assert winner("exact") == "Triton-sparse"
    assert winner(mask=torch.ones(256, dtype=torch.bool)) == "Kitchen"


def test_a_fast_backend_that_misses_the_ceiling_gives_way(track, monkeypatch):
    monkeypatch.setattr(Sage, "run", lambda self, call: track.run("Sage", call) * 1.07)
    out = ap.attention(*TENSORS, quality="balanced", report=(report := ap.Report()))
    assert "Kitchen INT8" in report.summary() and report.errors.worst_call <= 0.05
    assert error(out, exact(*TENSORS)) < 0.1


def test_the_choice_is_remembered_by_shape_class_and_across_restarts(track):
    assert winner() == "Sage"
    track.seconds["Kitchen"] = 0.001
    track.restart()
    assert winner() == winner(tensors=[x[:, :, :250] for x in TENSORS]) == "Sage"
    assert track.runs == ["Sage"] * 2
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
    route = autotune.route(validated_inputs(q, k, v, quality=Quality.FAST), track.request())
    assert (
        track.now - 60 <= autotune._BACKEND_LIMIT
        and autotune._BACKEND_LIMIT + autotune._SPARSITY_LIMIT < 3
    )
    assert route.backends[:4] == (Kitchen, Sage, Triton, Fused)


def test_progress_is_shown(track):
    shown, track.seconds["host"] = [], 0.01
    measuring = lambda: contextlib.nullcontext(lambda *state: shown.append(state))  # noqa: E731
    for _ in range(2):
        autotune.route(
            validated_inputs(*TENSORS, quality=Quality.FAST),
            track.request(False, measuring=measuring),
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
def test_the_hosts_function_is_a_rival(track, host_seconds, is_exact, quality, goes_to_host):
    track.seconds["host"] = host_seconds
    call = validated_inputs(*TENSORS, quality=Quality(quality))
    assert (attend(call, track.request(is_exact), ap.Memory(), False).out is None) == goes_to_host


@pytest.mark.parametrize(("host_seconds", "ran"), [(0.001, HOST), (0.1, "PyTorch")])
def test_a_chosen_backend_falls_back_to_nothing_slower_than_the_host(track, host_seconds, ran):
    track.seconds["host"] = host_seconds
    context = replace(track.request(is_exact=False), choice=Choice.FLASH)
    result = attend(validated_inputs(*TENSORS, quality=Quality.HIGH), context, ap.Memory(), False)
    assert result.label == ran and [str(why) for why in result.fallbacks] == [
        "Flash: not installed"
    ]


def test_sparsity_has_to_beat_the_host_where_that_is_the_fastest(track):
    track.seconds |= {"Triton-sparse": sparse_costs(0.2), "host": 0.002}
    call, context = validated_inputs(*TENSORS, quality=Quality.FAST), track.request(is_exact=False)
    route, pattern = autotune.route(call, context), ap.patterns.Grouped()
    found = autotune.break_even(call, context, route, (Triton,), pattern)
    assert found == pytest.approx(0.85 / 2 - 0.2)


def test_nothing_is_compiled_for_a_call_that_the_host_does_in_no_time(track, monkeypatch):
    monkeypatch.setattr(autotune, "SHORT_CALL_SECONDS", 500e-6)
    track.seconds["host"] = 50e-6
    assert attend(validated_inputs(*TENSORS), track.request(True), ap.Memory(), False).out is None
    assert set(track.runs) == {"host"}


def sparse_costs(overhead):
    return lambda call: 0.004 * (overhead + call.pattern.density if call.pattern else 1.5)


@pytest.mark.parametrize(
    ("overhead", "layout", "expected"),
    [(0.2, None, 0.65), (0.6, None, 0.25), (0.05, (128, 256), 0.2)],
)
def test_the_density_up_to_which_sparsity_pays(track, overhead, layout, expected):
    track.seconds["Triton-sparse"] = sparse_costs(overhead)
    call = validated_inputs(*TENSORS, quality=Quality.FAST, layout=layout and ap.Layout(*layout))
    dense = autotune.Route((Sage,), (Sage,))
    found = autotune.break_even(call, track.request(), dense, (Triton,), ap.patterns.Grouped())
    assert found == pytest.approx(expected)


@pytest.mark.parametrize(("overhead", "sparse"), [(0.2, True), (2.0, False)])
def test_a_slow_sparse_kernel_is_not_used(track, overhead, sparse):
    track.seconds["Triton-sparse"] = sparse_costs(overhead)
    call = validated_inputs(*TENSORS, quality=Quality.FAST)
    served = attend(call, track.request(verify=Verify.ALL), ap.Memory(), may_sparsify=True)
    assert ("sparse" in served.label.split()) == sparse
    assert served.why_dense == (None if sparse else "sparsity would not pay")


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

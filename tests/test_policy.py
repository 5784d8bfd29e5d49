"""What the budget is asked to plan, in every host: which steps, at which ceiling, which tokens."""

import queue
import sys
from types import SimpleNamespace

import pytest
from host_doubles import RayActor, WrapperWanModel, wrapper_sampler
from oracle import head_errors, on_a_ring, qkv
from torch.nn import Identity, ModuleList

import attention_pilot as ap
from attention_pilot.budget.attend import attend
from attention_pilot.integrations import wan_video_wrapper
from attention_pilot.library import api
from attention_pilot.nodes.patch import patch
from attention_pilot.report.records import Dense
from attention_pilot.session import session as sessions
from attention_pilot.session.settings import Settings

pytestmark = [pytest.mark.xdist_group("comfyui"), pytest.mark.usefixtures("fresh", "sparsity_pays")]


@pytest.fixture
def asked(monkeypatch):
    """What each call brings to the budget. It is then computed densely."""

    def spy(call, request, may_plan):
        ceiling = request.plan_ceiling if may_plan else None
        seen.append(SimpleNamespace(call=call, ceiling=ceiling))
        return attend(call.for_heads(slice(0, call.heads)), request, may_plan=False)

    seen = []
    for module in (sessions, api):
        monkeypatch.setattr(module, "attend", spy)
    return seen


def ceilings(asked, calls_a_step):
    """Of each step's self-attention: E for the early one, F for the full one, - for dense."""
    longest = max(each.call.seqlen_k for each in asked)
    found = [each.ceiling for each in asked if each.call.seqlen_k == longest]
    letters = "".join({0.02: "E", 0.05: "F", None: "-"}[each] for each in found)
    assert letters == "".join(x * calls_a_step for x in letters[::calls_a_step])
    return letters[::calls_a_step]


#: For five steps, in a host that knows its schedule.
SCHEDULES = [
    ({}, "EFFFF"),
    ({"dense_start": True}, "-FFFF"),
    ({"sparse_start": 0.3, "sparse_end": 0.78}, "EEFF-"),
    ({"sparse_start": 0.0}, "FFFFF"),
    ({"sparse_start": 1.0}, "EEEEE"),
    ({"density": 0.5}, "-FFFF"),
]
each_schedule = pytest.mark.parametrize(("settings", "expected"), SCHEDULES)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        *SCHEDULES,
        ({"pattern": ap.patterns.TopK(0.5)}, "-FFFF"),
        ({"sparse_steps": range(2, 4)}, "--FF-"),
        ({"steps": None}, "FFFFF"),
    ],
)
def test_early_steps_in_a_session(asked, settings, expected):
    with ap.Session(min_tokens=0, **{"steps": 5} | settings) as session:
        for step in range(5):
            session.attention(*qkv(), layer=0, step=step)
    assert ceilings(asked, 1) == expected


@each_schedule
def test_early_steps_in_comfyui(asked, node, sample, settings, expected):
    sample(node(backend="Auto", min_tokens=384, **settings))
    assert ceilings(asked, 3) == expected


def test_only_the_first_of_two_samplers_has_early_steps(asked, node, sample):
    model = node(backend="Auto", min_tokens=384, sparse_start=0.3)
    sample(model, last_step=1)
    sample(model, start_step=1, disable_noise=True)
    assert ceilings(asked, 3) == "EEFFF"


@each_schedule
def test_early_steps_in_raylight(asked, wan, sample, monkeypatch, settings, expected):
    from attention_pilot.integrations.raylight import piloted

    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(get=lambda result: result))
    actors, reports = {"workers": [RayActor(wan.clone(), sample)]}, queue.Queue()
    (actor,) = piloted(actors, Settings(min_tokens=384, **settings), reports.put)["workers"]
    actor.common_ksampler.remote()
    assert reports.get(timeout=60)["finished"]
    assert ceilings(asked, 3) == expected


def wrapper(**settings):
    model = WrapperWanModel()
    entry = wan_video_wrapper.Patch(model, Settings(min_tokens=0, **settings), lambda _: 0, None)
    options = {"transformer_options": {wan_video_wrapper.KEY: entry}}
    return SimpleNamespace(model=SimpleNamespace(diffusion_model=model), model_options=options)


@each_schedule
def test_early_steps_in_the_wrapper(asked, settings, expected):
    wrapper_sampler(wrapper(**settings), (1000, 969, 923, 842, 666))
    assert ceilings(asked, 4) == expected


@each_schedule
@pytest.mark.parametrize("is_bare", [False, True])
def test_early_steps_in_diffusers(asked, is_bare, settings, expected):
    import diffusers_pipelines

    case = diffusers_pipelines.wan()
    target = case.pipe.transformer if is_bare else case.pipe
    with ap.patch_diffusers(target, min_tokens=0, **settings):
        case(5)
    assert ceilings(asked, 2) == expected


def run_of(tensors, **settings):
    with ap.Session(quality="fast", steps=4, min_tokens=0, **settings) as session:
        outs = [session.attention(*tensors(n), layer=0, step=n) for n in range(4)]
    return outs, session.report


def test_an_early_step_is_sparse_within_the_tighter_ceiling():
    tensors = on_a_ring(0.3)
    outs, report = run_of(lambda _: tensors)
    first, second = (head_errors(out, *tensors).max() for out in outs[:2])
    assert 1e-4 < first <= 0.04 and first < second <= 0.1
    assert (report["early_steps"], report["early_ceiling"], report["ceiling"]) == ([0], 0.04, 0.1)
    assert "ceiling was 4%" in report["verdict"]["lines"][0]["text"]

    outs, report = run_of(lambda _: tensors, dense_start=True)
    assert head_errors(outs[0], *tensors).max() < 1e-5 and report["sparse_steps"] == [1, 2, 3]
    assert (report["early_steps"], report["early_ceiling"]) == ([], None)


def test_an_early_plan_that_does_not_pay_is_no_fault_and_delays_no_later_one(caplog):
    noise, easy = qkv(2048, 2048, 16, heads=1), on_a_ring(0.3)
    _, report = run_of(lambda step: easy if step > 1 else noise, sparse_start=0.5)
    assert report["sparse_steps"] == [2, 3] and report["early_steps"] == []
    assert report["kept_dense"] == [{"reason": Dense.WOULD_NOT_PAY_YET.value, "count": 2}]
    assert report["verdict"]["tone"] != "warn" and not (report["warnings"] or caplog.records)
    assert report["longest_calls"]["why_dense"] is None


@pytest.mark.parametrize(("start", "cause"), [(1.0, "before sparse_start"), (0.2, "fast allows")])
def test_a_run_that_never_pays_blames_the_early_ceiling_only_if_it_had_no_other(start, cause):
    noise = qkv(2048, 2048, 16, heads=1)
    _, report = run_of(lambda _: noise, sparse_start=start)
    assert cause in report["longest_calls"]["why_dense"]


EDIT = ap.Layout(10, 200, references=((200, 400),))
CACHED = ap.Layout(10, 200, keys=EDIT)
POSES = ap.Layout(0, 0, references=((0, 400),))
CAUSAL = ap.Layout(0, 200, keys=ap.Layout(0, 400))
DENSE, DENSITY = {"dense_references": True}, {"density": 0.5}


@pytest.mark.parametrize(
    ("layout", "settings", "expected"),
    [
        (EDIT, {}, EDIT),
        (EDIT, DENSE, ap.Layout(10, 200)),
        (EDIT, DENSITY, ap.Layout(10, 200)),
        (EDIT, {"pattern": ap.patterns.TopK(0.5)}, ap.Layout(10, 200)),
        (POSES, {}, ap.Layout(0, 400)),
        (POSES, DENSE, Dense.ONLY_REFERENCES),
        (POSES, DENSITY, Dense.ONLY_REFERENCES),
        (CACHED, {}, CACHED),
        (CACHED, DENSE, ap.Layout(10, 200, keys=ap.Layout(10, 200))),
        (CACHED, DENSITY, Dense.OTHER_KEYS),
        (ap.Layout(0, 200, keys=ap.Layout(0, 0)), {}, Dense.NO_VISUAL_TOKENS),
        (CAUSAL, DENSITY, None),
        # 200 queries by 400 keys are as much as 282 by 283.
        (CACHED, {"min_tokens": 282}, CACHED),
        (CACHED, {"min_tokens": 283}, Dense.BELOW_MIN_TOKENS),
        (CAUSAL, DENSITY | {"min_tokens": 201}, Dense.BELOW_MIN_TOKENS),
    ],
)
def test_the_tokens_that_the_settings_may_make_sparse(asked, layout, settings, expected):
    with ap.Session(**{"min_tokens": 0} | settings) as session:
        session.attention(*qkv(200 if layout.keys else 400, 400), layout=layout)
    if isinstance(expected, Dense):
        assert session.report["kept_dense"] == [{"reason": expected.value, "count": 1}]
    else:
        assert asked[0].ceiling and asked[0].call.layout == expected


def test_more_keys_make_up_for_fewer_queries_only_if_a_layout_describes_them(asked, monkeypatch):
    monkeypatch.setattr(api, "_MIN_TOKENS_TO_SPARSIFY", 282)
    with ap.Session(min_tokens=282) as session:
        session.attention(*qkv(200, 400))
    for queries, layout in ((200, None), (200, CACHED), (198, ap.Layout(0, 198, keys=EDIT))):
        ap.attention(*qkv(queries, 400), quality="balanced", layout=layout)
    assert [each.ceiling for each in asked] == [None, None, 0.05, None]


@pytest.mark.parametrize(("settings", "references"), [({}, ((547, 559),)), (DENSE, ())])
def test_the_node_plans_the_calls_of_a_kv_cache(asked, comfy, settings, references):
    import families

    case = families.flux_kv_cache()
    case.sample(patch(case.model, Settings(min_tokens=550, **settings)), steps=2)
    whole = ap.Layout(512, 547, (1, 5, 7), references)  # Flux 2 pads its text
    cached = ap.Layout(512, 547, (1, 5, 7), keys=whole)
    assert [(x.call.layout, x.ceiling) for x in asked[::2]] == [(whole, 0.02), (cached, 0.05)]


def test_cross_attention_of_a_large_area_is_neither_planned_nor_warned_of(asked, comfy):
    import families

    case, reports = families.wan(), []
    case.text = families.text(200)
    case.sample(patch(case.model, Settings(min_tokens=61), on_report=reports.append))
    assert {x.ceiling for x in asked} == {None} and not reports[0]["warnings"]


@pytest.mark.parametrize(("settings", "references"), [({}, ((0, 128),)), (DENSE, ())])
def test_the_wrapper_plans_its_references(asked, settings, references):
    wrapper_sampler(wrapper(**settings), [500], passes=1, inputs={"vace_data": [{}]})
    assert {x.call.layout for x in asked} == {ap.Layout(128, 512, references=references)}


@pytest.mark.parametrize(("dense_layers", "planned"), [("0", 4), ("1", 0)])
def test_wan_animate2s_poses_and_frames_are_planned_by_layer(asked, comfy, dense_layers, planned):
    import later_families

    case = later_families.wan_animate2()
    case.model.model.diffusion_model.blocks = ModuleList([Identity(), Identity()])
    case.sample(patch(case.model, Settings(min_tokens=30, dense_layers=dense_layers)))
    layouts = [each.call.layout for each in asked if each.ceiling]
    assert len(layouts) == planned and all(x.tokens and x.of_keys.tokens for x in layouts)


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("dense_references", [False, True])
def test_a_session_spares_text_and_on_request_references(is_cached, dense_references):
    q, k, v = on_a_ring(0.3)
    layout = ap.Layout(128, 1152, references=[(1152, 2048)])
    if is_cached:
        q, layout = q[:, :, :1152], ap.Layout(128, 1152, keys=layout)
    with ap.Session(quality="fast", min_tokens=1500, dense_references=dense_references) as session:
        out = session.attention(q, k, v, layer=0, layout=layout)
    parts = zip(*(x.tensor_split([128, 1152], 2) for x in (out, q)), strict=True)
    text, image, *references = (head_errors(*x, k, v).max() for x in parts if x[0].numel())
    assert text < 1e-5 < image <= 0.1 and session.report["sparse_steps"] == [0]
    for error in references:
        assert error < 1e-5 if dense_references else 1e-5 < error <= 0.1

"""A clone in `custom_nodes` of a running ComfyUI, driven over HTTP."""

import getpass
import re
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import torch
from comfy_server import workflow
from pack_plugin import ROOT

pytestmark = pytest.mark.xdist_group("server")


def benchmark(**inputs):
    graph = workflow()
    sampling = graph.pop("sampler")["inputs"] | {"model": ["wan", 0], "steps": 2}
    graph["pilot"] = {"class_type": "AttentionPilotBenchmark", "inputs": sampling | inputs}
    graph["result"]["inputs"]["source"] = ["pilot", 1]
    for name, kind, values in [  # for inputs that are links
        ("number", "PrimitiveInt", {"value": 2}),
        ("text", "PrimitiveString", {"value": "Auto high pattern density=0.2"}),
        ("method", "AttentionPilotFlashVSR", {"ratio": 0, "local_range": 11}),
    ]:
        graph[name] = {"class_type": kind, "inputs": values}
    return graph


def checking(server):
    return server.request("/attention_pilot/status")["checking"]


def runs_of(server, job):
    return [run for run in server.request("/attention_pilot/runs") if run["job"] == job]


def finished(server, job):
    return server.wait_for(lambda: server.request(f"/history/{job}"), 300)[job]


def queue(server, graph):
    return server.request("/prompt", {"prompt": graph})["prompt_id"]


def test_the_node_is_registered(server):
    node = server.request("/object_info/AttentionPilot")["AttentionPilot"]
    required, optional = node["input"]["required"], node["input"]["optional"]
    assert list(required) == ["model", "backend", "quality"] and node["output"] == ["MODEL"]
    assert required["backend"][1]["options"] == [
        "Auto", "Sparge", "Triton-sparse", "Sage", "Flash", "Kitchen", "PyTorch",
    ]  # fmt: skip
    assert required["quality"][1]["options"] == ["exact", "high", "balanced", "fast", "fastest"]
    assert required["quality"][1]["default"] == "balanced"
    assert optional.pop("pattern")[0] == "ATTENTION_PATTERN"
    assert list(optional) == [
        "density", "sparse_start", "sparse_end", "dense_layers", "min_tokens", "dense_start",
        "dense_references",
    ]  # fmt: skip
    assert all(spec["advanced"] and spec["tooltip"] for _, spec in optional.values())


def test_a_workflow_samples_through_the_node(server):
    summary = server.execute(workflow(backend="Auto", quality="high", density=0.2, min_tokens=1024))
    sparse = "8-bit at 20% density x16" if torch.cuda.is_available() else "at 20% density x8"
    assert sparse in summary[-1] and "No fallbacks." in summary[-1]


def test_the_bundled_backend_is_probed_from_a_folder_of_any_name(server):
    summary = server.execute(workflow(backend="Triton-sparse", quality="exact"))[-1]
    assert ("No fallbacks" if torch.cuda.is_available() else "no kernel for this device") in summary


def test_every_node_has_tooltips_a_help_page_and_search_aliases(server):
    nodes = server.request("/object_info")
    ours = {name: node for name, node in nodes.items() if "My pack" in node["python_module"]}
    for name, node in ours.items():
        inputs = node["input"].get("required", {}) | node["input"].get("optional", {})
        assert [each for each, (_, spec) in inputs.items() if not spec.get("tooltip")] == [], name
        assert (ROOT / "web" / "docs" / f"{name}.md").exists()
    for name in ("AttentionPilot", "AttentionPilotBenchmark"):
        assert {"sage", "sparge", "flash", "sparse"} <= set(ours[name]["search_aliases"])


def test_the_examples_are_offered_as_templates(server):
    (names,) = server.request("/workflow_templates").values()
    assert sorted(names) == [
        "Benchmark on Wan", "Flux text to image", "LTX-2 video with sound",
        "MiniMax H3 video with sound", "Wan 2.2 in four steps", "Wan image to video",
    ]  # fmt: skip


def test_equal_nodes_report_under_their_own_ids(server):
    graph = workflow(backend="PyTorch", quality="exact")
    server.execute(graph)
    graph["twin"] = graph.pop("pilot")
    graph["sampler"]["inputs"] |= {"model": ["twin", 0], "seed": 1}
    finished(server, job := queue(server, graph))
    assert [run["node"] for run in runs_of(server, job)] == ["twin"]


def test_checks_wait_for_a_job_and_a_cancelled_run_is_reported(server):
    server.wait_for(lambda: not checking(server), 300)
    graph = workflow(backend="PyTorch", quality="exact")
    graph["sampler"]["inputs"]["steps"] = 10_000
    seen = len(server.log())
    job = queue(server, graph)
    try:
        server.wait_for(lambda: re.search(r"[1-9]\d*/10000", server.log()[seen:]), 120)
        seen = len(server.log())
        server.request("/attention_pilot/check", {"backends": ["Triton-sparse"]})
        time.sleep(1)
        assert checking(server)["waiting"] and "testing" not in server.log()[seen:]
    finally:
        server.request("/interrupt", {})
    finished(server, job)
    assert [run["report"]["finished"] for run in runs_of(server, job)] == [False]
    # The server answers while the probe runs.
    server.wait_for(lambda: "testing Triton-sparse" in server.log()[seen:], 120)
    assert checking(server)["waiting"] is False
    server.wait_for(lambda: not checking(server), 300)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"backends": ["Sarge"]}, "Unknown backend 'Sarge'. Choose from: "),
        ({"backends": "Sage"}, "Send JSON"),
        ([], "Send JSON"),
        ({"backends": [["Sage"]]}, "Send JSON"),
        pytest.param({"backends": ["x" * 100_000]}, "backend 'x{40}'. Choose", id="huge"),
    ],
)
def test_a_bad_check_is_refused(server, body, message):
    with pytest.raises(RuntimeError, match=message):
        server.request("/attention_pilot/check", body)


@pytest.mark.parametrize("route", ["check", "recall", "passed", "validate", "ticket"])
@pytest.mark.parametrize(
    ("body", "charset"),
    [(b"{", "utf-8"), (b"\xff", "utf-8"), (b"{}", "none"), (b"[" * 100_000, "utf-8")],
    ids=["cut off", "not text", "unknown charset", "too deep"],
)
def test_json_that_cannot_be_read_gets_400(server, route, body, charset):
    headers = {"Content-Type": f"application/json; charset={charset}"}
    request = urllib.request.Request(f"{server.url}/attention_pilot/{route}", body, headers)
    with pytest.raises(urllib.error.HTTPError, match="400") as answer:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60)
    assert b"JSON" in answer.value.read()


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"dense_layers": "a,b"}, "dense_layers: 'a' is neither a layer number"),
        ({"sparse_start": 0.9, "sparse_end": 0.5}, "sparse_start (0.9) is after sparse_end (0.5)"),
        ({"sparse_end": 0.1}, "sparse_start (0.2) is after sparse_end (0.1)"),
        ({"sparse_end": 7}, "sparse_end must be from 0 to 1"),
    ],
)
def test_bad_values_are_refused_in_the_queue(server, inputs, message):
    with pytest.raises(RuntimeError, match=re.escape(message)):
        queue(server, workflow(backend="Auto", quality="fast", **inputs))


def test_a_value_from_a_link_is_not_refused_for_being_unknown(server):
    graph = workflow(backend="PyTorch", quality="exact", sparse_start=["start", 0], sparse_end=0.1)
    graph["start"] = {"class_type": "PrimitiveFloat", "inputs": {"value": 0.05}}
    graph["pilot"]["_meta"] = {"title": "High noise"}
    graph["sampler"]["inputs"]["steps"] = 1
    assert server.execute(graph)[-2].startswith(
        'Attention Pilot "High noise" #pilot on WAN21_T2V: '
    )


def test_the_ticket_holds_the_last_run_and_no_user_name_or_home(server, install):
    home, user = str(Path.home()), getpass.getuser()
    install("flash_attn", f"raise OSError({f'no {home}/lib.so for {user}'!r})")
    server.request("/attention_pilot/check", {"backends": ["Flash 2"]})
    server.wait_for(lambda: not checking(server), 300)
    assert f"lib.so for {user}" in str(server.request("/attention_pilot/status"))
    server.execute(workflow(backend="PyTorch", quality="high", sparse_end=0.77))
    text = server.request("/attention_pilot/ticket")["text"]
    assert "no ~/lib.so for <user>" in text and home not in text
    assert torch.__version__ in text and '"sparse_end": 0.77' in text
    assert re.search(r"^Memory: .*\d GiB RAM\nLaunch flags: .*--disable-api-nodes", text, re.M)
    assert "--base-directory <hidden>" in text and "\nCommit unknown, driver " in text
    version = re.match(r"Attention Pilot (\d\S*), in ComfyUI", text)[1]
    assert f'\nversion = "{version}"' in (ROOT / "pyproject.toml").read_text("utf-8")


@pytest.mark.parametrize(
    ("settings", "links", "message"),
    [
        ("Auto quick", {}, "Unknown quality 'quick'"),
        ("Auto fast min_tokens=-5", {"steps": ["number", 0]}, "min_tokens must be"),
        ("Auto high pattern", {}, "none is connected"),
        ("Auto high", {"pattern": ["method", 0]}, "no line of settings uses it"),
    ],
)
def test_a_mistyped_benchmark_is_refused_before_it_is_queued(server, settings, links, message):
    with pytest.raises(RuntimeError, match=message):
        queue(server, benchmark(settings=settings, **links))


def test_benchmark_lines_from_a_link_are_checked_in_the_run(server):
    job = finished(server, queue(server, benchmark(settings=["text", 0], pattern=["method", 0])))
    assert "density would be ignored" in job["status"]["messages"][-1][1]["exception_message"]


def test_a_benchmark_can_be_cancelled(server):
    server.execute(benchmark(settings="PyTorch exact", warm_up_steps=0))  # this caches the model
    job = queue(server, benchmark(settings="PyTorch exact", steps=10_000, warm_up_steps=0))
    server.wait_for(lambda: server.request("/queue")["queue_running"], 60)
    time.sleep(1)
    server.request("/interrupt", {})
    kind, event = finished(server, job)["status"]["messages"][-1]
    assert (kind, event["node_type"]) == ("execution_interrupted", "AttentionPilotBenchmark")

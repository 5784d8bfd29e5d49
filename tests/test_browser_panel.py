"""The panel's work on the user's own workflow, in headless Chromium."""

import importlib.resources
import json
import os
import re
from collections import Counter

import pytest
from browser import NO_CHROMIUM, ComfyPage, chromium, find_chromium
from playwright.sync_api import expect

pytestmark = pytest.mark.xdist_group("server")
expect.set_options(timeout=60_000)
#: The prompts that Compare would queue.
JOBS = """async () => {
    const { jobs, results } = await import("/extensions/attention-pilot/compare_jobs.js");
    return jobs((await app.graphToPrompt()).output, results()[0], ["stock", "fast"], "Auto");
}"""


@pytest.fixture(scope="module")
def _tab(server):
    """The panel is the same in either renderer. Only the Vue one measures a new node again."""
    if find_chromium() is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(NO_CHROMIUM)
    with chromium() as browser:
        yield ComfyPage(browser, server, "vue")


@pytest.fixture
def tab(_tab):
    _tab.clear()
    _tab.dismiss_toasts()
    yield _tab
    assert not _tab.errors


def prompt(tab):
    return tab.page.evaluate("async () => (await app.graphToPrompt()).output")


def pilots(tab):
    """For each node, the class that feeds it, and then those that it feeds."""
    nodes = prompt(tab)
    return sorted(
        [
            nodes[node["inputs"]["model"][0]].get("class_type"),
            *(each["class_type"] for each in nodes.values() if [key, 0] in each["inputs"].values()),
        ]
        for key, node in nodes.items()
        if node.get("class_type") == "AttentionPilot"
    )


def add(tab):
    tab.panel().get_by_role("button", name="Add to this workflow").click()


def settle(tab):
    """Nodes take their size when they are drawn, and ComfyUI takes note of changes at a click."""
    for _ in range(3):
        tab.page.evaluate("new Promise(requestAnimationFrame)")
    tab.panel().locator("h2").click()


def undo_to(tab, before):
    settle(tab)
    tab.page.keyboard.press("Control+z")
    tab.server.wait_for(lambda: prompt(tab) == before, 30)


def sampler(tab, wan, model, latent=None, **inputs):
    return tab.add(
        "KSampler", 900, 100, model=(model, 0), positive=(wan, 1), negative=(wan, 1),
        latent_image=latent or (wan, 2), **{"steps": 1, "cfg": 1} | inputs,
    )  # fmt: skip


def into_subgraph(tab, *nodes):
    tab.page.evaluate(
        """ids => {
            app.graph.convertToSubgraph(new Set(ids.map(id => app.graph.getNodeById(id))));
        }""",
        list(nodes),
    )


def test_a_node_on_the_branch_that_is_off_is_named_and_the_other_branch_gets_one(tab):
    wan = tab.add("WeightlessWan", 100, 100, layers=1)
    unused = tab.add("AttentionPilot", 100, 300, model=(wan, 0), backend="PyTorch")
    switch = tab.add("ComfySwitchNode", 500, 100, on_true=(unused, 0), on_false=(wan, 0))
    first = sampler(tab, wan, switch)
    second = sampler(tab, wan, switch, (first, 0))
    tab.add("PreviewAny", 900, 500, source=(second, 0))
    into_subgraph(tab, second)
    panel = tab.panel()
    tab.run()
    expect(tab.toasts(f"Attention Pilot #{unused} never ran")).to_be_visible()
    expect(panel.locator(".ap-job")).to_contain_text(f"sampler #{first} and #")
    expect(tab.status(unused)).to_contain_text("sampled without this node")

    add(tab)
    add(tab)
    assert pilots(tab) == [["WeightlessWan", "ComfySwitchNode"]] * 2
    panel.locator("select[name=quality]").select_option("high")
    ours = [x["inputs"] for x in prompt(tab).values() if x["class_type"] == "AttentionPilot"]
    assert [(x["backend"], x["quality"]) for x in ours] == [("PyTorch", "high")] * 2
    tab.run()
    expect(panel.locator(".ap-job")).to_have_count(1)
    expect(panel.locator(".ap-job")).to_contain_text("of sampling in 2 runs")
    expect(tab.status(unused)).not_to_contain_text("sampled without this node")


def test_a_subgraph_that_is_used_twice_gets_no_second_node_and_one_undo_restores_it(tab):
    wan = tab.add("WeightlessWan", 100, 100)
    into_subgraph(tab, sampler(tab, wan, wan))
    host = tab.page.evaluate(
        """() => {
            const twin = app.graph.nodes.find(node => node.subgraph).clone();
            app.graph.add(twin);
            return String(twin.id);
        }"""
    )
    pilot = tab.add("AttentionPilot", 100, 300, model=(wan, 0))
    shift = tab.add("ModelSamplingSD3", 500, 300, model=(pilot, 0))
    tab.set(host, model=(shift, 0))
    into_subgraph(tab, sampler(tab, wan, wan), tab.add("BasicGuider", 900, 500, model=(wan, 0)))
    tab.add("BasicScheduler", 900, 700, model=(wan, 0))
    settle(tab)
    before = prompt(tab)
    add(tab)
    assert [sorted(fed) for _, *fed in pilots(tab)] in (
        [["BasicGuider", "KSampler"], ["KSampler"], ["ModelSamplingSD3"]],
        [["KSampler"], ["BasicGuider", "KSampler"], ["ModelSamplingSD3"]],
    )
    undo_to(tab, before)


def clip_workflow(tab):
    """A guider and a KSampler in a subgraph, on the test model. Returns the KSampler's id."""
    model = tab.add("TestModelLoader", 100, 100)
    latent = tab.add(
        "WanImageToVideo", 100, 300, positive=(model, 2), negative=(model, 2), vae=(model, 1),
        width=64, height=48, length=9,
    )  # fmt: skip
    pilot = tab.add("AttentionPilot", 500, 100, model=(model, 0), density=0.5, min_tokens=0)
    first = tab.add(
        "SamplerCustomAdvanced", 500, 500, latent_image=(latent, 2),
        noise=(tab.add("RandomNoise", 0, 0), 0), sampler=(tab.add("KSamplerSelect", 0, 0), 0),
        guider=(tab.add("BasicGuider", 0, 0, model=(pilot, 0), conditioning=(latent, 0)), 0),
        sigmas=(tab.add("BasicScheduler", 0, 0, model=(model, 0), steps=1), 0),
    )  # fmt: skip
    second = sampler(tab, latent, model, (first, 0), denoise=0.5)
    images = tab.add("VAEDecode", 900, 500, samples=(second, 0), vae=(model, 1))
    tab.add("SaveVideo", 0, 0, video=(tab.add("CreateVideo", 0, 0, images=(images, 0)), 0))
    into_subgraph(tab, pilot, first, images)
    return second


def test_compare_shows_clips_in_step_copies_its_table_and_can_be_cancelled(tab):
    page, panel, dialog = tab.page, tab.panel(), tab.page.locator("dialog.ap")
    compare = panel.get_by_role("button", name="Compare", exact=True)
    tab.add("AttentionPilotBenchmark", 900, 700, model=(tab.add("WeightlessWan", 0, 0), 0))
    compare.click()
    expect(panel.locator(".ap-compare")).to_contain_text("no sampler or guider")
    second = clip_workflow(tab)
    panel.get_by_label("fast", exact=True).uncheck()
    whole = "async () => JSON.stringify(await app.graphToPrompt())"
    before = page.evaluate(whole)
    compare.click()
    expect(dialog.locator("video")).to_have_count(2)
    stock, ours = dialog.locator("figcaption").all()
    expect(stock).to_have_text(re.compile(r"^Without the node[\d.]+ s$"))
    expect(ours).to_contain_text(re.compile(r"s · .+ · ([\d.]+ dB|identical)"))
    expect(ours.locator(".ap-faint")).to_have_count(2)  # the bare sampler got a node too
    expect(ours).to_contain_text("Sparsity is set by density 0.5")
    page.wait_for_function("[...document.querySelectorAll('dialog video')].every(v => v.duration)")
    dialog.get_by_label("Frame").fill("6")
    frames = "videos => videos.map(video => Math.floor(30 * video.currentTime))"
    tab.server.wait_for(lambda: dialog.locator("video").evaluate_all(frames) == [6, 6], 30)
    dialog.get_by_role("button", name="Copy table").click()
    tab.server.wait_for(lambda: "| balanced " in tab.clipboard(), 30)
    assert "64 x 48, 9 frames" in tab.clipboard() and "Launch flags: " in tab.clipboard()
    page.keyboard.press("Escape")
    assert page.evaluate(whole) == before
    assert not list((tab.server.folder / "output").rglob("*.mp4"))

    tab.set(second, steps=5000)
    compare.click()
    expect(dialog).to_contain_text("Running")
    dialog.get_by_role("button", name="Cancel").click()
    expect(dialog.locator(".ap-media")).to_have_text(["Cancelled"] * 2)
    dialog.get_by_role("button", name="Close").click()
    assert tab.server.request("/queue") == {"queue_running": [], "queue_pending": []}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("minimax_h3_i2v", [["ComfySwitchNode", "BasicGuider"]]),
        ("ltx2_3_i2v", [["LoraLoaderModelOnly", "CFGGuider", "CFGGuider"]]),
        ("wan2_2_14B_i2v", [["ModelSamplingSD3", "KSamplerAdvanced"]] * 2),
        ("fastvideo_fasth3_i2v", None),
    ],
)
def test_comfyuis_own_templates_get_the_node_once(tab, name, expected):
    package = importlib.resources.files("comfyui_workflow_templates_json")
    template = package / "templates" / f"video_{name}.json"
    tab.load(json.loads(template.read_text("utf-8")))
    settle(tab)
    before = prompt(tab)
    add(tab)
    add(tab)
    if expected:
        assert pilots(tab) == expected
        stock, fast = tab.page.evaluate(JOBS)
        samplers = sum(len(fed) for _, *fed in expected)
        for job, nodes in ((stock, 0), (fast, len(expected))):
            kinds = Counter(node["class_type"] for node in job.values())
            assert (kinds["AttentionPilot"], kinds["SaveVideo"]) == (nodes, 0)
            assert kinds["AttentionPilotCompareStopwatch"] == samplers
    else:
        expect(tab.panel()).to_contain_text("Other attention nodes, left as they are:")
    undo_to(tab, before)

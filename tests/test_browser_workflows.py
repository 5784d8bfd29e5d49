"""The benchmark node and the example workflows in headless Chromium, in both renderers."""

import io
import itertools
import json
import os
import shutil

import numpy as np
import pytest
from browser import NO_CHROMIUM, RENDERERS, ComfyPage, chromium, find_chromium
from pack_plugin import ROOT
from PIL import Image
from playwright.sync_api import expect

pytestmark = pytest.mark.xdist_group("server")
expect.set_options(timeout=60_000)
EXAMPLES = ROOT / "example_workflows"
#: Each node's left, top, right and bottom, as it is drawn.
BOXES = """() => app.graph.nodes.map(node => {
    const drawn = document.querySelector(`.lg-node[data-node-id="${node.id}"]`);
    const [x, y, width, height] = node.getBounding();
    return [x, y, x + width, y + (drawn?.offsetHeight ?? height)];
})"""


@pytest.fixture(scope="module", params=RENDERERS)
def tab(request, server, comfyui):
    shutil.copy(comfyui / "input" / "example.png", server.folder / "input")
    if find_chromium() is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(NO_CHROMIUM)
    with chromium() as browser:
        yield ComfyPage(browser, server, request.param, viewport={"width": 800, "height": 1200})


def is_shown_whole(locator):
    return locator.evaluate("each => each.scrollHeight <= each.clientHeight + 1")


def chart_width(tab):
    """The most white pixels in a row of the screen. Only the chart is white, or nearly so."""
    screen = np.array(Image.open(io.BytesIO(tab.page.screenshot())).convert("RGB"))
    return (screen > 245).all(2).sum(1).max()


def check_example(tab, name):
    page, example = tab.page, json.loads((EXAMPLES / f"{name}.json").read_text("utf-8"))
    page.evaluate("w => app.loadGraphData(w, true, true, null, {openSource: 'template'})", example)
    models = [model for node in example["nodes"] for model in node["properties"].get("models", [])]
    for model in models:
        link = page.locator(f"a[href^='{model['url']}']:visible")
        expect(link).to_be_in_viewport(ratio=1)
    assert link.bounding_box()["height"] >= 10
    assert link.evaluate("a => getComputedStyle(a).color === getComputedStyle(a.parentNode).color")
    for one, other in itertools.combinations(page.evaluate(BOXES), 2):
        assert any(one[n + 2] <= other[n] or other[n + 2] <= one[n] for n in (0, 1)), (one, other)

    saved = page.evaluate("async () => JSON.stringify(await app.graphToPrompt())")
    assert "attention_pilot_example" not in saved and "AttentionPilot" in saved
    with pytest.raises(RuntimeError) as refusal:
        tab.server.request("/prompt", {"prompt": json.loads(saved)["output"]})
    faults = json.loads(str(refusal.value).partition(": ")[2])["node_errors"].values()
    lacking = {error["extra_info"].get("received_value") for f in faults for error in f["errors"]}
    assert lacking == {model["name"] for model in models} and not tab.errors


@pytest.mark.parametrize("tab", RENDERERS[:1], indirect=True)
@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.json")))
def test_an_example_opens_at_its_note_and_lacks_only_its_model_files(tab, name):
    check_example(tab, name)


def test_a_workflow_from_before_the_two_switches_keeps_its_values_and_its_pattern(tab):
    saved = {
        "backend": "Sage", "quality": "fast", "density": 0.3, "sparse_start": 0.1,
        "sparse_end": 0.9, "dense_layers": "1", "min_tokens": 4096,
    }  # fmt: skip
    workflow = json.loads((EXAMPLES / "Flux text to image.json").read_text("utf-8"))
    (node,) = (each for each in workflow["nodes"] if each["type"] == "AttentionPilot")
    node["inputs"], node["widgets_values"] = node["inputs"][:9], [*saved.values()]
    node["inputs"][1]["link"] = 900
    output = {"name": "pattern", "type": "ATTENTION_PATTERN", "links": [900]}
    workflow["nodes"].append(
        {"id": 900, "type": "AttentionPilotSparge", "pos": [0, 0], "outputs": [output]}
    )
    workflow["links"].append([900, 900, 0, node["id"], 1, "ATTENTION_PATTERN"])
    tab.page.evaluate("w => app.loadGraphData(w)", workflow)
    inputs = tab.page.evaluate("async () => (await app.graphToPrompt()).output")
    inputs = inputs[str(node["id"])]["inputs"]
    added = {"dense_start": False, "dense_references": False, "pattern": ["900", 0]}
    assert inputs == saved | added | {"model": inputs["model"]}


def test_the_benchmark_example_does_so_in_either_renderer(tab):
    check_example(tab, "Benchmark on Wan")


def test_the_benchmark_is_readable_runs_again_and_shows_no_progress_after_a_cancel(tab):
    page = tab.page
    tab.clear()
    wan = tab.add("WeightlessWan", 1500, 150, layers=1)
    node = tab.add(
        "AttentionPilotBenchmark", 100, 150, model=(wan, 0), positive=(wan, 1), negative=(wan, 1),
        latent_image=(wan, 2), steps=1, cfg=1, warm_up_steps=0, seed=len(tab.renderer),
        settings="PyTorch exact" + "\n# a comment" * 11,
    )  # fmt: skip
    first = tab.run()["outputs"][node]["images"]
    tab.server.wait_for(lambda: chart_width(tab) > 500, 30)
    assert is_shown_whole(page.locator("textarea:visible"))

    with page.expect_response("**/api/prompt") as answer:
        if tab.renderer == "vue":
            page.get_by_role("button", name="Run again").click()
        else:
            where = """id => {
                const node = app.graph.getNodeById(id);
                const { y } = node.widgets.find(each => each.type === "button");
                return app.canvasPosToClientPos([node.pos[0] + 200, node.pos[1] + y + 10]);
            }"""
            page.mouse.click(*page.evaluate(where, node))
    job = answer.value.json()["prompt_id"]
    again = tab.server.wait_for(lambda: tab.server.request(f"/history/{job}"), 300)[job]
    assert again["outputs"][node]["images"] != first

    tab.set(node, steps=10_000)
    tab.queue()
    try:
        expect(page.get_by_text("Sampling 1 of 3: Stock ComfyUI")).to_be_visible()
    finally:
        tab.server.request("/interrupt", {})
    expect(page.get_by_text("Sampling 1 of 3")).to_have_count(0)
    tab.finish()
    assert not tab.errors

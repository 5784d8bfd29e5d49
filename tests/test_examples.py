"""The example workflows, as files. test_browser_workflows.py opens them."""

import json
import re

import pytest
from pack_plugin import ROOT
from PIL import Image

EXAMPLES = sorted((ROOT / "example_workflows").glob("*.json"))
each_example = pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)


def nodes_of(path):
    return json.loads(path.read_text("utf-8"))["nodes"]


@each_example
def test_the_note_links_each_file_under_its_folder(path):
    nodes = nodes_of(path)
    (note,) = (node["widgets_values"][0] for node in nodes if node["type"] == "MarkdownNote")
    listed = {
        (folder, *link)
        for folder, links in re.findall(r"\*\*models/(\w+)\*\*([^*]+)", note)
        for link in re.findall(r"\[(.+?)\]\((.+?)#attention-pilot\)", links)
    }
    models = [model for node in nodes for model in node["properties"].get("models", [])]
    assert listed == {(model["directory"], model["name"], model["url"]) for model in models}
    assert listed and all(url.endswith(f"/{name}") for _, name, url in listed)


@each_example
def test_nothing_lies_under_a_node_that_grows_in_a_run(path):
    nodes = nodes_of(path)
    growing = [
        node for node in nodes if re.match("Save|AttentionPilot|KSampler(A|$)", node["type"])
    ]
    assert growing
    for node in growing:
        (left, top), (width, _) = node["pos"], node["size"]
        under = [
            other["type"]
            for other in nodes
            if other["pos"][1] > top and left - other["size"][0] < other["pos"][0] < left + width
        ]
        assert not under, node["type"]


@each_example
def test_it_has_a_thumbnail(path):
    with Image.open(path.with_suffix(".jpg")) as image:
        assert image.format == "JPEG" and image.width == image.height

"""Which runs the server keeps for the page, and whose they are."""

import sys
from types import SimpleNamespace

import pytest

from attention_pilot.nodes.page import runs
from attention_pilot.session.settings import Settings


class Server:
    """As much of ComfyUI's as a report meets."""

    client_id, last_node_id = "page", "sampler"

    def __init__(self):
        self.prompt_queue, self.sent = self, []

    def start(self, job, seed=0, key="a", saved_as="x"):
        prompt = {
            "1": {"class_type": "AttentionPilot", "inputs": {}},
            "seed": {"class_type": "Int", "inputs": {"value": seed}},
            "sampler": {"class_type": "KSampler", "inputs": {"model": ["1", 0], "s": ["seed", 0]}},
            "save": {"class_type": "Save", "inputs": {"image": ["sampler", 0], "name": saved_as}},
        }
        node = {"id": 1, "type": "AttentionPilot", "properties": {"attention_pilot_key": key}}
        self.running = (
            0,
            job,
            prompt,
            {"extra_pnginfo": {"workflow": {"id": "w", "nodes": [node]}}},
        )

    def get_current_queue_volatile(self):
        return [self.running], []

    def send_sync(self, event, run, client):
        self.sent.append(run)


@pytest.fixture
def host(monkeypatch):
    host = Server()
    module = SimpleNamespace(PromptServer=SimpleNamespace(instance=host))
    monkeypatch.setitem(sys.modules, "server", module)
    monkeypatch.setattr(runs, "_runs", [])
    return host


def report(node, name):
    runs.reporter(SimpleNamespace(unique_id=node, dynprompt=None), Settings())({"name": name})


def test_a_busy_node_does_not_push_another_nodes_run_out(host):
    host.start("job")
    report("1", "quiet")
    for number in range(200):
        report("2", number)
    kept = runs.recent()
    assert [run["report"]["name"] for run in kept] == ["quiet", *range(137, 200)]
    dropped = {ended for run in host.sent for ended in run["dropped"]}
    assert [run["ended"] for run in host.sent if run["ended"] not in dropped] == [
        run["ended"] for run in kept
    ]


def test_a_cached_job_gets_the_run_that_made_its_result(host):
    for seed in (1, 2):
        host.start(f"job {seed}", seed)
        report("1", f"seed {seed}")
    first = runs.recent()[0]["ended"]
    for job in ("again", "and again"):
        host.start(job, seed=1, key="b", saved_as="y")
        runs.recall(host, job, ["1", "seed", "sampler"])
    host.start("another seed", seed=3)
    runs.recall(host, "another seed", ["1", "seed", "sampler"])
    host.start("not cached", seed=2)
    runs.recall(host, "not cached", ["1", "seed"])
    assert [(r["job"], r["key"], r["report"]["name"], r["cached_from"]) for r in runs.recent()] == [
        ("job 1", "a", "seed 1", None),
        ("job 2", "a", "seed 2", None),
        ("and again", "b", "seed 1", first),
    ]

"""Notice that a job has sampled past an Attention Pilot node, as past one on an unused branch."""

import logging
import sys
from collections.abc import Container
from typing import Any

from . import runs
from .jobs import Job


def passed(job: Job, worked: Container[str]) -> dict[str, Any]:
    """For a job that has ended. `worked` holds the ids of the nodes that showed progress."""
    own = [run for run in runs.recent() if run["job"] == job.id]
    sampled = [node for node, entry in job.prompt.items() if node in worked and _samples(entry)]
    bare = [node for node in sampled if all(run["sampler"] != node for run in own)]
    idle = [
        node
        for node, entry in job.prompt.items()
        if entry.get("class_type") == "AttentionPilot" and all(run["node"] != node for run in own)
    ]
    warning = None
    if bare and idle:
        warning = (
            f"Attention Pilot {_listed(idle)} never ran: the model reached sampler {_listed(bare)} "
            "another way. The node may be on a branch that is switched off, or lead nowhere. "
            '"Add to this workflow" puts one on every way to a sampler.'
        )
        logging.getLogger("attention_pilot").warning("%s", warning)
    workflow = job.place_of(sampled[0])["workflow"] if sampled else None
    return {"workflow": workflow, "warning": warning, "idle": idle if bare else []}


def _samples(entry: dict[str, Any]) -> bool:
    """Decoders and upscalers show progress too."""
    inputs = entry.get("inputs", {})
    kind = sys.modules["nodes"].NODE_CLASS_MAPPINGS.get(entry.get("class_type"))
    gives_a_latent = "LATENT" in getattr(kind, "RETURN_TYPES", ())
    return "sampler_name" in inputs or (
        gives_a_latent and ("model" in inputs or "guider" in inputs)
    )


def _listed(nodes: list[str]) -> str:
    return " and ".join(f"#{node}" for node in nodes)

"""Read what ComfyUI's server knows of a job: its prompt, and the workflow that it came from."""

import hashlib
import json
import sys
from dataclasses import dataclass
from typing import Any

#: The property in which the page gives each node a random key. Unlike the node's id it is never
#: reused, and unlike the workflow's id it outlasts Save As.
KEY = "attention_pilot_key"
#: Where the page notes, in a queued node's `_meta`, a hash of all that leads to the node.
SIGNATURE = "attention_pilot_signature"


def running_server() -> Any:
    """ComfyUI's `PromptServer`, or None where nodes run without one."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


@dataclass(frozen=True)
class Job:
    id: str | None
    prompt: dict[str, Any]
    #: Whatever the client sent. A job sent through the API may have none.
    extra: Any

    def place_of(self, node: str) -> dict[str, str | None]:
        """The fields of a run that tell the page whose it is."""
        place: dict[str, str | None] = {"node": node, "job": self.id}
        place |= dict.fromkeys(("workflow", "key", "signature"))
        try:
            graph = workflow = self.extra["extra_pnginfo"]["workflow"]
            place["workflow"] = str(workflow["id"])
            subgraphs = workflow.get("definitions", {}).get("subgraphs", [])
            for part in node.split(":"):
                found = _with_id(graph["nodes"], part)
                graph = _with_id(subgraphs, found["type"])
            place["key"] = str(found["properties"][KEY])
            place["signature"] = str(self.prompt[node]["_meta"][SIGNATURE])
        except (KeyError, TypeError, AttributeError):
            pass
        return place

    def fingerprint(self, node: str | None) -> str | None:
        """Of a node's inputs and all that leads to them, by which ComfyUI caches its result."""
        if node is None or node not in self.prompt:
            return None
        seen, waiting = {}, [node]
        while waiting:
            if (each := waiting.pop()) in self.prompt and each not in seen:
                inputs = self.prompt[each].get("inputs", {})
                seen[each] = (self.prompt[each].get("class_type"), inputs)
                waiting += [str(x[0]) for x in inputs.values() if isinstance(x, list) and x]
        return hashlib.sha256(json.dumps(seen, sort_keys=True, default=str).encode()).hexdigest()


def _with_id(items: list[Any], wanted: str) -> Any:
    return next((each for each in items if str(each["id"]) == wanted), None)


def find_job(server: Any, job: str | None = None) -> Job:
    """The job with this id, which may have ended; or else the running one. It is empty if none."""
    queue = server.prompt_queue
    items = [item for item in queue.get_current_queue_volatile()[0] if job in (None, item[1])]
    if job is not None and not items:
        items = [entry["prompt"] for entry in queue.get_history(job).values()]
    return Job(*items[0][1:4]) if items else Job(None, {}, None)


def node_name(node: str | None) -> str:
    """How reports name a node of the running job: by its id, and its title if the user gave one."""
    if node is None or (server := running_server()) is None:
        return "Attention Pilot"
    entry = find_job(server).prompt.get(node, {})
    title = meta.get("title") if isinstance(meta := entry.get("_meta"), dict) else None
    usual = sys.modules["nodes"].NODE_DISPLAY_NAME_MAPPINGS.get(entry.get("class_type"))
    own = f' "{" ".join(str(title).split())[:60]}"' if title and title != usual else ""
    return f"Attention Pilot{own} #{node}"

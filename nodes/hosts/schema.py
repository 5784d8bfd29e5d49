"""What those nodes share: the main node's inputs, and its way to report."""

import logging
from collections.abc import Callable, Container
from typing import Any

from comfy_api.latest import io

from ...integrations.seam import OnReport, UnknownSeam
from ...session.settings import Settings
from ..attention_pilot import AttentionPilot
from ..page.runs import reporter

_log = logging.getLogger("attention_pilot")


def settings_inputs(without: Container[str] = ()) -> list[Any]:
    inputs = AttentionPilot.define_schema().inputs
    return [x for x in inputs if x.id not in ("model", "pattern") and x.id not in without]


def schema(
    node_id: str, pack: str, description: str, aliases: list[str], inputs: list[Any], output: Any
) -> io.Schema:
    return io.Schema(
        node_id=f"AttentionPilot{node_id}",
        display_name=f"Attention Pilot for {pack}",
        category="model/patch",
        description=description,
        search_aliases=aliases,
        inputs=inputs,
        outputs=[output],
        hidden=[io.Hidden.unique_id, io.Hidden.dynprompt],
        not_idempotent=True,
    )


def patched_or_unchanged(
    node: Any, given: Any, settings: Settings, patch: Callable[[OnReport], Any]
) -> io.NodeOutput:
    """A pack that has changed still renders, as it would without the node."""
    publish = reporter(node.hidden, settings)

    def on_report(report: dict[str, Any]) -> None:
        _log.log(logging.WARNING if report["warnings"] else logging.INFO, "%s", report["summary"])
        publish(report)

    try:
        return io.NodeOutput(patch(on_report))
    except UnknownSeam as unknown:
        _log.warning("Attention Pilot: %s", unknown)
        return io.NodeOutput(given)

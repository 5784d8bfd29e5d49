"""What those nodes share: the main node's inputs, and its way to report."""

from collections.abc import Callable
from functools import partial
from typing import Any

from comfy_api.latest import io

from ...integrations.seam import Declined
from ...session.session import Session
from ...session.settings import Settings
from ...session.verdict import OnReport, Subject, announce
from ..attention_pilot import AttentionPilot
from ..page.jobs import node_name
from ..page.runs import reporter, shown_id


def settings_inputs() -> list[Any]:
    inputs = AttentionPilot.define_schema().inputs
    return [each for each in inputs if each.id not in ("model", "pattern")]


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
    node: Any, model: str, given: Any, settings: Settings, patch: Callable[[OnReport], Any]
) -> io.NodeOutput:
    """A pack that the node cannot work in still renders, as it would without the node."""
    subject = Subject(node_name(shown_id(node.hidden)), model)
    on_report = partial(announce, subject=subject, on_report=reporter(node.hidden, settings))
    try:
        return io.NodeOutput(patch(on_report))
    except Declined as reason:
        with Session(settings.backend, settings.quality) as session:
            session.warn(str(reason))
        on_report(session.report)
        return io.NodeOutput(given)

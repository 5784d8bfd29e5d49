"""What the schemas and outputs of the method nodes share."""

from typing import Any

from comfy_api.latest import io, ui

from ..method import METHOD, Method

_BLOCK_SIZES = ["128x128", "128x64", "64x128", "64x64"]


def schema(
    name: str, title: str, description: str, aliases: list[str], inputs: list[Any]
) -> io.Schema:
    tooltip = "Connect this to the pattern input of Attention Pilot."
    return io.Schema(
        node_id=f"AttentionPilot{name}",
        display_name=f"Attention Pilot: {title}",
        category="model/patch/attention patterns",
        description=description,
        search_aliases=[*aliases, "sparse attention"],
        inputs=inputs,
        outputs=[io.Custom(METHOD).Output(display_name="pattern", tooltip=tooltip)],
    )


def output(method: Method) -> io.NodeOutput:
    text = " ".join(method.notes)
    return io.NodeOutput(method, ui=ui.PreviewText(text) if text else None)


def share_input(name: str, default: float, tooltip: str) -> Any:
    return io.Float.Input(name, default=default, min=0.001, max=1.0, step=0.001, tooltip=tooltip)


def block_size_input(default: str) -> Any:
    return io.Combo.Input(
        "block_size",
        options=_BLOCK_SIZES,
        default=default,
        advanced=True,
        tooltip="Queries x keys in a block. 128x128 is the fastest, and suits the most backends.",
    )


def parse_block_size(text: str) -> tuple[int, int]:
    if text not in _BLOCK_SIZES:
        raise ValueError(f"Unknown block_size {text!r}. Choose from: {', '.join(_BLOCK_SIZES)}.")
    queries, keys = text.split("x")
    return int(queries), int(keys)

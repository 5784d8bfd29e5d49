"""What ComfyUI registers."""

from comfy_api.latest import ComfyExtension, io

from .attention_pilot import AttentionPilot


class Extension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [AttentionPilot]

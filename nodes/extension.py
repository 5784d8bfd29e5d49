"""What ComfyUI registers."""

from comfy_api.latest import ComfyExtension, io
from server import PromptServer

from .attention_pilot import AttentionPilot
from .benchmark.node import AttentionPilotBenchmark
from .page.routes import add_routes


class Extension(ComfyExtension):
    async def on_load(self) -> None:
        # Programs that run workflows without ComfyUI's server have no instance.
        if server := getattr(PromptServer, "instance", None):
            add_routes(server)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [AttentionPilot, AttentionPilotBenchmark]

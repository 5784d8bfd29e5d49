"""What ComfyUI registers."""

from comfy_api.latest import ComfyExtension, io
from nodes import EXTENSION_WEB_DIRS
from server import PromptServer

from . import methods
from .attention_pilot import AttentionPilot
from .benchmark.node import AttentionPilotBenchmark
from .compare.nodes import CompareResult, CompareStopwatch
from .hosts.flash_vsr import FlashVSRPipeline
from .hosts.raylight import Raylight
from .hosts.wan_video_wrapper import WanVideo
from .page.address import fix_address
from .page.routes import add_routes

NODES: list[type[io.ComfyNode]] = [
    AttentionPilot, AttentionPilotBenchmark, *methods.NODES, FlashVSRPipeline, WanVideo, Raylight,
    CompareStopwatch, CompareResult,
]  # fmt: skip


class Extension(ComfyExtension):
    async def on_load(self) -> None:
        # Programs that run workflows without ComfyUI's server have no instance.
        if server := getattr(PromptServer, "instance", None):
            add_routes(server)
            fix_address(EXTENSION_WEB_DIRS)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return NODES

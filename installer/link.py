"""Make ComfyUI load a pack that pip installed, which it would not find by itself."""

import shutil
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]
_FOLDER = "attention-pilot"
_SHIM = '''"""Written by `python -m attention_pilot link`. Delete this folder to unlink."""

from pathlib import Path

import attention_pilot

comfy_entrypoint = attention_pilot.comfy_entrypoint
WEB_DIRECTORY = str(Path(attention_pilot.__file__).with_name(attention_pilot.WEB_DIRECTORY))
'''


def link(comfyui: Path) -> Path:
    """Write a small folder into `custom_nodes`, and return it. A ValueError says why not."""
    # The portable build has ComfyUI one level down, and a user may name `custom_nodes` itself.
    places = (comfyui / "custom_nodes", comfyui / "ComfyUI" / "custom_nodes", comfyui.resolve())
    custom_nodes = next((x for x in places if x.name == "custom_nodes" and x.is_dir()), None)
    if custom_nodes is None:
        raise ValueError(f"{comfyui} has no custom_nodes folder. Give the folder of ComfyUI.")
    for clone in custom_nodes.glob("*/nodes/attention_pilot.py"):
        if clone.parents[1].suffix != ".disabled":
            raise ValueError(f"{clone.parents[1]} already holds the pack, so no link is needed.")
    shim = custom_nodes / _FOLDER
    entry = shim / "__init__.py"
    is_ours = entry.is_file() and b"python -m attention_pilot link" in entry.read_bytes()
    if shim.exists() and not is_ours:
        raise ValueError(f"{shim} exists and is not a link of this pack's. Move it away first.")
    shim.mkdir(exist_ok=True)
    entry.write_text(_SHIM, "utf-8")
    # ComfyUI looks for templates in this folder only.
    shutil.copytree(_ROOT / "example_workflows", shim / "example_workflows", dirs_exist_ok=True)
    return shim

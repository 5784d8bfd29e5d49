"""Get the scripts served whatever the pack's folder is called."""

import urllib.parse
from pathlib import Path

_WEB = Path(__file__).resolve().parents[2] / "web"


def fix_address(web_folders: dict[str, str]) -> None:
    """`web_folders` is ComfyUI's map from a part of the URL to a pack's scripts.

    aiohttp answers 404 below a static prefix that holds a space or an accent, such as that of a
    second download, "attention-pilot (1)".
    """
    for name, folder in list(web_folders.items()):
        if urllib.parse.quote(name, safe="()+,") != name and Path(folder).resolve() == _WEB:
            web_folders["attention-pilot"] = web_folders.pop(name)

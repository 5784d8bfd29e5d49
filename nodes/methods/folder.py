"""The files that the nodes offer: those in models/attention_pilot, and the checkpoints."""

from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.latest import io

FOLDER, _CHECKPOINTS = "attention_pilot", "diffusion_models"
#: A dropdown's first entry starts with this, and goes on to say what having no file means.
_NO_FILE = "none:"

folder_paths.add_model_folder_path(FOLDER, str(Path(folder_paths.models_dir, FOLDER)))


def file_input(
    name: str, without: str, suffixes: tuple[str, ...], tooltip: str, checkpoints: bool = False
) -> Any:
    names = list(folder_paths.get_filename_list(FOLDER))
    if checkpoints:
        names += [f"{_CHECKPOINTS}/{each}" for each in folder_paths.get_filename_list(_CHECKPOINTS)]
    options = [f"{_NO_FILE} {without}", *(x for x in names if x.lower().endswith(suffixes))]
    return io.Combo.Input(name, options=options, default=options[0], tooltip=tooltip)


def find(name: str) -> Path | None:
    """The file that a dropdown's value stands for. It cannot lie outside the models folders."""
    if name.startswith(_NO_FILE):
        return None
    path = folder_paths.get_full_path(FOLDER, name)
    if path is None and name.startswith(f"{_CHECKPOINTS}/"):
        path = folder_paths.get_full_path(_CHECKPOINTS, name.removeprefix(f"{_CHECKPOINTS}/"))
    if path is None:
        raise ValueError(f"{name}: There is no such file in models/{FOLDER}.")
    return Path(path)


def fingerprint(name: str | None) -> object:
    """Changes when the file does, so that ComfyUI reads it again."""
    try:
        status = path.stat() if name and (path := find(name)) else None
    except (ValueError, OSError):
        return None  # running the node says what is wrong
    return status and (status.st_size, status.st_mtime_ns)

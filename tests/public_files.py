"""Files that the methods' authors published. They are not part of the project."""

import os
from pathlib import Path

import pytest
from pack_plugin import ROOT

STRATEGY = "sta-mask_strategy_hunyuan.json.gz"
THRESHOLDS = "sparge-CogVideoX-2b_0.06_0.07.pt"


def public(name):
    folder = Path(os.environ.get("ATTENTION_PILOT_DATA", ROOT.parent / "shared" / "data"))
    if not (folder / name).is_file():
        pytest.skip(f"{name} is not in {folder}; set ATTENTION_PILOT_DATA")
    return folder / name

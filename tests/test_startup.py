"""What loading the nodes does to a ComfyUI that is starting."""

import compileall
import json
import shutil
import subprocess
import sys

from pack_plugin import ROOT

START = """
import asyncio, gc, json, logging, os, sys, time, warnings
import comfy.cli_args
comfy.cli_args.args.cpu = True
import utils.install_util  # before `nodes` puts another `utils` on the path
import nodes, server, torch, comfy_api.latest
import comfy_config.config_parser  # ComfyUI has needed it for its own nodes by then

def state():
    watched = ("torch", "torch.nn.functional", "nodes")
    names = {
        f"{name}.{attribute}": id(value)
        for name, module in list(sys.modules.items())
        if name in watched or name.startswith("comfy.")
        for attribute, value in vars(module).items()
        if not isinstance(value, type(sys))
    }
    cuda = torch.backends.cuda
    return names | {
        "environment": dict(os.environ),
        "path": sys.path + sys.meta_path,
        "logging": (logging.root.level, logging.root.handlers[:], warnings.filters[:]),
        "random": torch.get_rng_state().tolist(),
        "precision": (torch.get_float32_matmul_precision(), torch.get_default_dtype()),
        "kernels": (cuda.flash_sdp_enabled(), cuda.cudnn_sdp_enabled(), cuda.math_sdp_enabled()),
    }

before = state()
gc.freeze()  # a collection of what ComfyUI has made is not the pack's doing
start = time.process_time()
assert asyncio.run(nodes.load_custom_node(sys.argv[1]))
seconds, after = time.process_time() - start, state()
assert "AttentionPilot" in nodes.NODE_CLASS_MAPPINGS
print(json.dumps([seconds, [name for name in before if after[name] != before[name]]]))
"""


def test_loading_the_nodes_changes_no_global_and_is_quick(comfyui, tmp_path):
    pack = tmp_path / "pack"
    shutil.copytree(ROOT, pack, ignore=shutil.ignore_patterns(".*", "tests"))
    compileall.compile_dir(pack, quiet=1)  # as after the first start
    output = subprocess.check_output([sys.executable, "-c", START, pack], cwd=comfyui, text=True)
    seconds, changed = json.loads(output.splitlines()[-1])
    assert not changed and seconds < 0.3

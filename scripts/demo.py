"""Start a real ComfyUI with the pack, sample a weightless Wan model, and print the summary.

python scripts/demo.py [--backend NAME] [--quality NAME] [--density SHARE] [--this-python]
"""

import argparse

from comfy_server import running, workflow
from environment import prepare


def main() -> None:
    parser = argparse.ArgumentParser(description="Sample a small Wan model through the node.")
    parser.add_argument("--backend", default="Auto", help="as the dropdown spells it")
    parser.add_argument("--quality", default="balanced")
    parser.add_argument("--density", type=float, default=0.2, help="0 turns sparsity off")
    parser.add_argument("--this-python", action="store_true", help="install no packages")
    options = parser.parse_args()
    python, comfyui = prepare(options.this_python)
    settings = {name: getattr(options, name) for name in ("backend", "quality", "density")}
    print(f"Starting ComfyUI from {comfyui}", flush=True)
    try:
        with running(python, comfyui) as server:
            device = server.request("/system_stats")["devices"][0]["name"]
            print(f"Sampling five steps on {device}", flush=True)
            print(*server.execute(workflow(**settings, min_tokens=1024)), sep="\n")
    except RuntimeError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()

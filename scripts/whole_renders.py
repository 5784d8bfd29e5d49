"""Compare whole renders under each quality, and under Sage, Kitchen INT8 and Sol where installed.

    COMFYUI_PATH=... python scripts/whole_renders.py [--steps 4 16] [--out FOLDER]
    COMFYUI_PATH=... python scripts/whole_renders.py bigbuckbunny.mp4 [--steps 2+2 4 8 20]

The first renders the test model, and gives each row's PSNR against `exact`, with a plot and a sheet
of frames. The second gives the error of each call on the real set. Run this with ComfyUI's Python.
"""

import argparse
from pathlib import Path

import host  # noqa: F401
import fidelity
import figures
import torch
from environment import DEV

from attention_pilot.core.device import local_devices


def on_the_test_model(options: argparse.Namespace) -> None:
    size = fidelity.Size(*options.size)
    tables = fidelity.measure(size, list(map(int, options.steps or (4, 16))), options.seeds)
    for steps, table in tables.items():
        fidelity.print_table(steps, table)
    options.out.mkdir(parents=True, exist_ok=True)
    figures.plot(tables, f"The test model on {local_devices()[0]}", options.out / "fidelity.png")
    figures.sheet(tables[max(tables)], options.out / "frames.jpg")
    print(f"\nWrote fidelity.png and frames.jpg to {options.out}")


def on_the_real_set(options: argparse.Namespace) -> None:
    import real_set  # which imports transformers' models

    if not torch.cuda.is_available():
        raise SystemExit("The real set needs a GPU, and torch sees none.")
    activations = real_set.Activations(options.clip, options.encoder, options.noise)
    schedules = ["2+2", "4", "8", "20"] if options.steps is None else options.steps
    if schedules:
        real_set.print_renders(activations, schedules)
    real_set.print_encoder(activations)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description="Compare whole renders.")
    parser.add_argument("--steps", nargs="*")
    model = parser.add_argument_group("the test model")
    model.add_argument("--seeds", type=int, default=2, help="each renders a batch of four")
    model.add_argument(
        "--size", type=int, nargs=3, default=(832, 480, 81), metavar=("WIDTH", "HEIGHT", "FRAMES")
    )
    model.add_argument("--out", type=Path, default=DEV, help="the folder for the pictures")
    real = parser.add_argument_group("the real set")
    real.add_argument("clip", nargs="?", help="a video of at least 83 frames")
    real.add_argument("--encoder", help="a folder with V-JEPA 2, to download nothing")
    real.add_argument("--noise", action="store_true", help="use tensors that have no sparsity")
    options = parser.parse_args()
    if not options.clip and not all(each.isdigit() and int(each) for each in options.steps or ()):
        parser.error("the test model takes whole numbers of steps, such as --steps 4 16")
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    print(local_devices()[0])
    (on_the_real_set if options.clip else on_the_test_model)(options)


if __name__ == "__main__":
    main()

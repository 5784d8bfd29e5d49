"""Compare whole renders under each quality, and under Sage, Kitchen INT8 and Sol where installed.

    COMFYUI_PATH=... python scripts/whole_renders.py [--steps 4 16] [--out FOLDER]
    COMFYUI_PATH=... python scripts/whole_renders.py bigbuckbunny.mp4 [--steps 2+2 4 8 20]
    COMFYUI_PATH=... python scripts/whole_renders.py bigbuckbunny.mp4 --models h3 ltx2 [--steps 8]
    COMFYUI_PATH=... python scripts/whole_renders.py bigbuckbunny.mp4 --calls [28x7800] [--profile]

The first renders the test model, and gives each row's PSNR against `exact`, with a plot and a sheet
of frames. The others use the real set: for runs of Wan and then the encoder's own output, for runs
of the models that are named, or for single calls. Run this with ComfyUI's Python.
"""

import argparse
from pathlib import Path

import host  # noqa: F401
import fidelity
import figures
import torch
from contenders import dense_peers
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
    import calls  # these import transformers' models
    import real_set

    try:
        shapes = [calls.Shape.read(text) for text in options.calls or calls.SHAPES]
    except ValueError as error:
        raise SystemExit(f"--calls: {error}.") from None
    activations = real_set.Activations(options.clip, options.encoder, options.noise)
    is_plain = options.models is None and options.calls is None
    schedules = ["2+2", "4", "8", "20"] if options.steps is None else options.steps
    for name in options.models or ["wan"] * is_plain:
        if schedules:
            real_set.print_renders(real_set.RENDERS[name](), name, activations, schedules)
    if is_plain:
        real_set.print_encoder(activations)
    if options.calls is not None:
        for print_one in [calls.print_times] + [calls.print_profiles] * options.profile:
            for shape in shapes:
                print_one(activations, shape)


def read_options(arguments: list[str] | None = None) -> argparse.Namespace:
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
    real.add_argument("--models", nargs="+", choices=["wan", "h3", "ltx2"])
    real.add_argument("--calls", nargs="*", metavar="HEADSxTOKENS[+REFERENCES]")
    real.add_argument("--profile", action="store_true", help="also list those calls' kernels")
    options = parser.parse_args(arguments)
    if not options.clip and (options.models or options.calls is not None):
        parser.error("--models and --calls need a clip, which comes before them")
    if options.profile and options.calls is None:
        parser.error("--profile needs --calls")
    if not options.clip and not all(each.isdigit() and int(each) for each in options.steps or ()):
        parser.error("the test model takes whole numbers of steps, such as --steps 4 16")
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    return options


@torch.inference_mode()
def main() -> None:
    options = read_options()
    if options.clip and not torch.cuda.is_available():
        raise SystemExit("The real set needs a GPU, and torch sees none.")
    print(f"{local_devices()[0]}. Dense peers: {', '.join(dense_peers()) or 'none'}.")
    (on_the_real_set if options.clip else on_the_test_model)(options)


if __name__ == "__main__":
    main()

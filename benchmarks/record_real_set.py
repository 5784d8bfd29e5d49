"""Record the real set: q, k and v from a trained video transformer.

    python benchmarks/record_real_set.py bigbuckbunny.mp4 real_set.safetensors

See encoder.py. It also needs safetensors, and takes seconds on a GPU or 20 minutes on two cores.
"""

import argparse

import torch
from encoder import MODEL, Encoder, read_clip  # type: ignore[import-not-found]  # run as a script
from safetensors.torch import save_file

LAYERS = [3, 9, 15, 21]
HEADS = slice(0, 16, 8)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Record q, k and v from V-JEPA 2.")
    parser.add_argument("clip")
    parser.add_argument("output")
    parser.add_argument("--encoder", default=MODEL, help="a folder with it, to download nothing")
    arguments = parser.parse_args()
    with torch.inference_mode():
        encoder = Encoder(arguments.encoder, LAYERS[-1] + 1)
        qkv = encoder.activations(read_clip(arguments.clip).to(encoder.device), HEADS)
    picked = [x.unflatten(1, (-1, 2))[:, LAYERS].flatten(1, 2) for x in qkv]
    save_file(dict(zip("qkv", picked, strict=True)), arguments.output)

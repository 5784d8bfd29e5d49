"""Sparge thresholds for each layer: SpargeAttn's tuned checkpoints, and the JSON that we save."""

import json
import re
import uuid
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path

import torch
from torch import Tensor

from ..patterns.sparge import Sparge
from .reading import JSON_SUFFIXES, File, about, check_size, count_of, read_json, read_tensors

_FORMAT, _VERSION = "attention-pilot sparge thresholds", 1
_VECTORS = ("is_sparse", "cdfthreshd", "simthreshd1")
_KEY = re.compile(rf"(.*?)(\d+)\.(\D*(?:attn\d\D*)?)\.({'|'.join(_VECTORS)})")
#: What SpargeAttn's kernels use on every GPU but Hopper.
_AUTHORS_BLOCKS = (128, 64)


def load_thresholds(file: File) -> list[Sparge]:
    """A pattern for each layer."""
    with about(file) as path:
        return _from_json(path) if path.suffix.lower() in JSON_SUFFIXES else _from_tensors(path)


def save_thresholds(file: File, layers: Sequence[Sparge]) -> None:
    """Write a .json file for `load_thresholds`. A failure leaves any earlier file as it was."""
    path = Path(file)
    if path.suffix.lower() != ".json":
        raise ValueError(f"{path.name}: Thresholds are saved as .json.")
    if not layers or not all(isinstance(layer, Sparge) for layer in layers):
        raise ValueError("layers must hold a patterns.Sparge for each layer.")
    lines = ",\n".join(f"  {json.dumps(asdict(layer))}" for layer in layers)
    text = f'{{"format": "{_FORMAT}", "version": {_VERSION}, "layers": [\n{lines}\n]}}\n'
    draft = path.with_suffix(f".{uuid.uuid4().hex[:8]}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _from_json(path: Path) -> list[Sparge]:
    stored = read_json(path)
    if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
        raise ValueError(f'It holds no Sparge thresholds: its "format" is not "{_FORMAT}".')
    _check_version(stored.get("version"))
    if not isinstance(layers := stored.get("layers"), list) or not layers:
        raise ValueError('It has no list of "layers".')
    return [_layer(number, settings) for number, settings in enumerate(layers)]


def _check_version(version: object) -> None:
    """It may stand in quotes."""
    if not re.fullmatch(r"[1-9]\d{0,5}", str(version)):
        raise ValueError(f'Its "version" must be {_VERSION}, not {json.dumps(version)[:40]}.')
    if int(str(version)) > _VERSION:
        raise ValueError(
            f"Its version is {version}, and this Attention Pilot reads {_VERSION}. Update the pack."
        )


def _layer(number: int, settings: object) -> Sparge:
    known = [field.name for field in fields(Sparge)]
    try:
        if not isinstance(settings, dict) or not set(settings) <= set(known):
            raise ValueError(f"Its settings must be among {', '.join(known)}.")
        return Sparge(**settings)
    except ValueError as error:
        raise ValueError(f"Layer {number}: {error}") from error


def _from_tensors(path: Path) -> list[Sparge]:
    check_size(path.stat().st_size)
    stacks: dict[str, dict[int, dict[str, Tensor]]] = defaultdict(lambda: defaultdict(dict))
    for match, tensor in read_tensors(path, _KEY):
        stacks[f"{match[1]}N.{match[3]}"][int(match[2])][match[4]] = tensor
    if not stacks:
        raise ValueError("It holds no Sparge thresholds: no name ends in .cdfthreshd.")
    layers: list[Sparge] = []
    for name in sorted(stacks, key=lambda name: "single" in name):  # after the double blocks
        for index in range(count_of(f"{name}, N =", stacks[name])):
            layers.append(_tuned(len(layers), stacks[name][index]))
    return layers


def _tuned(number: int, vectors: dict[str, Tensor]) -> Sparge:
    if missing := [name for name in _VECTORS if name not in vectors]:
        raise ValueError(f"Layer {number} lacks {missing[0]}.")
    is_sparse, cdf, similarity = (vectors[name] for name in _VECTORS)
    if not is_sparse.shape == cdf.shape == similarity.shape or cdf.dim() != 1:
        raise ValueError(f"Layer {number}: {', '.join(_VECTORS)} are not equally long vectors.")
    dense = ~is_sparse.bool()  # cdf 1 keeps every block, with no need to test similarity
    cdf, similarity = torch.where(dense, 1.0, cdf), torch.where(dense, -1.0, similarity)
    settings = {"cdf": cdf, "similarity": similarity, "sink": True, "block_size": _AUTHORS_BLOCKS}
    return _layer(number, settings)

"""Read JSON and tensors from files that come from anywhere. Nothing in them is ever run."""

import contextlib
import gzip
import json
import os
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..core.problem import one_line

File = str | os.PathLike[str]
JSON_SUFFIXES = (".json", ".gz")
TENSOR_SUFFIXES = (".safetensors", ".sft", ".pt", ".pth", ".ckpt", ".bin")
#: For settings, once unpacked. FastVideo's largest strategy takes 4 MB, and 9 MB as UTF-16.
MOST_BYTES = 32 << 20


@contextlib.contextmanager
def about(file: File) -> Iterator[Path]:
    """Puts the file's name before the message of any ValueError."""
    path = Path(file)
    try:
        if not path.is_file():
            raise ValueError(f"There is no such file in {path.parent}.")
        yield path
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from error


def read_json(path: Path) -> Any:
    """In UTF-8, UTF-16 or UTF-32, and gzipped if the name ends in .gz. 3.0 is read as 3."""
    check_size(path.stat().st_size)
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with _readable_as("JSON"), opener(path, "rb") as stream:
        data = stream.read(MOST_BYTES + 1)
    check_size(len(data))
    repeated: list[str] = []

    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            repeated.append(Counter(key for key, _ in pairs).most_common(1)[0][0])
        return found

    with _readable_as("JSON"):
        loaded = json.loads(data, parse_float=_number, object_pairs_hook=table)
    if repeated:
        raise ValueError(f"It has the key {repeated[0][:40]!r} more than once.")
    return loaded


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def read_tensors(path: Path, wanted: re.Pattern[str]) -> list[tuple[re.Match[str], Tensor]]:
    """The tensors whose whole name matches. The rest of a checkpoint is not kept in memory."""
    if path.suffix.lower() in (".safetensors", ".sft"):
        from safetensors import safe_open

        with _readable_as("safetensors"), safe_open(path, "pt") as stored:
            matches = filter(None, map(wanted.fullmatch, stored.keys()))
            return [(match, stored.get_tensor(match[0]).clone()) for match in matches]
    with _readable_as("a PyTorch file of tensors alone"):
        if is_archive := zipfile.is_zipfile(path):
            _verify(path)
        loaded = torch.load(path, "cpu", weights_only=True, mmap=is_archive)
    if isinstance(loaded, dict):
        loaded = loaded.get("state_dict", loaded)
    if not isinstance(loaded, dict):
        raise ValueError(f"It holds a {type(loaded).__name__}, not tensors by name.")
    return [
        (match, tensor.detach().clone())  # a copy lets go of the file
        for name, tensor in loaded.items()
        if (match := wanted.fullmatch(str(name))) and isinstance(tensor, Tensor)
    ]


def _verify(path: Path) -> None:
    """torch.load compares no checksums, and would map a compressed entry as if it were plain."""
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            if entry.compress_type != zipfile.ZIP_STORED:
                raise ValueError("its archive has been compressed")
            if entry.CRC:  # torch.save can be told to write none
                with archive.open(entry) as stream:  # which raises at the end if it does not match
                    while stream.read(1 << 24):
                        pass


def check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise ValueError(f"It is larger than {MOST_BYTES >> 20} MiB, the limit for settings.")


def count_of(what: str, numbers: Collection[int]) -> int:
    """How many there are, if they are 0, 1, 2 and so on with no gap."""
    for number in range(len(numbers)):
        if number not in numbers:
            raise ValueError(f"It has {what} {max(numbers)}, but lacks {what} {number}.")
    return len(numbers)


@contextlib.contextmanager
def _readable_as(kind: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each reader has errors of its own for damage
        # torch's own message advises turning weights_only off.
        reason = "" if "weights_only" in str(error) else f" ({one_line(error)})"
        raise ValueError(f"It is damaged, or is not {kind}{reason}.") from error

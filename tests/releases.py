"""The releases of a backend that PyPI has, and the signatures in their source. None is imported."""

import ast
import inspect
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from pack_plugin import ROOT
from packaging.specifiers import SpecifierSet

#: These make FlashAttention 2's setup.py package its Python files, and compile nothing.
NO_CUDA = {"FLASH_ATTENTION_SKIP_CUDA_BUILD": "TRUE", "FLASH_ATTENTION_FORCE_BUILD": "TRUE"}


def releases(name, wanted):
    """Each wanted version, with the folder that holds its files."""
    listing = subprocess.run(
        [sys.executable, "-m", "pip", "index", "versions", "--pre", name],
        capture_output=True, text=True,
    )  # fmt: skip
    if listing.returncode and not os.environ.get("CI"):
        pytest.skip("PyPI cannot be reached")
    versions = re.search("Available versions: (.*)", listing.stdout)[1].split(", ")
    versions = list(SpecifierSet(wanted, prereleases=True).filter(versions))
    with ThreadPoolExecutor(4) as pool:
        return dict(zip(versions, pool.map(lambda each: fetch(name, each), versions), strict=True))


def fetch(name, version):
    folder = ROOT / ".dev" / "releases" / f"{name}-{version}"
    if not any(folder.glob("*.dist-info")):
        # Kitchen's wheel for a Mac holds the same Python files as the others, and no kernels.
        platform = ["--python-platform", "aarch64-apple-darwin"] if "kitchen" in name else []
        subprocess.run(
            [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps", *platform,
             "--no-build-isolation", "--target", folder, f"{name}=={version}"],
            env=os.environ | NO_CUDA, check=True,
        )  # fmt: skip
    return folder


def signature(module, name):
    """Of what this file exports under the name, following its imports; None if there is nothing.

    A `**kwargs` is left out, since it swallows what the function does not know.
    """
    for node in ast.walk(ast.parse(module.read_bytes())):
        if isinstance(node, ast.FunctionDef) and node.name == name:
            given = node.args
            required = len(given.args) - len(given.defaults)
            return inspect.Signature(
                [_parameter(x.arg, place >= required) for place, x in enumerate(given.args)]
                + [
                    _parameter(x.arg, default is not None, inspect.Parameter.KEYWORD_ONLY)
                    for x, default in zip(given.kwonlyargs, given.kw_defaults, strict=True)
                ]
            )
        if isinstance(node, ast.ClassDef) and node.name == name:  # a named tuple
            fields = [x for x in node.body if isinstance(x, ast.AnnAssign)]
            return inspect.Signature([_parameter(x.target.id, x.value is not None) for x in fields])
        if isinstance(node, ast.ImportFrom) and name in [x.asname or x.name for x in node.names]:
            base = module.parents[node.level - 1] if node.level else _site(module)
            source = base.joinpath(*node.module.split("."))
            source = source / "__init__.py" if source.is_dir() else source.with_suffix(".py")
            return signature(source, next(x.name for x in node.names if name in (x.asname, x.name)))
    return None


def _site(module):
    return next(folder for folder in module.parents if any(folder.glob("*.dist-info")))


def _parameter(name, optional, kind=inspect.Parameter.POSITIONAL_OR_KEYWORD):
    return inspect.Parameter(name, kind, default=None if optional else inspect.Parameter.empty)

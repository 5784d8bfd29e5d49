"""Each adapter's calls fit the real signatures of every version in use that PyPI has.

The signatures come from the releases' source, and the arithmetic from the stand-ins.
"""

import importlib
from dataclasses import replace

import stand_ins
from packaging.version import Version
from releases import releases, signature
from stand_ins import gpu

from attention_pilot.backend_loader import probe
from attention_pilot.backend_loader.backends.flash import Flash2, Flash4, FlashBackend
from attention_pilot.backend_loader.backends.kitchen import Kitchen
from attention_pilot.backend_loader.backends.sage import Sage
from attention_pilot.core.layout import Layout
from attention_pilot.core.problem import Unusable


def as_released(folder, module, *names):
    """Give the stand-in's functions this release's signatures, and remove those that it lacks."""
    path = folder.joinpath(*module.split("."))
    source = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    stand_in = importlib.import_module(module)
    for name in names:
        if real := signature(source, name):
            setattr(stand_in, name, held_to(real, getattr(stand_in, name)))
        else:
            delattr(stand_in, name)


def held_to(real, function):
    def checked(*arguments, **keywords):
        return function(**real.bind(*arguments, **keywords).arguments)

    checked.__signature__ = real
    return checked


def served(kind):
    """Make every sort of call that the adapter takes, and say which there were."""
    try:
        backend = kind.load(gpu("sm89"))
    except Unusable:
        return set()
    sorts = set()
    for call in probe.calls_for(backend):
        backend.run(call)
        sorts.add("sparse" if call.pattern else "dense")
        if kind is Kitchen and call.pattern:
            backend.run(replace(call, layout=Layout(9, 309)))
        elif isinstance(backend, FlashBackend) and not call.pattern:
            backend.run(replace(call, window=(8, 8)))
    return sorts


def expected(version, **first_with):
    return {sort for sort, first in first_with.items() if Version(version) >= Version(first)}


def test_kitchen(site):
    found = releases("comfy-kitchen", ">=0.2.26")  # ComfyUI 0.30 pins that
    assert {"0.2.26", "0.2.39", "0.2.44"} <= set(found)
    for version, folder in found.items():
        site.add("comfy_kitchen", stand_ins.KITCHEN)
        names = [
            name + end for name in ("int8_attention", "sol_attn") for end in ("", "_is_available")
        ]
        as_released(folder, "comfy_kitchen", *names)
        assert served(Kitchen) == expected(version, dense="0.2.30", sparse="0.2.33"), version


def test_sage_1(site):
    found = releases("sageattention", "==1.*")
    assert "1.0.6" in found
    for version, folder in found.items():
        site.add("sageattention", stand_ins.SAGE_1)
        as_released(folder, "sageattention", "sageattn")
        assert served(Sage) == expected(version, dense="1.0.5"), version


def test_flash_2(site):
    found = releases("flash-attn", ">=2.6.3")
    assert "2.8.3" in found
    for version, folder in found.items():
        site.add("flash_attn", stand_ins.flash("dropout_p"))
        as_released(folder, "flash_attn", "flash_attn_func")
        assert served(Flash2) == {"dense"}, version


def test_flash_4(site):
    found = releases("flash-attn-4", ">=4.0.0b1")
    assert "4.0.0b43" in found
    for version, folder in found.items():
        site.add("flash_attn", stand_ins.FLASH_4)
        as_released(folder, "flash_attn.cute", "flash_attn_func")
        as_released(folder, "flash_attn.cute.block_sparsity", "BlockSparseTensorsTorch")
        assert served(Flash4) == expected(version, dense="4.0.0b1", sparse="4.0.0b11"), version

"""The FlashVSR packs' pipelines. They make the block mask and keep the streaming cache, and hand
q, k and v in window order to each block's `self_attn.attn`."""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from ..core.blocks import cdiv
from ..core.inputs import AttentionInputs, Pattern, validated_inputs
from ..core.scratch import head_groups
from ..kernels import reference
from ..library.consuming import may_overwrite_q
from ..patterns.fixed import Fixed
from ..session.session import PYTORCH, Session
from ..session.settings import Place, Settings, SparseMethod
from ..session.verdict import OnReport
from .seam import UnknownSeam, replaced

_KNOWN = (
    "ComfyUI-FlashVSR_Ultra_Fast at 9bd91d0, ComfyUI-FlashVSR_Stable at 78586cd and "
    "ComfyUI_FlashVSR at 1c1f7d3"
)
_BLOCKS = ((128, 64), (128, 128))
#: A large call is computed in parts of at least this much of q, each of which overwrites its own
#: queries. Smaller parts would leave the GPU half idle.
_PART_BYTES, _MOST_PARTS = 48 << 20, 4


class _GivenMask(SparseMethod):
    title, scheduled = "FlashVSR's own mask", False

    def pattern(self, call: AttentionInputs, place: Place) -> Pattern | str:
        pattern: Pattern = place.options["pattern"]
        return pattern


def piloted(pipeline: Any, backend: str, quality: str, on_report: OnReport) -> Any:
    """A second face of the pipeline, which has no clone. It shares all its state, and patches the
    model only while it is called."""
    _attention_modules(pipeline)
    Settings(backend, quality)  # so that bad ones are refused now
    plain: Any = getattr(pipeline, "_class_without_attention_pilot", type(pipeline))

    class Piloted(plain):
        _class_without_attention_pilot = plain

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            with _patched(self, Session(backend, quality, pattern=_GivenMask()), on_report):
                return super().__call__(*args, **kwargs)

    face = object.__new__(Piloted)
    face.__dict__ = pipeline.__dict__
    return face


def _attention_modules(pipeline: Any) -> list[Any]:
    try:
        modules = [block.self_attn.attn for block in pipeline.dit.blocks]
        for module in modules:
            inspect.signature(module.forward).bind(q=0, k=0, v=0, attention_mask=module.num_heads)
            if "forward" in vars(module):
                raise TypeError("another node has replaced its attention")
    except (AttributeError, TypeError) as error:
        raise UnknownSeam("FlashVSR pipeline", _KNOWN, str(error)) from None
    return modules


@contextlib.contextmanager
def _patched(pipeline: Any, session: Session, on_report: OnReport) -> Iterator[None]:
    """A chunk of frames counts as a step."""
    chunks = 0
    try:
        modules = _attention_modules(pipeline)
    except UnknownSeam as unknown:  # a later node has changed the shared model
        modules = []
        session.warn(str(unknown))

    def forward(
        layer: int, own: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None = None
    ) -> Any:
        nonlocal chunks
        chunks += layer == 0
        if attention_mask is None:
            return own(q, k, v)
        heads = modules[layer].num_heads
        by_head = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
        place = Place(max(0, chunks - 1), chunks, layer, slice(0, heads))
        try:
            call = validated_inputs(*by_head, quality=session.policy.quality)
            sides = (q.shape[1], k.shape[1]), attention_mask.shape[-2:]
            block_q, block_k = map(cdiv, *sides)
            if (block_q, block_k) not in _BLOCKS:  # as when q and k are one GPU's share
                raise ValueError(f"its mask has blocks of {block_q} by {block_k}")
            pattern = Fixed(call, attention_mask.bool(), (block_q, block_k))
        except ValueError as error:
            session.statistics.note(str(UnknownSeam("FlashVSR pipeline", _KNOWN, str(error))))
            return own(q, k, v, attention_mask)
        return _attend(session, replace(call, pattern=pattern), place).transpose(1, 2).flatten(2)

    try:
        with session, contextlib.ExitStack() as patches:
            for layer, module in enumerate(modules):
                own = partial(forward, layer, module.forward)
                patches.enter_context(replaced(module, "forward", own))
            yield
    finally:
        on_report(session.report)


def _attend(session: Session, call: AttentionInputs, place: Place) -> Tensor:
    def compute(heads: slice) -> Tensor:
        part = call.part(heads)
        here = replace(place, heads=heads, options={"pattern": part.pattern})
        out = session.run(replace(part, pattern=None), here, (place.layer, heads.start), PYTORCH)
        return reference.attend(part) if out is None else out

    parts = min(call.q.nbytes // _PART_BYTES, _MOST_PARTS)
    if parts < 2 or not may_overwrite_q(call):
        return compute(place.heads)
    for heads in head_groups(call, parts):
        call.q[:, heads] = compute(heads)
    return call.q

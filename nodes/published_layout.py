"""The layouts of a model of unknown class, as far as it publishes them for attention patches."""

import math
from dataclasses import dataclass, replace

from ..core.inputs import AttentionInputs
from ..core.layout import NO_VISUAL_TOKENS, Layout
from .sequence_layout import Grid, Options, TokenOrder


@dataclass(frozen=True)
class PublishedLayout(TokenOrder):
    text: int = 0
    #: The latent's grid at each patch size that the model is likely to use.
    grids: tuple[Grid, ...] = ()

    def find(self, call: AttentionInputs, options: Options) -> Layout | None:
        if call.seqlen_k == self.text or call.seqlen_k < call.seqlen_q:  # or cross-attention
            return NO_VISUAL_TOKENS
        references = sum(options.get("reference_image_num_tokens") or ())
        # `img_slice` spans the picture and then the references.
        is_sliced = options.get("img_slice") is not None
        start, end = options["img_slice"] if is_sliced else (self.text, call.seqlen_k)
        # A cache keeps the keys of the references, which then have no queries.
        is_cached = 0 < references == call.seqlen_k - call.seqlen_q
        end = call.seqlen_k if is_cached and end == call.seqlen_q else end
        stop = end - references
        if not 0 <= start < stop <= end <= call.seqlen_k:
            return None
        grid = self._grid_of(stop - start)
        # Each model that counts its references puts its text first, which the length must bear out.
        if not (is_sliced or (references and grid)):
            return None
        keys = Layout(start, stop, grid, ((stop, end),))
        if is_cached and end == call.seqlen_k:
            return replace(keys, references=(), keys=keys)
        return keys if call.seqlen_q == call.seqlen_k else NO_VISUAL_TOKENS

    def may_hold_text(self, call: AttentionInputs) -> bool:
        fits_with_text = self.text and self._grid_of(call.seqlen_k - self.text)
        return bool(fits_with_text) or self._grid_of(call.seqlen_k) is None

    def _grid_of(self, tokens: int) -> Grid | None:
        return next((grid for grid in self.grids if math.prod(grid) == tokens), None)

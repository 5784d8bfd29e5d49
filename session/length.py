"""Whether a call has enough tokens for sparsity to be considered."""

from ..core.inputs import AttentionInputs


def has_other_keys(call: AttentionInputs) -> bool:
    """Whether its layout says that the keys are not the queries' own tokens."""
    return call.layout is not None and call.layout.keys is not None


def is_long_enough(call: AttentionInputs, tokens: int, by_area: bool) -> bool:
    """`by_area` lets more keys make up for fewer queries."""
    queries, keys = call.seqlen_q, call.seqlen_k
    return keys >= tokens and (queries * keys >= tokens**2 if by_area else queries >= tokens)

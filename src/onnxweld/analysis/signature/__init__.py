"""Derives the role of each input and output of a model from its uses in the graph."""

from onnxweld.analysis.signature.derive import derive_signature
from onnxweld.analysis.signature.roles import (
    MASKING_BIAS,
    MIN_TABLE_ROWS,
    Features,
    Ids,
    Lengths,
    Memory,
    Output,
    OutputRole,
    PaddingMask,
    Past,
    Positions,
    Segments,
    Signature,
    State,
    Switch,
    TokenSequence,
)

__all__ = [
    "MASKING_BIAS",
    "MIN_TABLE_ROWS",
    "Features",
    "Ids",
    "Lengths",
    "Memory",
    "Output",
    "OutputRole",
    "PaddingMask",
    "Past",
    "Positions",
    "Segments",
    "Signature",
    "State",
    "Switch",
    "TokenSequence",
    "derive_signature",
]

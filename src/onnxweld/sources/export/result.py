"""The result types of an export."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx_ir as ir
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]


class ReferenceRun(NamedTuple):
    """A feed and PyTorch's outputs for it. Outputs at padded positions are undefined."""

    feed: Arrays
    outputs: Arrays


@dataclass(frozen=True)
class ExportResult:
    model: ir.Model
    pytorch_runs: list[ReferenceRun]
    """Runs at sizes other than the traced ones. They are right-padded, so a narrowed model accepts them too."""
    notes: tuple[str, ...] = ()

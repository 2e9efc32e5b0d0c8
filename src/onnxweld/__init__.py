"""Makes ONNX transformers faster on stock ONNX Runtime."""

from importlib import import_module
from typing import TYPE_CHECKING

from onnxweld.errors import OnnxweldError

if TYPE_CHECKING:
    from onnxweld.api import Result, benchmark, compare, inspect, optimize, optimize_files
    from onnxweld.config.options import Options
    from onnxweld.report.records import Report

__all__ = [
    "OnnxweldError",
    "Options",
    "Report",
    "Result",
    "benchmark",
    "compare",
    "inspect",
    "optimize",
    "optimize_files",
]
_DEFINING_MODULES = {"Options": "config.options", "Report": "report.records"}


def __getattr__(name: str) -> object:
    """Import `name` lazily: importing ONNX takes half a second, which would delay `onnxweld --help`."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_DEFINING_MODULES.get(name, 'api')}"), name)

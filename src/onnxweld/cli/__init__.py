"""The `onnxweld` command."""

from onnxweld.cli.commands import main

__all__ = ["main"]

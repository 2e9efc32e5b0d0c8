"""Controls the errors and log output of PyTorch, transformers and PEFT."""

import contextlib
import logging
import warnings
from collections.abc import Iterator

import torch
import transformers

from onnxweld.errors import OnnxweldError, format_error


@contextlib.contextmanager
def wrap_errors(context: str) -> Iterator[None]:
    """Convert any exception into an OnnxweldError with `context`, its complete message, and it as the cause."""
    try:
        yield
    except OnnxweldError:
        raise
    except Exception as error:
        raise OnnxweldError(f"{context}: {format_root_cause(error)}") from error


def format_root_cause(error: BaseException) -> str:
    while isinstance(error, torch.onnx.OnnxExporterError) and error.__cause__:  # these only name the step that failed
        error = error.__cause__
    return format_error(error)


@contextlib.contextmanager
def suppress_logging() -> Iterator[None]:
    """Disable logs, warnings and progress bars. Missing weights are reported from the loaders' results instead."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        if transformers.logging.is_progress_bar_enabled():
            stack.callback(transformers.logging.enable_progress_bar)
            transformers.logging.disable_progress_bar()
        yield

"""Checks an exported graph against PyTorch's outputs."""

from contextlib import closing

import numpy as np
import onnx_ir as ir

from onnxweld.execute.scenarios import run_scenarios
from onnxweld.inputs.synthetic import Scenario
from onnxweld.runtime.workers import RuntimeFailure
from onnxweld.sources.export.result import Arrays, ReferenceRun

TOLERANCE = 1e-3
"""Relative to an output's largest magnitude. The fp32 kernels of two libraries differ by much less."""


def drop_unused_inputs(run: ReferenceRun, model: ir.Model) -> ReferenceRun:
    """Return `run` without the inputs that `model` does not have."""
    return ReferenceRun({str(value.name): run.feed[str(value.name)] for value in model.graph.inputs}, run.outputs)


def find_first_mismatch(model: ir.Model, runs: list[ReferenceRun]) -> str | None:
    """Run `model` on the feeds of `runs`, and describe the first output that differs from PyTorch's, if any."""
    scenarios = [Scenario("", [drop_unused_inputs(run, model).feed]) for run in runs]
    with closing(run_scenarios(model, scenarios, optimize=False, limit_memory=False)) as results:
        for run, steps in zip(runs, results, strict=True):
            if isinstance(steps, RuntimeFailure):
                raise steps
            if problem := describe_mismatch(run, steps[0]):
                return problem
    return None


def describe_mismatch(run: ReferenceRun, outputs: Arrays) -> str | None:
    """Describe how `outputs` differ from those of `run`, ignoring padded tokens. Return None if they agree."""
    first_name, first_input = next(iter(run.feed.items()))
    context = f"for {first_name} of shape {first_input.shape}"
    for name, expected in run.outputs.items():
        actual = outputs[name]
        mask = None if name.endswith((".conv", ".recurrent")) else run.feed.get("attention_mask")
        if actual.shape != expected.shape:
            return f"{name} has shape {actual.shape}, not {expected.shape}, {context}"
        if (
            mask is not None and expected.ndim == 4 and expected.shape[::2] == mask.shape
        ):  # a cache: batch, heads, tokens, features
            expected, actual = (array.swapaxes(1, 2)[mask == 1] for array in (expected, actual))
        elif mask is not None and expected.shape[:2] == first_input.shape:
            expected, actual = (array[mask[:, -expected.shape[1] :] == 1] for array in (expected, actual))
        error = np.abs(actual - expected).max() / max(np.abs(expected).max(), np.finfo(np.float32).tiny)
        if not error <= TOLERANCE:
            return f"{name} is off by {error:.1e} of its range {context}"
    return None

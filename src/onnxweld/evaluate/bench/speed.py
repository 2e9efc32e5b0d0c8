"""The short benchmark that ends an optimization."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxweld.evaluate.bench.workload import Workload, time_models
from onnxweld.io.save import compute_model_size
from onnxweld.runtime.session import Session, fits_in_memory
from onnxweld.runtime.workers import RuntimeFailure

MAX_SECONDS = 1.0
_BYTES_PER_SECOND = 100e6  # a small model is timed for a shorter time


@dataclass(frozen=True)
class Speed:
    """The median latency of the original and of the optimized model, on the workload that `inputs` describes."""

    before_ms: float
    after_ms: float
    inputs: str
    operators_before: Mapping[str, float] | None = None  # seconds
    operators_after: Mapping[str, float] | None = None


def time_before_and_after(
    before: ir.Model, after: ir.Model, workloads: Sequence[Workload], provider: str, *, profile: bool
) -> Speed | None:
    """Time both models on the first of `workloads` that runs, interleaved if they fit in memory together."""
    groups = [(before, after)] if fits_in_memory(4 * compute_model_size(before)) else [(before,), (after,)]
    seconds = min(MAX_SECONDS, 0.02 + compute_model_size(before) / _BYTES_PER_SECOND)
    for workload in workloads:
        try:
            (before_timing,), (after_timing,) = (
                timings for group in groups for timings in time_models(group, [workload], seconds, provider=provider)
            )
            profiles = [_profile_model(model, workload, provider) for model in (before, after) if profile]
        except RuntimeFailure:
            continue  # such as a sequence longer than the model supports
        return Speed(before_timing.median_ms, after_timing.median_ms, workload.name, *profiles)
    return None


def _profile_model(model: ir.Model, workload: Workload, provider: str) -> Mapping[str, float]:
    with Session(model, provider=provider) as session:
        return session.profile(workload.cast_inputs_for(model).feed)

"""The quantization records of the report."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from onnxweld.evaluate.budget import Answers
from onnxweld.quantize.layers import WeightMatrix
from onnxweld.quantize.mixed_precision import get_initial_plan
from onnxweld.quantize.validation import Outcome


@dataclass(frozen=True)
class QuantizedLayer:
    name: str  # of its weights
    form: str
    weights: int
    error: float | None  # of the layer's own output, as a relative root mean square
    label: str = ""  # its position and its role, such as "layer 3, MLP up"


@dataclass(frozen=True)
class Quantization:
    """The errors, and the fields from `output` on, are None where nothing was run."""

    precision: str
    layers: tuple[QuantizedLayer, ...]
    kept_higher: tuple[str, ...]  # the layers that the budget moved to a more exact scheme
    calibrated: bool
    output: str | None = None  # the one that uses most of its budget
    metric: str | None = None
    budget: float | None = None
    error: float | None = None
    top_token_agreement: float | None = None  # for logits
    measured_on: str | None = None
    worst_kind: str | None = None  # of input, if there were several; the error is the one on that kind
    samples: int = 0  # how many it was measured on
    is_held_out: bool = False  # the search did not see them; calibration never does
    answers: Answers | None = None


def summarize_outcome(
    precision: str, outcome: Outcome, origin: str, test_count: int, labels: Mapping[WeightMatrix, str]
) -> Quantization:
    """Return the record of `outcome`, which was tested on `test_count` samples of `origin`."""
    check, initial_plan = outcome.test_check, get_initial_plan(outcome.candidates)
    selected = [outcome.candidates[group][scheme] for group, scheme in outcome.plan.items()]
    summary = Quantization(
        precision,
        layers=tuple(
            QuantizedLayer(
                layer.name,
                params.scheme.name,
                layer.weight_tensor.size,
                params.layer_errors[layer] ** 0.5 if check else None,
                labels[layer],
            )
            for params in selected
            for layer in params.group
        ),
        kept_higher=tuple(layer.name for x in selected if x.scheme != initial_plan[x.group] for layer in x.group),
        calibrated=any(params.statistics for params in selected),
    )
    if check is None:
        return summary
    return replace(
        summary,
        output=check.output,
        metric=check.metric,
        budget=check.budget,
        error=check.error,
        top_token_agreement=check.agreement,
        measured_on=origin,
        worst_kind=check.kind or None,
        samples=test_count,
        answers=outcome.answers,
    )

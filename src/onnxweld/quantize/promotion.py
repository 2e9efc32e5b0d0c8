"""Promotes layer groups to more accurate schemes, greedily by error reduction per unit of added latency."""

import numpy as np

from onnxweld.quantize.calibration import Candidates
from onnxweld.quantize.candidate import QuantizationCandidate
from onnxweld.quantize.context import QuantContext
from onnxweld.quantize.layers import LayerGroup
from onnxweld.quantize.parallel import map_in_parallel
from onnxweld.quantize.plan import Plan

_MAX_UNQUANTIZED_FRACTION = 2 / 3  # of the weights; with more, the model no longer has the requested precision
_GENERATED_PER_PROMPT_TOKEN = 0.25  # the assumed workload of a decoder


def estimate_plan_latency(context: QuantContext, candidates: Candidates, plan: Plan) -> float:
    """Estimate the total latency of the groups in `plan`, in the units of the target's cost model."""
    return sum(_estimate_latency(candidates[group][scheme], context) for group, scheme in plan.items())


def _estimate_latency(candidate: QuantizationCandidate, context: QuantContext) -> float:
    first_layer, out_features = candidate.group[0], sum(layer.out_features for layer in candidate.group)
    scheme, cost_model = candidate.scheme, context.target.cost_model
    latency = first_layer.estimate_latency(scheme, out_features, cost_model)
    if context.signature.carried:
        weight_count = first_layer.in_features * out_features  # includes inactive experts, since they occupy memory
        latency += _GENERATED_PER_PROMPT_TOKEN * cost_model.estimate_decode_latency(scheme.kernel_config, weight_count)
    return (candidate.statistics.row_count if candidate.statistics else 1) * latency


def promote_groups(
    context: QuantContext,
    plan: Plan,
    candidates: Candidates,
    sensitivities: dict[LayerGroup, float],
    error_ratio: float,
) -> Plan:
    """Return `plan` with groups promoted until the predicted error is `error_ratio` times its current value.

    `sensitivities` holds the model's error per unit of local error, for each group that may be promoted.
    """
    choices = [(group, scheme) for group in sensitivities for scheme in candidates[group]]
    all_candidates = [candidates[group][scheme] for group, scheme in choices]
    weight_counts = {group: sum(layer.weight_tensor.size for layer in group) for group in sensitivities}
    local_errors = (map if context.is_large else map_in_parallel)(_get_expected_error, all_candidates)
    errors = np.array([sensitivities[group] * error for (group, _), error in zip(choices, local_errors, strict=True)])
    latencies = np.array([_estimate_latency(candidate, context) for candidate in all_candidates])
    unquantized_counts = np.array([0 if scheme.is_quantized else weight_counts[group] for group, scheme in choices])
    max_unquantized_count = _MAX_UNQUANTIZED_FRACTION * sum(weight_counts.values())
    initial_indices = {group: index for index, (group, scheme) in enumerate(choices) if scheme == plan[group]}
    # For each choice, the index of the choice that is currently selected for the same group.
    selected = np.array([initial_indices[group] for group, _ in choices], int)
    excess_error = (1 - error_ratio) * errors[np.unique(selected)].sum()
    while excess_error > 0:
        unquantized_count = unquantized_counts[np.unique(selected)].sum()
        is_within_limit = unquantized_counts <= max(max_unquantized_count - unquantized_count, 0)
        # The first unquantized group may have any size, unless it is the only group.
        is_within_limit |= not unquantized_count and len(weight_counts) > 1
        is_eligible = (np.arange(len(choices)) > selected) & is_within_limit
        error_reductions = errors[selected] - errors
        # In a small layer, a more accurate scheme may also be faster.
        added_latencies = np.maximum(latencies - latencies[selected], 1)
        # Capping the reduction at the excess favors a cheap last promotion.
        scores = np.where(is_eligible, np.minimum(error_reductions, excess_error) / added_latencies, 0)
        best_index = int(scores.argmax())
        if scores[best_index] <= 0:
            break
        excess_error -= error_reductions[best_index]
        selected[selected == selected[best_index]] = best_index
    return {**plan, **dict(choices[index] for index in selected)}


def _get_expected_error(candidate: QuantizationCandidate) -> float:
    return candidate.expected_error

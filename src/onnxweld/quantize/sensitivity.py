"""Measures how much of a model's error each layer causes, by quantizing a few layers at a time."""

import math

import numpy as np

from onnxweld.evaluate.budget import BudgetCheck, Evaluator
from onnxweld.evaluate.sample_kinds import Sample
from onnxweld.inputs.token_feeds import count_tokens
from onnxweld.progress import Stage, report_stage
from onnxweld.quantize.calibration import Candidates
from onnxweld.quantize.context import QuantContext
from onnxweld.quantize.layers import LayerGroup
from onnxweld.quantize.plan import SWITCH_INPUT_NAME, Plan, apply_switchable_plan
from onnxweld.quantize.sample_split import batch_short_feeds, truncate_feed

MAX_ERROR = 1e9  # stands for an infinite error
_MIN_PROBES, _MAX_PROBES = 16, 96
_MIN_PROBED_ERROR = 0.1  # of the budget: adjacent groups that together use less are probed together
_PROBE_TOKEN_RANGE = (128, 1024)  # for a large model and for a small one
_RUN_OVERHEAD_TOKENS = 12  # starting a run takes as long as this many
_MAX_AUTOREGRESSIVE_SAMPLES = 4
_PROBE_OPERATIONS = 2e10  # tokens times weights


def measure_sensitivities(
    context: QuantContext, evaluator: Evaluator, candidates: Candidates, plan: Plan, check: BudgetCheck
) -> dict[LayerGroup, float]:
    """Return, for each quantized group of `plan`, the error of `check` per unit of the group's local noise."""
    plan = {group: scheme for group, scheme in plan.items() if scheme.is_quantized}
    groups, errors = list(plan), dict[range, float]()
    if not groups or context.is_large:  # a probe holds both forms of every layer, which a large model cannot
        return dict.fromkeys(groups, 1.0)
    samples, probe_count = _select_probe_samples(context, evaluator, check.kind)
    with context.open_candidate(
        context.lower(apply_switchable_plan(context.create_builder(), candidates, plan))
    ) as runner:
        evaluator = evaluator.with_samples(samples, runner, {SWITCH_INPUT_NAME: np.zeros(len(groups), np.float32)})
        range_count = min(check.budget_used**check.exponent / _MIN_PROBED_ERROR, len(groups), probe_count)
        pending = _split_range(range(len(groups)), math.ceil(range_count))
        for completed in range(1, probe_count + 1):
            if not pending and not (pending := _split_most_sensitive_range(errors, probe_count - completed)):
                break
            indices = pending.pop()
            switches = np.isin(np.arange(len(groups)), indices).astype(np.float32)
            checks = evaluator.evaluate(runner, extra_inputs={SWITCH_INPUT_NAME: switches}).checks
            error = max(x.error for x in checks if (x.output, x.metric) == (check.output, check.metric))
            errors[indices] = min((error / check.budget) ** check.exponent, MAX_ERROR)
            report_stage(Stage.MEASURE_SENSITIVITY, completed, completed + len(pending))
    sensitivities: dict[LayerGroup, float] = {}
    for indices in sorted(errors, key=lambda indices: indices.start):
        probed = [groups[index] for index in indices]
        noise = sum(candidates[group][plan[group]].expected_error for group in probed)
        sensitivities |= dict.fromkeys(probed, errors[indices] / noise if noise else 0.0)
    return sensitivities


def _select_probe_samples(context: QuantContext, evaluator: Evaluator, kind: str) -> tuple[list[Sample], int]:
    """Return the samples of `kind` that each probe runs, and the probe count, which is lower for large inputs."""
    weight_count = 1 + sum(layer.weight_tensor.size for layer in context.layers)
    max_tokens = int(np.clip(_PROBE_OPERATIONS / weight_count, *_PROBE_TOKEN_RANGE))
    feeds, token_count = [], 0
    for sample in (sample for sample in evaluator.samples if sample.kind == kind):
        feeds.append(truncate_feed(sample.feed, context, max_tokens))
        token_count += max(count_tokens(feeds[-1], context.task.signature), _RUN_OVERHEAD_TOKENS)
        if token_count >= max_tokens or (context.task.is_autoregressive and len(feeds) == _MAX_AUTOREGRESSIVE_SAMPLES):
            break
    probe_count = int(np.clip(_MAX_PROBES * 2 * max_tokens // token_count, _MIN_PROBES, _MAX_PROBES))
    return [Sample(feed, kind) for feed in batch_short_feeds(feeds, context)], probe_count


def _split_range(indices: range, count: int) -> list[range]:
    return [indices[part * len(indices) // count : (part + 1) * len(indices) // count] for part in range(count)]


def _split_most_sensitive_range(errors: dict[range, float], remaining_probes: int) -> list[range]:
    """Remove the range with the largest error from `errors` and return its halves, unless that error is negligible."""
    largest = max((indices for indices in errors if len(indices) > 1), key=errors.__getitem__, default=None)
    if largest is None or not remaining_probes or errors[largest] < _MIN_PROBED_ERROR:
        return []
    del errors[largest]
    return _split_range(largest, 2)

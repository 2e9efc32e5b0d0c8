"""Checks whether two models, of which nothing else is known, compute the same outputs."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxweld.analysis.signature import Signature
from onnxweld.errors import OnnxweldError
from onnxweld.evaluate.verify.cases import make_standard_cases, make_window_cases
from onnxweld.evaluate.verify.difference import compute_relative_error, get_output_tolerances, may_have_masked_rows
from onnxweld.evaluate.verify.reference import Difference, Reference, compare_runs, find_undefined_output, run_sample
from onnxweld.execute.partitions import exceeds_host_memory
from onnxweld.execute.scenarios import open_session, run_scenario
from onnxweld.graph.nodes import Feed, describe_node
from onnxweld.inputs.samples import Samples
from onnxweld.inputs.synthetic import Scenario, create_synthesizer
from onnxweld.io.load import copy_model
from onnxweld.io.metadata import is_right_padded
from onnxweld.runtime.workers import RuntimeFailure
from onnxweld.tasks.task import Task

# A lossy model has no tolerance, so only an error far above its own on a single short row counts as a fault.
_LOSSY_ERROR_RATIO, _MIN_LOSSY_LIMIT = 10, 0.25


@dataclass(frozen=True)
class OutputError:
    output: str
    error: float  # the largest difference, over the magnitude of the first model's ordinary entries
    inputs: str
    tolerance: float

    @property
    def tolerance_used(self) -> float:
        return self.error / max(self.tolerance, sys.float_info.min)


@dataclass(frozen=True)
class Divergence:
    """The first tensor that both models compute under one name, and that differs."""

    tensor: str
    node: str
    error: float


class ModelPair:
    """The single-component task `reference` and a `candidate` for its model, on the verifier's scenarios."""

    def __init__(self, reference: Task, candidate: ir.Model, samples: Samples | None, tolerance: float | None) -> None:
        self._original, self._candidate, self._signature = reference.entry, candidate, reference.signature
        self._is_tolerance_fixed, models = tolerance is not None, (self._original, candidate)
        limits, candidate_limits = (
            get_output_tolerances(x.inference) for x in (reference.synthesizer, create_synthesizer(candidate))
        )
        self._tolerances = {x: max(limits[x], candidate_limits[x]) if tolerance is None else tolerance for x in limits}
        self._right_padding = any(map(is_right_padded, models))
        self._lenient = self._right_padding or any(map(may_have_masked_rows, models))
        cases = [x for x in make_standard_cases(candidate, right_padding=self._right_padding) if x.padding != "empty"]
        if self._signature.sequences and not exceeds_host_memory(self._original):
            cases += make_window_cases(models)
        self._reference = Reference(
            self._original, reference.synthesizer, cases, samples, right_padding=self._right_padding
        )
        self._worst: dict[str, tuple[OutputError, Scenario]] = {}

    @property
    def scenario_count(self) -> int:
        return len(self._reference.runs)

    def measure_errors(self, samples: Samples | None) -> list[OutputError]:
        """Return the largest error of each output, on the scenarios and on every one of `samples`."""
        self._record(self._compare_scenarios())
        if not self._is_tolerance_fixed and any(error.tolerance_used > 1 for error, _ in self._worst.values()):
            runs = self._reference.runs
            self._reference.estimate_noise(lenient=self._lenient)
            self._reference.runs = self._reference.runs or runs
            self._worst = {}
            self._record(self._compare_scenarios())
        if samples:
            scenario_errors, self._worst = self._worst, {}
            self._record(self._compare_samples(samples))
            # A mismatch on the user's own sample is the more useful one to report.
            self._worst |= {
                name: entry
                for name, entry in scenario_errors.items()
                if self._worst[name][0].tolerance_used <= min(entry[0].tolerance_used, 1)
            }
        return [error for error, _ in self._worst.values()]

    def measure_lossy_errors(self, *, is_quantized: bool) -> tuple[list[OutputError], OutputError | None]:
        """Return the largest error of each output on the scenarios, and the one that rounding does not explain."""
        differences = list(self._compare_scenarios())
        self._record(differences)
        min_limit = max(_MIN_LOSSY_LIMIT * is_quantized, *self._tolerances.values())
        return [error for error, _ in self._worst.values()], _select_structural_error(
            self._reference, self._candidate, differences, min_limit
        )

    def find_divergence(self) -> Divergence | None:
        """Return the first differing tensor of the main graphs, on the inputs where `measure_errors` was worst."""
        error, scenario = max(self._worst.values(), key=lambda entry: entry[0].tolerance_used)
        if error.tolerance_used <= 1:
            return None
        candidate_values = {value.name: value for node in self._candidate.graph for value in node.outputs}
        names = [x.name for node in self._original.graph for x in node.outputs if x.name and x.name in candidate_values]
        models, runs = [_expose_values(model, names) for model in (self._original, self._candidate)], []
        for model in models:
            try:
                with open_session(model, optimize=False) as session:
                    runs.append(run_scenario(session, scenario))
            except RuntimeFailure:
                return None  # all tensors together exceed the memory limit
        # Tensors that differ in shape or type share only a name.
        compared_names = (*names, *scenario.carried.values())
        expected = [
            {name: first[name] for name in compared_names if _get_type(first[name]) == _get_type(second[name])}
            for first, second in zip(*runs, strict=True)
        ]
        if not all(outputs.keys() >= {*scenario.carried.values()} for outputs in expected):
            scenario = replace(scenario, feeds=scenario.feeds[:1])
        signature, count = create_synthesizer(models[0]).signature, len(scenario.feeds)
        for difference in compare_runs(
            scenario, expected[:count], runs[1][:count], signature, lenient=self._lenient, right_padding=False
        ):
            value = candidate_values.get(difference.output)
            if difference.error > error.tolerance and value and (node := value.producer()):
                return Divergence(difference.output, describe_node(node), difference.error)
        return None

    def _compare_scenarios(self) -> Iterator[Difference]:
        return _compare_scenarios(self._reference, self._candidate, lenient=self._lenient)

    def _compare_samples(self, samples: Samples) -> Iterator[Difference]:
        """Run one sample at a time, since the outputs of all of them need not fit in memory."""
        signature, right_padding, undefined = self._signature, self._right_padding, set[str | None]()
        with (
            open_session(self._original, optimize=False, limit_memory=False) as original,
            open_session(self._candidate, optimize=False, limit_memory=False) as candidate,
        ):
            for index, feed in enumerate(samples.feeds):
                origin = samples.origin if len(samples.feeds) == 1 else f"sample {index + 1} of {samples.origin}"
                scenario, expected = run_sample(original, feed, origin, signature, right_padding=right_padding)
                undefined.add(find_undefined_output(expected))
                actual = run_scenario(candidate, scenario)
                yield from compare_runs(
                    scenario, expected, actual, signature, lenient=self._lenient, right_padding=right_padding
                )
        if None not in undefined:
            raise OnnxweldError(f"the first model's output {undefined.pop()!r} is NaN on all of {samples.origin}")

    def _record(self, differences: Iterable[Difference]) -> None:
        for difference in differences:
            tolerance = self._reference.get_tolerance(difference, self._tolerances)
            error = OutputError(difference.output, difference.error, difference.scenario.description, tolerance)
            if error.output not in self._worst or error.tolerance_used > self._worst[error.output][0].tolerance_used:
                self._worst[error.output] = error, difference.scenario


def find_structural_error(reference: Reference, quantized: ir.Model) -> OutputError | None:
    """Return an error of the `quantized` model on the scenarios of `reference` that rounding does not explain."""
    differences = _compare_scenarios(reference, quantized, lenient=True)
    return _select_structural_error(reference, quantized, list(differences), _MIN_LOSSY_LIMIT)


def measure_task_errors(
    reference: Task, candidate: Task, samples: Samples, tolerance: float | None, provider: str = "cpu"
) -> list[OutputError]:
    """Return the largest error of each output of `candidate`, run end to end on `samples`."""
    limit = max(map(get_task_tolerance, (reference, candidate))) if tolerance is None else tolerance
    names = list(reference.signature.outputs)
    worst = {name: OutputError(name, 0.0, samples.origin, limit) for name in names}
    with reference.open(provider) as first, candidate.align_with(reference).open(provider) as second:
        runs = zip(first.run(samples.feeds, names), second.run(samples.feeds, names), strict=True)
        for index, (expected_steps, actual_steps) in enumerate(runs, 1):
            steps = list(zip(expected_steps, actual_steps, strict=True))
            if undefined := find_undefined_output(dict(expected.outputs) for expected, _ in steps):
                raise OnnxweldError(f"the first model's output {undefined!r} is NaN on sample {index}")
            for position, (expected, actual) in enumerate(steps, 1):
                for name in names:
                    error = compute_relative_error(expected.outputs[name][:, -1], actual.outputs[name][:, -1])
                    if error > worst[name].error:
                        inputs = f"step {position} of sample {index} of {samples.origin}"
                        worst[name] = OutputError(name, error, inputs, limit)
    return list(worst.values())


def get_task_tolerance(task: Task) -> float:
    """Return the sum of the two largest tolerances of the components, since one feeds its errors into the next."""
    limits = (
        max(get_output_tolerances(create_synthesizer(model).inference).values()) for model in task.models.values()
    )
    return sum(sorted(limits)[-2:])


def _compare_scenarios(reference: Reference, model: ir.Model, *, lenient: bool) -> Iterator[Difference]:
    for result in reference.compare(model, lenient=lenient, optimize=False):
        if isinstance(result, Difference):
            yield result
        elif not result[0].is_probe:  # a guard may refuse a probe
            raise RuntimeFailure(f"the second model fails on {result[0].description}: {result[1]}")


def _select_structural_error(
    reference: Reference, model: ir.Model, differences: Iterable[Difference], min_limit: float
) -> OutputError | None:
    """Return the largest of `differences` if it is far above those on a sample or on the shortest single row.

    A model that mixes rows, misreads padding, has another window or swaps its caches has such an error.
    """
    signature, outputs = reference.signature, reference.model.graph.outputs
    # The error of a cache shows in the next step.
    names = {x.name for x in outputs if x.dtype and x.dtype.is_floating_point()} - {*signature.carried.values()}
    differences = [x for x in differences if not x.scenario.is_probe and x.output in names]
    # The rounding of an int8 cache shows only in the later steps.
    has_int8_cache = any(x.name in signature.carried and x.dtype == ir.DataType.INT8 for x in model.graph.inputs)
    single_rows = [
        x for x in differences if (has_int8_cache or not x.step) and _count_rows(x.scenario.feeds[0], signature) == 1
    ]
    synthetic_sizes = (_count_elements(x.scenario) for x in single_rows if x.scenario.description != reference.origin)
    min_size = min(synthetic_sizes, default=0)
    baseline = [
        x.error
        for x in single_rows
        if x.scenario.description == reference.origin or _count_elements(x.scenario) == min_size
    ]
    if not baseline:
        return None
    worst, limit = max(differences, key=lambda x: x.error), max(_LOSSY_ERROR_RATIO * max(baseline), min_limit)
    return OutputError(worst.output, worst.error, worst.scenario.description, limit) if worst.error > limit else None


def _count_rows(feed: Feed, signature: Signature) -> int:
    if signature.sequences:
        return int(feed[signature.sequences[0].input].shape[signature.sequences[0].batch_axis])
    return max((len(array) for array in feed.values() if array.ndim > 1), default=1)


def _expose_values(model: ir.Model, names: Iterable[str]) -> ir.Model:
    """Return a copy of `model` that also outputs the values `names`."""
    model = copy_model(model)
    values: Mapping[str | None, ir.Value] = {value.name: value for node in model.graph for value in node.outputs}
    model.graph.outputs.extend(values[name] for name in names if not values[name].is_graph_output())
    return model


def _count_elements(scenario: Scenario) -> int:
    return sum(array.size for array in scenario.feeds[0].values())


def _get_type(value: object) -> object:
    return getattr(value, "shape", None), getattr(value, "dtype", None)

"""Measures a lossy model against its error budget: every output, on each kind of input by itself."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxweld.config.specs import BudgetSpec
from onnxweld.errors import OnnxweldError
from onnxweld.evaluate.metrics import CHANGED_LABEL_BUDGETS, KlDivergence, Metric, select_metrics
from onnxweld.evaluate.rows import RowExtractor, Rows
from onnxweld.evaluate.sample_kinds import Sample, classify_samples
from onnxweld.graph.nodes import Array, Feed
from onnxweld.inputs.samples import Samples
from onnxweld.inputs.token_feeds import count_tokens
from onnxweld.tasks.declaration import OutputKind
from onnxweld.tasks.task import Runner, Task

_MAX_RETAINED_VALUES = 1 << 26  # of the original's outputs
_PRIOR_SAMPLE_COUNT = 2  # the weight of a metric's typical variation beside the measured one
_STANDARD_ERRORS = 2
_CHOOSING_KINDS = (OutputKind.TOKEN_LOGITS, OutputKind.CLASS_LOGITS, OutputKind.PROBABILITIES, OutputKind.SCORES)


@dataclass(frozen=True)
class Budget:
    """The limits of `spec`, and the kind of each output, which selects its metrics."""

    spec: BudgetSpec
    output_kinds: Mapping[str, OutputKind]
    skips_zero_logits: bool = False  # the model computes no logits for early tokens
    counts_answers: bool = True  # False on synthetic samples, where the top choices are near ties


@dataclass(frozen=True)
class BudgetCheck:
    """The mean error of one output, by one metric, on one kind of input."""

    output: str
    kind: str
    metric: str
    error: float
    budget: float
    agreement: float | None  # for logits, the fraction of rows with the same top token
    margin: float  # a factor of 1 or more, by which the mean on other inputs of this kind may be larger
    exponent: int = 1  # the errors of several layers add up in this power

    @property
    def budget_used(self) -> float:
        return self.error / self.budget


@dataclass(frozen=True)
class Answers:
    """How many top choices differ: of the samples or, for a language model, of the tokens."""

    changed: int
    total: int
    are_tokens: bool
    budget: float | None = None  # the fraction that may change

    @property
    def is_within_budget(self) -> bool:
        return self.budget is None or self.changed / self.total <= self.budget


@dataclass(frozen=True)
class Evaluation:
    checks: Sequence[BudgetCheck]
    answers: Answers | None

    @property
    def worst(self) -> BudgetCheck:
        """The check that uses most of its budget."""
        return max(self.checks, key=lambda check: check.budget_used)

    @property
    def is_within_budget(self) -> bool:
        return self.worst.budget_used <= 1 and (self.answers is None or self.answers.is_within_budget)


@dataclass(frozen=True)
class _SampleError:
    """The errors of one sample's rows by one metric, summed for each column."""

    sums: Array
    row_count: int


class Evaluator:
    """Holds the outputs of the `reference` task on `samples`, and compares those of other runners with them."""

    def __init__(self, reference: Task, samples: Sequence[Sample], budget: Budget, split_index: int = 0) -> None:
        self._split_index = split_index
        self.reference, self.samples, self.budget = reference, samples, budget
        self._signature = reference.signature
        feeds, kinds = [sample.feed for sample in samples], budget.output_kinds
        # The error of a cache that is fed back shows in the next step's outputs.
        caches = {name for name in reference.get_fed_back_outputs(feeds) if kinds[name] is OutputKind.ATTENTION_CACHE}
        self._extractors = {
            name: RowExtractor(self._signature, name, kinds[name], budget.spec.pool, budget.skips_zero_logits)
            for name in [name for name in kinds if name not in caches] or kinds
        }
        token_count = sum(count_tokens(feed, self._signature) for feed in feeds)
        self._values_per_token = _MAX_RETAINED_VALUES // max(token_count, 1)
        with reference.open() as runner:
            # How a runner steps through a sample depends on its index, so each part is run by itself.
            parts = (samples[:split_index], samples[split_index:])
            self._expected = [rows for part in parts if part for rows in self._run_samples(part, runner)]
        self._metrics = {name: self._select_metrics(extractor) for name, extractor in self._extractors.items()}

    def split(self) -> tuple[Evaluator, Evaluator]:
        """Return evaluators with the same metrics for the samples before `split_index`, and for the rest."""
        first, second, index = copy.copy(self), copy.copy(self), self._split_index
        first.samples, first._expected = self.samples[:index], self._expected[:index]
        second.samples, second._expected = self.samples[index:], self._expected[index:]
        return first, second

    def evaluate_task(
        self, task: Task, provider: str = "cpu", on_sample: Callable[[Feed, Feed], None] | None = None
    ) -> Evaluation:
        with task.align_with(self.reference).open(provider) as runner:
            return self.evaluate(runner, on_sample=on_sample)

    def with_samples(self, samples: Sequence[Sample], reference: Runner, extra_inputs: Feed | None = None) -> Evaluator:
        """Return an evaluator with the same metrics for `samples`, run on `reference` with `extra_inputs`."""
        evaluator = copy.copy(self)
        evaluator.samples = samples
        evaluator._expected = list(self._run_samples(samples, reference, extra_inputs))
        return evaluator

    def evaluate(
        self,
        runner: Runner,
        *,
        extra_inputs: Feed | None = None,
        on_sample: Callable[[Feed, Feed], None] | None = None,
    ) -> Evaluation:
        """Run the samples on `runner`. `on_sample` receives the expected and the actual rows of each output."""
        errors: dict[tuple[str, str, int], list[_SampleError]] = defaultdict(list)
        agreements: dict[tuple[str, str], list[Array]] = defaultdict(list)
        answers, answering_outputs = [], list(filter(self._has_answers, self._extractors))
        ranked_outputs = [
            x for x in self._metrics if x in answering_outputs or isinstance(self._metrics[x][0], KlDivergence)
        ]
        actual_rows = self._run_samples(self.samples, runner, extra_inputs)
        for sample, expected, actual in zip(self.samples, self._expected, actual_rows, strict=True):
            if on_sample:
                on_sample(*({name: rows.values for name, rows in side.items()} for side in (expected, actual)))
            for name, metrics in self._metrics.items():
                for index, metric in enumerate(metrics):
                    errors[name, sample.kind, index].append(_measure_error(metric, expected[name], actual[name]))
            same_tops = {name: _compare_tops(expected[name].values, actual[name].values) for name in ranked_outputs}
            for name, is_same in same_tops.items():
                agreements[name, sample.kind].append(is_same)
            if answering_outputs:
                is_same = np.concatenate([same_tops[name] for name in answering_outputs])
                answers.append(is_same if self._answers_are_tokens else np.array([is_same.all()]))
        checks = [
            self._make_check(name, kind, self._metrics[name][index], sample_errors, agreements[name, kind])
            for (name, kind, index), sample_errors in errors.items()
        ]
        return Evaluation(checks, self._count_answers(answers))

    @property
    def limits_answers(self) -> bool:
        """Whether the budget limits the fraction of changed answers."""
        return self._max_changed is not None and any(map(self._has_answers, self._extractors))

    def _select_metrics(self, extractor: RowExtractor) -> list[Metric]:
        rows = [sample[extractor.name] for sample in self._expected]
        if not all(x.is_finite for x in rows):
            raise OnnxweldError(f"the model's output {extractor.name!r} is not finite on the samples, even unquantized")
        return select_metrics(extractor.kind, [x.values for x in rows], has_columns=extractor.has_columns)

    def _run_samples(
        self, samples: Sequence[Sample], runner: Runner, extra_inputs: Feed | None = None
    ) -> Iterator[dict[str, Rows]]:
        feeds = [sample.feed for sample in samples]
        for feed, observations in zip(feeds, runner.run(feeds, self._extractors, extra_inputs), strict=True):
            steps, max_size = list(observations), self._values_per_token * count_tokens(feed, self._signature)
            yield {name: extractor.extract(steps, max_size) for name, extractor in self._extractors.items()}

    def _make_check(
        self, name: str, kind: str, metric: Metric, errors: Sequence[_SampleError], agreements: Sequence[Array]
    ) -> BudgetCheck:
        """Average `errors` in the column where they are largest."""
        row_counts = np.array([error.row_count for error in errors])
        sums = np.nan_to_num(np.broadcast_arrays(*(error.sums for error in errors)), nan=np.inf, posinf=np.inf)
        column_sums = sums[:, sums.sum(axis=0).argmax()]
        is_logits = isinstance(metric, KlDivergence) and agreements
        return BudgetCheck(
            name,
            kind,
            metric.name,
            error=max(float(column_sums.sum() / max(row_counts.sum(), 1)), 0.0),
            budget=self.budget.spec.max_error or metric.budgets[self.budget.spec.level],
            agreement=float(np.concatenate(agreements).mean()) if is_logits else None,
            margin=compute_margin(column_sums / np.maximum(row_counts, 1), metric.typical_variation),
            exponent=metric.exponent,
        )

    def _has_answers(self, name: str) -> bool:
        output, extractor = self._signature.outputs[name], self._extractors[name]
        if not self.budget.counts_answers and self.budget.spec.max_changed is None:
            return False
        # Some of a detector's many candidates change their class in every image.
        has_candidates = output.rank == 3 and output.token_axis is None and self.budget.spec.max_changed is None
        is_choice = extractor.kind in _CHOOSING_KINDS or isinstance(self._metrics[name][0], KlDivergence)
        return extractor.kind is OutputKind.TOKEN_LOGITS or (is_choice and not has_candidates)

    @property
    def _answers_are_tokens(self) -> bool:
        return any(x.kind is OutputKind.TOKEN_LOGITS for x in self._extractors.values())

    @property
    def _max_changed(self) -> float | None:
        spec = self.budget.spec
        if spec.max_changed is not None or spec.max_error is not None or self._answers_are_tokens:
            return spec.max_changed
        return CHANGED_LABEL_BUDGETS[spec.level]

    def _count_answers(self, answers: Sequence[Array]) -> Answers | None:
        if not answers:
            if self.budget.spec.max_changed is not None:
                raise OnnxweldError("--max-changed needs a model that chooses labels, spans or tokens")
            return None
        is_same = np.concatenate(answers)
        return Answers(int((~is_same).sum()), len(is_same), self._answers_are_tokens, self._max_changed)


def make_acceptance_evaluator(reference: Task, samples: Samples, budget: Budget) -> Evaluator:
    """Return the evaluator of every row of `samples`, by which both `optimize` and `compare` accept a model."""
    return Evaluator(reference.with_samples(samples, to_completion=True), classify_samples(samples, reference), budget)


def compute_margin(sample_means: Array, typical_variation: float) -> float:
    """Return the upper confidence bound of the mean of `sample_means`, as a factor of that mean.

    A few samples underestimate their own spread, so it is blended with the metric's `typical_variation`.
    """
    count, mean = len(sample_means), float(sample_means.mean())
    squared_deviations = float(np.square(sample_means / mean - 1).sum()) if 0 < mean < np.inf else 0.0
    variance = (_PRIOR_SAMPLE_COUNT * typical_variation**2 + squared_deviations) / (_PRIOR_SAMPLE_COUNT + count - 1)
    return 1 + _STANDARD_ERRORS * float(np.sqrt(variance / count))


def _measure_error(metric: Metric, expected: Rows, actual: Rows) -> _SampleError:
    if expected.values.shape != actual.values.shape or not actual.is_finite:
        return _SampleError(np.full(1, np.inf), 1)
    with np.errstate(all="ignore"):
        errors = metric.compute_errors(expected.values, actual.values)
    return _SampleError(np.atleast_1d(errors.sum(axis=0)), len(errors))


def _compare_tops(expected: Array, actual: Array) -> Array:
    """Return whether each row has its largest entry in the same column. NaN is never the largest."""
    if expected.shape != actual.shape or not expected.size:
        return np.zeros(len(expected), bool)
    return np.asarray(np.fmax(expected, -np.inf).argmax(axis=1) == np.fmax(actual, -np.inf).argmax(axis=1))

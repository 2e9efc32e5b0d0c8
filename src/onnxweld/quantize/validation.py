"""Tests the result of a search on samples that it did not see, and repeats the search with a lower goal if needed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from onnxweld.evaluate.budget import Answers, Budget, BudgetCheck, Evaluation, Evaluator, make_acceptance_evaluator
from onnxweld.inputs.samples import Samples
from onnxweld.progress import Stage, report_stage
from onnxweld.quantize.calibration import Candidates
from onnxweld.quantize.context import QuantContext
from onnxweld.quantize.mixed_precision import PlanSearch, Trial
from onnxweld.quantize.plan import Plan
from onnxweld.quantize.sample_split import SampleSplit
from onnxweld.rewrite.driver import Driver

_MAX_RETRIES = 3
_MAX_TEST_ERROR = 0.9  # of the budget
_RETRY_OVERSHOOT = 0.95
_CHANGED_ANSWERS_FACTOR = 0.25  # on the error; the count of changed answers follows its square root


@dataclass(frozen=True)
class Outcome:
    """A finished model. The fields after `plan` are None if nothing was run."""

    driver: Driver
    candidates: Candidates
    plan: Plan
    test_check: BudgetCheck | None = None  # the worst on the test samples
    answers: Answers | None = None
    violation: BudgetCheck | Answers | None = None  # what exceeds the budget, on any samples


class Validator:
    """Measures the candidates of `context` on the `split` of `samples`.

    If `checks_all_samples`, a finished task must also pass on every one of `samples`, exactly as in `compare`.
    """

    def __init__(
        self, context: QuantContext, samples: Samples, split: SampleSplit, budget: Budget, *, checks_all_samples: bool
    ) -> None:
        report_stage(Stage.RUN_SAMPLES)
        self._samples, self._budget, self._reference = samples, budget, context.reference
        evaluator = Evaluator(context.reference, [*split.search, *split.test], budget, len(split.search))
        search, self.test = evaluator.split()
        self._search = search if split.search else self.test
        # Every sample of a partitioned model takes long, so it does only for a count that leaves no margin.
        is_affordable = not context.is_large or budget.spec.max_changed is not None
        is_needed = checks_all_samples or evaluator.limits_answers
        self._checks_all_samples = context.task.is_final_component and is_needed and is_affordable

    def measure(self, context: QuantContext, driver: Driver) -> Evaluation:
        with context.open_candidate(driver.builder.model) as runner:
            return self._search.evaluate(runner)

    def search(
        self, context: QuantContext, candidates: Candidates, plan: Plan, build_model: Callable[[Plan], Driver]
    ) -> Outcome:
        """Return the first plan from `plan` on that passes the search's goals and the test, or the closest."""
        search = PlanSearch(context, self._search, candidates, build_model)
        trial = search.search_from(search.run_trial(plan))
        outcome, error_factor = self._validate(context, candidates, trial)
        for _ in range(_MAX_RETRIES):
            if error_factor >= 1 or trial.evaluation.worst.budget_used > 1:
                break
            search.max_budget_used = trial.evaluation.worst.budget_used * error_factor * _RETRY_OVERSHOOT
            if not search.max_budget_used or (trial := search.search_from(trial)).plan == outcome.plan:
                break
            retried, error_factor = self._validate(context, candidates, trial)
            outcome = outcome if retried.violation and not outcome.violation else retried
        return outcome

    def _validate(self, context: QuantContext, candidates: Candidates, trial: Trial) -> tuple[Outcome, float]:
        """Return the outcome of `trial`, and the factor by which its error must shrink, which is 1 or more if none."""
        report_stage(Stage.MEASURE_ERROR)
        task = context.task.with_candidate(trial.driver.builder.model)
        test = trial.evaluation if self._search is self.test else self.test.evaluate_task(task, context.provider)
        checks, answers = [trial.evaluation.worst, test.worst], test.answers
        max_test_error = _MAX_TEST_ERROR * (1 + task.budget_fraction) / 2
        error_factor = max_test_error / test.worst.budget_used if test.worst.budget_used else 1.0
        if self._checks_all_samples and all(check.budget_used <= 1 for check in checks):
            acceptance = self._acceptance.evaluate_task(task, context.provider)
            checks, answers = [*checks, acceptance.worst], acceptance.answers
            error_factor = min(error_factor, 1 / max(acceptance.worst.budget_used, 1))
        worst = max(checks, key=lambda check: check.budget_used)
        violation: BudgetCheck | Answers | None = worst if worst.budget_used > 1 else None
        if answers and not answers.is_within_budget and task.is_final_component and not violation:
            violation, error_factor = answers, min(error_factor, _CHANGED_ANSWERS_FACTOR)
        return Outcome(trial.driver, candidates, trial.plan, test.worst, answers, violation), error_factor

    @cached_property
    def _acceptance(self) -> Evaluator:
        return make_acceptance_evaluator(self._reference, self._samples, self._budget)

"""Moves layers to more exact schemes until the model is measured to be within its budget."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from onnxweld.evaluate.budget import BudgetCheck, Evaluation, Evaluator
from onnxweld.progress import Stage, report_stage
from onnxweld.quantize.calibration import Candidates
from onnxweld.quantize.candidate import QuantizationCandidate
from onnxweld.quantize.context import QuantContext
from onnxweld.quantize.layers import LayerGroup
from onnxweld.quantize.parallel import map_in_parallel
from onnxweld.quantize.plan import Plan
from onnxweld.quantize.promotion import estimate_plan_latency, promote_groups
from onnxweld.quantize.schemes import Scheme
from onnxweld.quantize.sensitivity import MAX_ERROR, measure_sensitivities
from onnxweld.rewrite.driver import Driver

_GOAL_RANGE = (0.3, 0.9)  # fractions of the budget, between which the margin of a check sets its goal
_OVERSHOOT = 0.95  # a round aims this much lower, so that one is usually enough
_UNMEASURED_OVERSHOOT = 0.75  # the same for a round without sensitivities
_MAX_ROUNDS, _MAX_BACKTRACKS = 7, 3
_MIN_BACKTRACK_HEADROOM = 1.2
_NEGLIGIBLE_SLOWDOWN = 1.01  # neither sensitivities nor a backtrack are worth so little


@dataclass(frozen=True)
class Trial:
    """A plan, the driver of its finished model, and that model's errors on the samples of the search."""

    plan: Plan
    driver: Driver
    evaluation: Evaluation


def get_initial_plan(candidates: Candidates) -> dict[LayerGroup, Scheme]:
    return {group: next(iter(schemes)) for group, schemes in candidates.items()}


@dataclass
class PlanSearch:
    context: QuantContext
    evaluator: Evaluator
    candidates: Candidates
    build_model: Callable[[Plan], Driver]
    max_budget_used: float = math.inf  # lowers the goal of every check
    _sensitivities: dict[tuple[str, str, str], dict[LayerGroup, float]] = field(default_factory=dict)

    def run_trial(self, plan: Plan) -> Trial:
        report_stage(Stage.MEASURE_ERROR)
        selected = [self.candidates[group][scheme] for group, scheme in plan.items()]
        list(
            map_in_parallel(QuantizationCandidate.apply_gptq, [params for params in selected if params.can_apply_gptq])
        )
        driver = self.build_model(plan)
        with self.context.open_candidate(driver.builder.model) as runner:
            return Trial(plan, driver, self.evaluator.evaluate(runner))

    def search_from(self, trial: Trial) -> Trial:
        """Return the first trial after `trial` that meets its goals or, if there is none, the closest."""
        closest = trial
        for _ in range(_MAX_ROUNDS):
            if self._get_headroom(trial) >= 1:
                break
            check = self._get_binding_check(trial)
            key = (check.output, check.kind, check.metric)
            if key not in self._sensitivities:
                if sufficient := self._promote_without_sensitivity(trial):
                    return sufficient
                self._sensitivities[key] = measure_sensitivities(
                    self.context, self.evaluator, self.candidates, trial.plan, check
                )
            if (promoted := self._promote_by_sensitivity(trial, self._sensitivities[key])) is None:
                break
            trial, closest = promoted, min(closest, promoted, key=lambda x: x.evaluation.worst.budget_used)
        return trial if self._get_headroom(trial) >= 1 else closest

    def _promote_without_sensitivity(self, start: Trial) -> Trial | None:
        """Promote the groups with the highest local error in `start.plan`, without measuring sensitivity.

        Return None unless the result meets its goals and adds at most 1% of predicted latency.
        """
        if self.context.is_large or start.evaluation.worst.budget_used > 1:
            return None
        fraction = self._get_headroom(start) * _UNMEASURED_OVERSHOOT
        plan = self._promote(start.plan, dict.fromkeys(start.plan, 1.0), fraction)
        if plan == start.plan or self._is_slower(plan, start.plan):
            return None
        trial = self.run_trial(plan)
        return trial if self._get_headroom(trial) >= 1 else None

    def _promote_by_sensitivity(self, start: Trial, sensitivities: dict[LayerGroup, float]) -> Trial | None:
        """Return None if no layer can do better. `sensitivities` are estimates, so backtrack after an overshoot."""
        fraction, failed_fraction = self._get_headroom(start) * _OVERSHOOT, math.inf
        if (plan := self._promote(start.plan, sensitivities, fraction)) == start.plan:
            return None
        trial = self.run_trial(plan)
        for _ in range(_MAX_BACKTRACKS):
            if (headroom := self._get_headroom(trial)) <= _MIN_BACKTRACK_HEADROOM:
                break
            next_fraction = min(fraction * headroom * _OVERSHOOT, (fraction + failed_fraction) / 2)
            plan = self._promote(start.plan, sensitivities, next_fraction)
            if plan == start.plan or not self._is_slower(trial.plan, plan):
                break
            if self._get_headroom(next_trial := self.run_trial(plan)) >= 1:
                fraction, trial = next_fraction, next_trial
            else:
                failed_fraction = next_fraction
        return trial

    def _promote(self, plan: Plan, sensitivities: dict[LayerGroup, float], error_fraction: float) -> Plan:
        return promote_groups(self.context, plan, self.candidates, sensitivities, error_fraction)

    def _is_slower(self, plan: Plan, other: Plan) -> bool:
        time, other_time = (estimate_plan_latency(self.context, self.candidates, x) for x in (plan, other))
        return time > _NEGLIGIBLE_SLOWDOWN * other_time

    def _get_binding_check(self, trial: Trial) -> BudgetCheck:
        return max(trial.evaluation.checks, key=lambda check: check.budget_used / self._get_goal(check))

    def _get_headroom(self, trial: Trial) -> float:
        """Return the factor on the summed layer errors of `trial` that would just meet its goals."""
        check = self._get_binding_check(trial)
        return float((self._get_goal(check) / max(check.budget_used, 1 / MAX_ERROR)) ** check.exponent)

    def _get_goal(self, check: BudgetCheck) -> float:
        goal = self.context.task.budget_fraction * float(np.clip(1 / check.margin, *_GOAL_RANGE))
        return min(goal, self.max_budget_used)

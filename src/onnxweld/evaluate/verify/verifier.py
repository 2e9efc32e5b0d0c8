"""The check that a whole model must pass before it is written."""

from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass, field
from typing import Literal

import onnx_ir as ir

from onnxweld.analysis.assumptions import MASKED_ROWS_UNREAD, Assumption, NotEmpty
from onnxweld.evaluate.verify.bisect import Attempt, exclude_failing_rewrites
from onnxweld.evaluate.verify.cases import make_long_cases, make_standard_cases
from onnxweld.evaluate.verify.difference import get_output_tolerances
from onnxweld.evaluate.verify.reference import Difference, Reference, UnverifiableError
from onnxweld.execute.partitions import exceeds_host_memory
from onnxweld.inputs.samples import Samples
from onnxweld.inputs.synthetic import Case, Synthesizer
from onnxweld.progress import Stage, report_stage
from onnxweld.rewrite.driver import Driver
from onnxweld.rewrite.events import LongSequenceBranchAdded, collect_assumptions, filter_events
from onnxweld.runtime.workers import RuntimeFailure


class _IllConditionedError(Exception):
    """Raised when the last bit of the weights changes the outputs too much on every scenario but the probes."""


@dataclass(frozen=True)
class Verification:
    status: Literal["passed", "rewrites only", "not verified", "skipped"]
    notes: tuple[str, ...] = ()
    rewrites_checked: int = 0  # each in isolation
    runs: int = 0  # of the whole model
    error: float | None = None  # the largest difference, over the magnitude of the output's ordinary entries
    tolerance: float | None = None
    output: str | None = None  # where the largest difference was
    inputs: str | None = None


@dataclass
class Verifier:
    """Compares rewritten models with `original`, which it runs once for all of them."""

    original: ir.Model
    synthesizer: Synthesizer
    samples: Samples | None
    provider: str
    right_padding: bool

    reference: Reference | None = None
    _cases: list[Case] = field(default_factory=list)
    _notes: list[str] = field(default_factory=list)
    _worst: Difference | None = None  # of the model that was checked last

    def __post_init__(self) -> None:
        self._tolerances = get_output_tolerances(self.synthesizer.inference)
        self._optimization_levels = [True] if exceeds_host_memory(self.original) else [False, True]

    def verify[D: Driver](self, driver: D, attempt: Attempt[D]) -> tuple[D, Verification]:
        """Check the model of `driver`. If it fails, return the driver of an `attempt` without the failing rewrites."""
        try:
            reference = self._get_reference(driver)

            def find_mismatch(rewritten: Driver) -> str | None:
                return self._find_mismatch(reference, rewritten.builder.model, _get_assumptions(rewritten))

            if find_mismatch(driver):
                report_stage(Stage.BISECT)
                assumptions = _get_assumptions(driver)
                if not self._allow_for_rounding(reference, assumptions) or find_mismatch(driver):
                    self._allow_for_runtime(reference, assumptions)
                    driver = exclude_failing_rewrites(attempt, find_mismatch)
        except _IllConditionedError as error:
            return driver, Verification("rewrites only", (str(error),))
        except UnverifiableError as error:
            return driver, Verification("not verified", (str(error),))
        assert self._worst is not None
        return driver, Verification(
            status="passed",
            notes=(*self._notes, *reference.describe_gaps()),
            runs=sum(len(scenario.feeds) for scenario, _ in reference.runs),
            error=self._worst.error,
            tolerance=reference.get_tolerance(self._worst, self._tolerances),
            output=self._worst.output,
            inputs=self._worst.scenario.description,
        )

    @property
    def ran_batches(self) -> bool:
        """Whether the original ran on several rows. Some models declare a batch axis that they do not have."""
        return self.reference is not None and any(
            scenario.feeds[0][sequence.input].shape[sequence.batch_axis] > 1
            for scenario, _ in self.reference.runs
            for sequence in self.reference.signature.sequences
        )

    def _get_reference(self, driver: Driver) -> Reference:
        """Return the runs of the original, and repeat them only if the model of `driver` needs further cases."""
        cases = make_standard_cases(driver.builder.model, right_padding=self.right_padding)
        if threshold := max(
            (event.token_threshold for event in filter_events(driver.events, LongSequenceBranchAdded)), default=0
        ):
            cases += make_long_cases(threshold, right_padding=self.right_padding)
        if self.reference is None or not set(cases) <= set(self._cases):
            self._cases = cases
            self.reference = Reference(
                self.original, self.synthesizer, cases, self.samples, right_padding=self.right_padding
            )
        return self.reference

    def _find_mismatch(
        self, reference: Reference, model: ir.Model, assumptions: Collection[Assumption], provider: str | None = None
    ) -> str | None:
        """Describe the first output of `model` that exceeds its tolerance, or return None."""
        worst_ratio = -1.0
        try:
            for optimize in self._optimization_levels:
                differences = reference.find_differences(
                    model, assumptions, optimize=optimize, provider=provider or self.provider
                )
                with closing(differences):
                    for difference in differences:
                        ratio = difference.error / reference.get_tolerance(difference, self._tolerances)
                        if not ratio <= 1:
                            inputs = difference.scenario.description
                            return f"output {difference.output!r} is off by {difference.error:.1e} on {inputs}"
                        if ratio > worst_ratio:
                            self._worst, worst_ratio = difference, ratio
        except RuntimeFailure as failure:
            return str(failure)
        return None

    def _allow_for_rounding(self, reference: Reference, assumptions: Collection[Assumption]) -> bool:
        """Raise the tolerance to the original's own rounding noise. Return whether that changed the check."""
        if reference.noise:
            return False
        removed = reference.estimate_noise(lenient=self.right_padding or MASKED_ROWS_UNREAD in assumptions)
        if all(scenario.is_probe for scenario, _ in reference.runs):
            raise _IllConditionedError(
                "the original magnifies rounding so much that the last bit of its weights changes its results, "
                "so each rewrite was checked in isolation and the whole model was not"
            )
        if removed:
            inputs = removed[0].description
            self._notes.append(f"not checked on {inputs}, where the last bit of the weights changes the results")
        noise = max(reference.noise.get(scenario.description, 0) for scenario, _ in reference.runs)
        is_raised = noise > min(self._tolerances.values())
        if is_raised:
            self._notes.append("the limit is four times what the last bit of the weights changes in the original")
        return bool(removed) or is_raised

    def _allow_for_runtime(self, reference: Reference, assumptions: Collection[Assumption]) -> None:
        """Disable ONNX Runtime's graph optimizations if they make the original fail verification.

        Raise `UnverifiableError` if it also fails without them.
        """
        if mismatch := self._find_mismatch(reference, self.original, assumptions, "cpu"):
            self._optimization_levels = [False]
            if self._find_mismatch(reference, self.original, assumptions, "cpu"):
                raise UnverifiableError("the original gives other results each time that it runs")
            self._notes.append(
                f"checked with the runtime's own optimizations off, since they break the original: {mismatch}"
            )


def _get_assumptions(driver: Driver) -> list[Assumption]:
    return [NotEmpty(), *collect_assumptions(driver.events)]

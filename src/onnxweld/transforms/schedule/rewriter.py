"""Runs the phases over copies of a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import onnx_ir as ir

from onnxweld.config.specs import PrecisionSpec, RewriteSpec
from onnxweld.io.load import copy_model
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.driver import Driver, PatchCheck
from onnxweld.rewrite.events import RewriteSite
from onnxweld.rewrite.rule import Patch
from onnxweld.runtime.installation import get_runtime_version
from onnxweld.targets import Target, resolve_target
from onnxweld.transforms.canonicalize.declarations import drop_stale_annotations
from onnxweld.transforms.canonicalize.prepare import flatten_model
from onnxweld.transforms.legalize.operators import is_opset_too_old
from onnxweld.transforms.schedule import phases
from onnxweld.transforms.schedule.phase import Phase, make_step_phase
from onnxweld.transforms.upcast import has_fp16_weights, upcast_model


@dataclass(frozen=True)
class Snapshot:
    """A `model` part of the way through the phases, and the `driver` that got it there. Neither is modified."""

    model: ir.Model
    driver: Driver
    remaining_phases: Sequence[Phase] = ()

    @staticmethod
    def capture(driver: Driver, remaining_phases: Sequence[Phase] = ()) -> Snapshot:
        return Snapshot(driver.builder.model.clone(), _fork_driver(driver, driver.builder), remaining_phases)

    def finish(self, model: ir.Model) -> Driver:
        """Run the remaining phases in place on `model`, an edited copy of this snapshot's."""
        builder = self.driver.builder
        driver = _fork_driver(self.driver, Builder(model, builder.spec, builder.target))
        _run_phases(self.remaining_phases, driver)
        return driver


@dataclass
class RewriteResult(Driver):
    """A driver with snapshots of its model. In both, each attention is an SDPA node with no kernel chosen."""

    recognized: Snapshot | None = None  # independent of the precision
    specialized: Snapshot | None = None  # ready for its weights to be quantized, if they are to be

    def get_lowered_snapshot(self) -> Snapshot:
        """Return the finished model as a snapshot, for edits that need no further lowering."""
        return Snapshot(self.builder.model, self, [make_step_phase("declare shapes", drop_stale_annotations)])

    def get_specialized_snapshot(self) -> Snapshot:
        """Return `specialized`, without the rules that failed a check while this result was lowered."""
        assert self.specialized is not None
        builder = self.builder
        # Nodes have other names in a quantized copy, so a rule that was excluded anywhere is disabled everywhere.
        disabled_rules = builder.spec.disabled_rules.union(
            site.rule for site in (*self.failures, *self.unchecked_sites)
        )
        spec = replace(builder.spec, disabled_rules=disabled_rules)
        driver = _fork_driver(self, Builder(self.specialized.model, spec, builder.target))
        return replace(self.specialized, driver=replace(driver, events=self.specialized.driver.events))


@dataclass(frozen=True)
class Rewriter:
    spec: RewriteSpec
    target_preferences: Mapping[str, Any] = field(default_factory=dict)  # the fields of `Target` that tuning sets
    check_patch: Callable[[Patch, Builder], PatchCheck] | None = None
    only_checked: bool = False  # exclude each patch that `check_patch` cannot run

    @cached_property
    def target(self) -> Target:
        return replace(resolve_target(self.spec, get_runtime_version()), **self.target_preferences)

    def with_precision(self, precision: PrecisionSpec) -> Rewriter:
        return replace(self, spec=replace(self.spec, precision=precision))

    def rewrite(
        self,
        original: ir.Model,
        excluded: Mapping[RewriteSite, str] | None = None,
        limit: int | None = None,
        *,
        lowers: bool = True,
    ) -> RewriteResult:
        """Rewrite a copy of `original` without the `excluded` rewrites, and with at most `limit` optional ones.

        Unless it `lowers`, it ends at the `specialized` snapshot.
        """
        flatten_model(model := copy_model(original))
        builder = self.with_precision(PrecisionSpec())._make_builder(model)
        driver = RewriteResult(builder, self.check_patch, excluded or {}, limit, self.only_checked)
        _run_phases(phases.RECOGNITION, driver)
        return self._specialize(driver, Snapshot.capture(driver), lowers=lowers)

    def resume(self, recognized: Snapshot, *, lowers: bool = True) -> RewriteResult:
        """Continue from a copy of the `recognized` snapshot of an earlier result, which may have another precision."""
        driver = _fork_driver(recognized.driver, self._make_builder(recognized.model.clone()))
        driver.check_patch, driver.requires_patch_check = self.check_patch, self.only_checked
        return self._specialize(driver, recognized, lowers=lowers)

    def _specialize(self, driver: RewriteResult, recognized: Snapshot, *, lowers: bool) -> RewriteResult:
        model = driver.builder.model
        if self.spec.precision != PrecisionSpec():  # it may open up kernels, or need their weights exposed
            if self.spec.precision.quantizes_weights and self.target.name == "cpu" and has_fp16_weights(model):
                upcast_model(self._make_builder(model))
            driver.builder = self._make_builder(model)
            _run_phases(phases.RECOGNITION, driver)
        _run_phases(phases.SPECIALIZATION, driver)
        specialized = Snapshot.capture(driver, phases.LOWERING) if self.spec.precision.quantizes_weights else None
        if lowers:
            # Inference starts afresh, as it must for a quantized copy, so that the verified lowering is the same.
            driver.builder = self._make_builder(model)
            _run_phases(phases.LOWERING, driver)
        driver.recognized, driver.specialized = recognized, specialized
        return driver

    def _make_builder(self, model: ir.Model) -> Builder:
        return Builder(model, self.spec, self.target)


def _run_phases(phase_list: Sequence[Phase], driver: Driver) -> None:
    for phase in () if is_opset_too_old(driver.builder) else phase_list:
        phase.run(driver)


def _fork_driver(driver: Driver, builder: Builder) -> RewriteResult:
    """Return a driver for `builder` that continues the records of `driver`, and checks no patch."""
    return RewriteResult(
        builder,
        excluded_sites=dict(driver.excluded_sites),
        events=list(driver.events),
        failures=dict(driver.failures),
        refusals=dict(driver.refusals),
        unchecked_sites=set(driver.unchecked_sites),
        verified_patch_count=driver.verified_patch_count,
    )

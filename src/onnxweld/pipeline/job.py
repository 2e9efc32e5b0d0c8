"""Runs both steps of the pipeline for the options of one call."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from onnxweld.assets.pooling import resolve_pooling
from onnxweld.config.options import Options
from onnxweld.config.specs import PrecisionSpec
from onnxweld.errors import OnnxweldError
from onnxweld.io.metadata import RIGHT_PADDING, get_narrowing_flags, record_origin
from onnxweld.pipeline.build import BuildResult, build_variant, select_variants
from onnxweld.pipeline.fast import AUTOMATIC_SETTINGS, list_fast_variants, select_fast_precision
from onnxweld.pipeline.narrowing import narrow_signature
from onnxweld.pipeline.prepare import prepare_model
from onnxweld.pipeline.specs import PrepareSpec, VariantSpec, make_prepare_spec
from onnxweld.report.findings import collect_findings
from onnxweld.report.records import Findings, Report
from onnxweld.sources.bundle import ModelBundle
from onnxweld.transforms.interface import get_axis_names, validate_axis_names
from onnxweld.transforms.schedule.rewriter import Rewriter


@dataclass(frozen=True)
class Job:
    options: Options
    user_options: Collection[str]  # the names of the options that the caller set, which `--fast` leaves as they are
    prepare_spec: PrepareSpec

    @staticmethod
    def from_keywords(keywords: Mapping[str, Any], *, profile: bool = False) -> Job:
        """Validate `keywords`, the fields of `Options`, before any model is read."""
        options = Options(**keywords)
        spec = replace(make_prepare_spec(options), profile=profile)
        if options.fast:
            spec = replace(spec, automatic_settings=AUTOMATIC_SETTINGS - keywords.keys())
            if "precision" not in keywords:
                spec = replace(spec, rewrite=replace(spec.rewrite, precision=select_fast_precision(spec.rewrite)))
        return Job(options, frozenset(keywords), spec)

    def optimize(self, bundle: ModelBundle) -> BuildResult:
        options, prepared = self.options, prepare_model(bundle, self.prepare_spec)
        variant = VariantSpec(
            precision=options.rewrite_spec.precision, max_error=options.max_error, max_changed=options.max_changed
        )
        if options.fast:
            list_variants = partial(
                list_fast_variants, requested=variant, user_options=self.user_options, shapes=options.shapes
            )
            result = select_variants(prepared, list_variants)
        else:
            result = build_variant(prepared, variant)
        for name, model in result.models.items():
            verification, source = result.reports[name].verification, bundle.source
            if options.strict and verification.status != "passed":
                raise OnnxweldError(f"--strict: {name} is {verification.status!r}: {'; '.join(verification.notes)}")
            record_origin(
                model, source.name if source else None, source.commit if source else None, options.get_flags()
            )
        return replace(result, reports={name: self._annotate(x, name, bundle) for name, x in result.reports.items()})

    def inspect(self, bundle: ModelBundle) -> Findings:
        """Rewrite the one model of `bundle` in fp32, and run nothing."""
        [original], spec = bundle.models.values(), self.prepare_spec.rewrite
        validate_axis_names(spec.interface.dims, get_axis_names(original))
        result = Rewriter(replace(spec, precision=PrecisionSpec())).rewrite(narrow_signature(original, spec.interface))
        return collect_findings(original, result.builder.model, result.events, result)

    def _annotate(self, report: Report, name: str, bundle: ModelBundle) -> Report:
        """Add what only the options as the user gave them show: the choices of `--fast`, and the idle options."""
        report = replace(report, idle_options=(*report.idle_options, *self._find_idle_options(report, bundle)))
        if self.options.fast:
            spec = self.options.rewrite_spec
            known = {*resolve_pooling(spec.interface, bundle.assets).get_flags(), *spec.precision.get_flags()}
            known |= {RIGHT_PADDING, *get_narrowing_flags(bundle.models[name])}
            return replace(report, chosen=tuple(flag for flag in report.narrowing if flag not in known))
        if not self.options.get_flags() and len(bundle.component_names) == 1 and report.rewrites:
            return replace(
                report, hints=("--fast also skips padding and quantizes, within an error budget", *report.hints)
            )
        return report

    def _find_idle_options(self, report: Report, bundle: ModelBundle) -> Iterator[str]:
        options = self.options
        if not options.verify:
            idle = {
                "--samples": options.samples and not report.quantization,
                "--shape": options.shapes,
                "--max-error": options.max_error and not options.samples,
            }
            yield from (f"{flag}: --no-verify runs nothing" for flag, is_idle in idle.items() if is_idle)
        if bundle.export_task is None:
            is_task_used = options.fast or report.quantization
            idle = {
                "--task": bundle.spec.task and not is_task_used,
                "--trust-remote-code": bundle.spec.trust_remote_code,
            }
            yield from (
                f"{x}: the model is ONNX already, so nothing was exported" for x, is_idle in idle.items() if is_idle
            )

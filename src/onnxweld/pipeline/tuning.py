"""Chooses among equivalent forms of a model by timing them on this machine."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import geometric_mean
from typing import Any

import onnx_ir as ir

from onnxweld.evaluate.bench.workload import Workload, time_models
from onnxweld.graph.nodes import get_op_name
from onnxweld.progress import Stage, report_stage
from onnxweld.report.records import Trial
from onnxweld.runtime.workers import RuntimeFailure
from onnxweld.transforms.schedule.rewriter import Rewriter

SECONDS = 2.0  # for each pair of models on each workload
MIN_SPEEDUP = 1.02  # a smaller gain is as likely to be noise


def _set_preferences(**preferences: Any) -> Callable[[Rewriter], Rewriter]:
    return lambda best: replace(best, target_preferences={**best.target_preferences, **preferences})


def _disable_rule(rule: str) -> Callable[[Rewriter], Rewriter]:
    return lambda best: replace(best, spec=replace(best.spec, disabled_rules=best.spec.disabled_rules | {rule}))


_ALTERNATIVES = {
    "padding computed": _disable_rule("skip-padding"),
    "Attention with its projection": _set_preferences(prefers_projecting_attention=True),
    "MultiHeadAttention with separate projections": _disable_rule("attention-projection"),
    "MultiHeadAttention between quantized products": _disable_rule("attention-in-place"),
    "GroupQueryAttention": _set_preferences(prefers_gqa=True),
    "queries, keys and values projected apart": _disable_rule("pack-qkv"),
    "rotation outside attention": _disable_rule("attention-rope"),
    "gates projected apart": _disable_rule("pack-gate"),
    "attention unfused": _disable_rule("attention"),
    "SkipLayerNormalization": _set_preferences(has_slow_skip_norm=False),
    "embedding and norm apart": _disable_rule("embed-norm"),
}


def tune_rewriter(
    rewriter: Rewriter, original: ir.Model, workloads: Sequence[Workload], provider: str
) -> tuple[Rewriter, tuple[Trial, ...]]:
    """Time one change of `rewriter` at a time against the best form of `original` so far, and keep those that win."""
    best_model, trials = rewriter.rewrite(original).builder.model, []
    for index, (name, apply_change) in enumerate(_ALTERNATIVES.items()):
        report_stage(Stage.TUNE, index, len(_ALTERNATIVES))
        if name == "attention unfused" and rewriter.spec.interface.padding == "right":
            continue  # right padding describes the cache of the fused kernel
        candidate_model = apply_change(rewriter).rewrite(original).builder.model
        if _count_operators(candidate_model) == _count_operators(best_model):
            continue
        try:
            timings = time_models([best_model, candidate_model], workloads, SECONDS, provider=provider)
        except RuntimeFailure:
            continue  # the runtime cannot run this alternative
        speedup = geometric_mean(old.median_ms / new.median_ms for old, new in zip(*timings, strict=True))
        trials.append(Trial(name, speedup, kept=speedup > MIN_SPEEDUP))
        if trials[-1].kept:
            rewriter, best_model = apply_change(rewriter), candidate_model
    return rewriter, tuple(trials)


def _count_operators(model: ir.Model) -> Counter[str]:
    return Counter(map(get_op_name, model.graph.all_nodes()))

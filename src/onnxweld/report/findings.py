"""Builds the report's findings from rewrite events. Every Softmax outside a router yields one record."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxweld.analysis.assumptions import describe_assumptions
from onnxweld.evaluate.verify.bisect import FAILED_ELSEWHERE
from onnxweld.graph.nodes import describe_node, get_op_name, split_op_name
from onnxweld.ops import ATTENTION_KERNELS
from onnxweld.report.records import Findings, Refusal, Rejection
from onnxweld.rewrite.driver import Driver
from onnxweld.rewrite.events import (
    Event,
    FusedAttention,
    KernelDecomposed,
    KernelSelected,
    RewriteSite,
    RuleApplied,
    collect_assumptions,
    filter_events,
)
from onnxweld.transforms.lift.attention import lift_attention
from onnxweld.transforms.lower.experts import EXPERTS_RULE
from onnxweld.transforms.recognize.routing import is_in_router


def _count_attention_kernels(model: ir.Model) -> int:
    return sum(get_op_name(node) in ATTENTION_KERNELS for node in model.graph.all_nodes())


def collect_findings(original: ir.Model, model: ir.Model, events: Sequence[Event], driver: Driver) -> Findings:
    """Describe how `original` became `model`. `driver` holds the reasons why rewrites were refused or excluded."""
    kernels = {
        selection.softmax_label: split_op_name(selection.kernel)[1]
        for selection in filter_events(events, KernelSelected)
    }
    lowered = [attention for attention in filter_events(events, FusedAttention) if attention.node in kernels]
    rewrites = Counter(applied.site.rule for applied in filter_events(events, RuleApplied))
    softmaxes = (node for node in model.graph.all_nodes() if get_op_name(node) == "Softmax")
    failures = sorted(driver.failures.items(), key=lambda failure: failure[1] == FAILED_ELSEWHERE)
    return Findings(
        attention=tuple(replace(attention, kernel=kernels[attention.node]) for attention in lowered),
        already_fused=max(_count_attention_kernels(original) - len(filter_events(events, KernelDecomposed)), 0),
        refusals=tuple(_explain_refusal(node, driver) for node in softmaxes if not is_in_router(node)),
        unfused_experts=tuple(
            Refusal(site.node, refusal.location_label, refusal.expected, refusal.actual)
            for site, refusal in driver.refusals.items()
            if site.rule == EXPERTS_RULE
        ),
        rewrites=dict(rewrites),
        rejections=tuple(Rejection(site.rule, site.node, reason) for site, reason in failures),
        assumptions=describe_assumptions(collect_assumptions(events)),
    )


def _explain_refusal(node: ir.Node, driver: Driver) -> Refusal:
    site = RewriteSite(lift_attention.name, describe_node(node))
    if site in driver.failures:
        return Refusal(site.node, site.node, "a fusion that passes its check", f"that {driver.failures[site]}")
    if site in driver.unchecked_sites:
        return Refusal(site.node, site.node, "a fusion that can be checked", "that neither it nor the model can be run")
    if refusal := driver.refusals.get(site):
        return Refusal(site.node, refusal.location_label, refusal.expected, refusal.actual)
    if site.rule in driver.builder.spec.disabled_rules:
        return Refusal(site.node, site.node, "the rule to be on", f"--disable {site.rule}")
    return Refusal(site.node, site.node, "attention in one graph, of opset 11 or later", "another kind")

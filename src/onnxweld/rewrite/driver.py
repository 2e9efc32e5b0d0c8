"""Applies rules across a model, and records which were applied, refused or rejected."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import onnx_ir as ir

from onnxweld.analysis.assumptions import make_size_condition
from onnxweld.errors import OnnxweldError
from onnxweld.graph.nodes import describe_node, find_guard_nodes, get_op_name
from onnxweld.graph.refusal import RefusalError
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.events import AssumptionMade, Event, RewriteSite, RuleApplied
from onnxweld.rewrite.rule import Patch, Rule

MAX_SWEEPS = 12
# These indicate a malformed node or a bug in a rule. An optional rewrite is then skipped and reported.
_RECOVERABLE_ERRORS = (ArithmeticError, LookupError, RecursionError, TypeError, ValueError)


@dataclass(frozen=True)
class PatchCheck:
    """The outcome of running one patch in isolation."""

    was_run: bool
    error: str | None = None


@dataclass
class Driver:
    """Applies rules through `builder`, and records their outcomes."""

    builder: Builder
    check_patch: Callable[[Patch, Builder], PatchCheck] | None = None
    excluded_sites: Mapping[RewriteSite, str] = field(
        default_factory=dict
    )  # to reasons; an empty `node` matches every node
    max_rewrites: int | None = None  # the maximum count of optional rewrites, for bisection
    requires_patch_check: bool = False  # skip each patch that cannot be verified in isolation

    applied_sites: list[RewriteSite] = field(default_factory=list)  # optional rewrites only, in order
    events: list[Event] = field(default_factory=list)
    failures: dict[RewriteSite, str] = field(default_factory=dict)
    refusals: dict[RewriteSite, RefusalError] = field(default_factory=dict)
    unchecked_sites: set[RewriteSite] = field(
        default_factory=set
    )  # skipped because they cannot be verified in isolation
    verified_patch_count: int = 0

    def run_to_fixpoint(self, rules: Sequence[Rule]) -> None:
        """Sweep with `rules` until the graph stops changing, at most `MAX_SWEEPS` times."""
        for _ in range(MAX_SWEEPS):
            if not self.run_sweep(rules):
                return

    def run_sweep(self, rules: Sequence[Rule], *, backwards: bool = False) -> bool:
        """Try `rules` once on every node, and return whether the graph changed.

        With `backwards`, the outermost of nested matches is applied first.
        """

        @cache
        def get_rules(op_name: str) -> list[Rule]:
            return [rule for rule in rules if rule.roots is None or op_name in rule.roots]

        changed, nodes = False, self.builder.snapshot_nodes()
        if not any(get_rules(get_op_name(node)) for node in nodes):
            return False
        guards = find_guard_nodes(nodes)  # they test conditions that rules assume, so rules would fold them away
        for node in reversed(nodes) if backwards else nodes:
            if node.graph is None or node in guards:
                continue
            self.builder.set_insertion_point(node)
            self.builder.inference.refresh_node(node)
            changed |= any(self._apply_rule(rule, node) for rule in get_rules(get_op_name(node)))
        if changed:
            self.builder.sort_and_remove_dead_values()
        return changed

    def apply_graph_rule(self, rule: Rule) -> None:
        """Apply a `rule` that analyzes the entire main graph."""
        last_node = next(reversed(self.builder.model.graph), None)
        if last_node is not None:
            self.builder.snapshot_nodes()
            self.builder.set_insertion_point(None)
            if self._apply_rule(rule, last_node):
                self.builder.sort_and_remove_dead_values()

    def _apply_rule(self, rule: Rule, node: ir.Node) -> bool:
        """Apply `rule` at `node`. Size facts that it infers are committed only together with its patch."""
        if not rule.is_required and (
            rule.name in self.builder.spec.disabled_rules or len(self.applied_sites) == self.max_rewrites
        ):
            return False
        builder, inference = self.builder, self.builder.inference
        inference.begin()
        patch = self._propose_patch(rule, node)
        if patch is None or not (
            rule.is_required or self._admit_patch(patch, RewriteSite(rule.name, describe_node(node)))
        ):
            builder.remove_unused_nodes()
            inference.roll_back()
            return False
        conditions = [make_size_condition(assumed, inference, builder.signature) for assumed in inference.commit()]
        self.events += [*patch.events, *map(AssumptionMade, conditions)]
        for old, new in patch.replacements.items():
            builder.replace_value(old, new)
        builder.remove_unused_nodes(value.producer() for value in patch.replacements)
        return True

    def _admit_patch(self, patch: Patch, site: RewriteSite) -> bool:
        """Verify and record an optional `patch`, and return whether it may be applied."""
        known_error = (
            self.excluded_sites.get(site)
            or self.excluded_sites.get(RewriteSite(site.rule, ""))
            or self.failures.get(site)
        )
        check = PatchCheck(was_run=False, error=known_error)
        if self.check_patch and not known_error and site not in self.unchecked_sites:
            check = self.check_patch(patch, self.builder)
        if check.error:
            self.failures[site] = check.error
            return False
        if self.requires_patch_check and not check.was_run:
            self.unchecked_sites.add(site)
            return False
        self.verified_patch_count += check.was_run
        self.applied_sites.append(site)
        self.events.append(RuleApplied(site))
        return True

    def _propose_patch(self, rule: Rule, node: ir.Node) -> Patch | None:
        """Run `rule` on `node`, recording a refusal or a recoverable error. Raise if a required rule fails."""
        try:
            result = rule.rewrite(node, self.builder)
        except RefusalError as refusal:
            self.refusals[RewriteSite(rule.name, describe_node(node))] = refusal
            return None
        except OnnxweldError:
            raise
        except Exception as error:
            if rule.is_required:
                raise OnnxweldError(
                    f"required rule {rule.name!r} failed on {describe_node(node)}: {error!r}"
                ) from error
            if not isinstance(error, _RECOVERABLE_ERRORS):
                raise
            self.failures[RewriteSite(rule.name, describe_node(node))] = f"the rule raised {error!r}"
            return None
        patch = Patch({node.outputs[0]: result}) if isinstance(result, ir.Value) else result
        return patch if patch is not None and self._makes_progress(patch) else None

    def _makes_progress(self, patch: Patch) -> bool:
        builder = self.builder
        if any(old.graph is not builder.graph for old in patch.replacements):
            return False
        # An Identity that only produces a graph output, and is required for that, cannot be simplified further.
        return any(
            old is not new and not (_is_identity_of(old, new) and not old.uses() and not builder.can_be_output(new))
            for old, new in patch.replacements.items()
        )


def _is_identity_of(old: ir.Value, new: ir.Value) -> bool:
    node = old.producer()
    return node is not None and get_op_name(node) == "Identity" and node.inputs[0] is new

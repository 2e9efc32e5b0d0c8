"""The phase type of the schedule, and its constructors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.driver import Driver
from onnxweld.rewrite.rule import Rule


@dataclass(frozen=True)
class Phase:
    """A named `action` on the driver, which runs if `condition` holds. `rules` lists the rules that it applies."""

    name: str
    action: Callable[[Driver], object]
    rules: Sequence[Rule] = ()
    condition: Callable[[Builder], bool] = lambda builder: True

    def run(self, driver: Driver) -> None:
        if self.condition(driver.builder):
            self.action(driver)

    def with_condition(self, condition: Callable[[Builder], bool]) -> Phase:
        return replace(self, condition=condition)


def make_sweep_phase(name: str, *rules: Rule, backwards: bool = False) -> Phase:
    """Return a phase that tries `rules` once on every node."""
    return Phase(name, lambda driver: driver.run_sweep(rules, backwards=backwards), rules)


def make_fixpoint_phase(name: str, *rules: Rule) -> Phase:
    """Return a phase that sweeps with `rules` until the graph stops changing."""
    return Phase(name, lambda driver: driver.run_to_fixpoint(rules), rules)


def make_graph_phase(name: str, rule: Rule) -> Phase:
    """Return a phase that applies `rule` once, to the entire main graph."""
    return Phase(name, lambda driver: driver.apply_graph_rule(rule), [rule])


def make_step_phase(name: str, transform: Callable[[Builder], None]) -> Phase:
    """Return a phase that calls `transform`, which is not a rule and so is never disabled or bisected."""
    return Phase(name, lambda driver: transform(driver.builder))

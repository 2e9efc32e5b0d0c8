"""Runs a model on scenarios, feeding the carried outputs of each step into the next."""

from collections.abc import Generator, Sequence

import onnx_ir as ir

from onnxweld.execute.float_cache import wrap_with_float_cache
from onnxweld.execute.partitions import Outputs, exceeds_host_memory, run_partitioned
from onnxweld.execute.randomness import make_deterministic
from onnxweld.inputs.synthetic import Scenario
from onnxweld.io.save import compute_model_size
from onnxweld.runtime.session import Session
from onnxweld.runtime.workers import RuntimeFailure

WORKING_MEMORY = 1 << 30  # bytes in addition to the weights, for synthetic inputs


def open_session(model: ir.Model, *, optimize: bool, provider: str = "cpu", limit_memory: bool = True) -> Session:
    """Open a deterministic session with a float cache interface. Unless disabled, its memory use is limited."""
    working_memory = WORKING_MEMORY + compute_model_size(model) if limit_memory else None
    return Session(
        wrap_with_float_cache(make_deterministic(model)),
        optimize=optimize,
        provider=provider,
        working_memory=working_memory,
    )


def run_scenario(session: Session, scenario: Scenario) -> list[Outputs]:
    """Run the feeds of `scenario` in `session`, and return the outputs of each step."""
    results: list[Outputs] = []
    for feed in scenario.feeds:
        carried = {name: results[-1][output] for name, output in scenario.carried.items()} if results else {}
        results.append(session.run(feed | carried))
    return results


def run_scenarios(
    model: ir.Model, scenarios: Sequence[Scenario], *, optimize: bool, provider: str = "cpu", limit_memory: bool = True
) -> Generator[list[Outputs] | RuntimeFailure]:
    """Yield the step outputs of each of `scenarios`, or its `RuntimeFailure`.

    For a model that runs in partitions, the first failure is raised instead.
    """
    if exceeds_host_memory(model):
        yield from run_partitioned(model, scenarios, optimize=optimize, provider=provider)
        return
    with open_session(model, optimize=optimize, provider=provider, limit_memory=limit_memory) as session:
        for scenario in scenarios:
            try:
                yield run_scenario(session, scenario)
            except RuntimeFailure as failure:
                yield failure

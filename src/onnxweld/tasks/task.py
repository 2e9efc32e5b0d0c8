"""The interface through which verification, calibration, the budget, `compare` and `bench` run a model."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Protocol, Self

import onnx_ir as ir

from onnxweld.analysis.signature import Signature
from onnxweld.assets.model_assets import ModelAssets
from onnxweld.config.specs import RewriteSpec
from onnxweld.graph.nodes import Feed
from onnxweld.inputs.samples import Samples
from onnxweld.inputs.synthetic import Synthesizer, create_synthesizer


@dataclass(frozen=True)
class Observation:
    """The outputs of one run, with the feed that marks which of their tokens are padding."""

    feed: Feed
    outputs: Mapping[str, Any]


class Runner(Protocol):
    """A task whose components are loaded."""

    def run(
        self, samples: Sequence[Feed], output_names: Collection[str], extra_inputs: Feed | None = None
    ) -> Iterator[Iterable[Observation]]:
        """Yield the observations of each sample. `extra_inputs` is added to the feeds of the component under test."""

    def generate(self, sample: Feed) -> list[int]:
        """Return the tokens that greedy decoding gives for `sample`."""

    def time(self, feed: Feed, repeats: int) -> list[float]:
        """Return the seconds that each of `repeats` runs takes."""

    def profile(self, feed: Feed) -> dict[str, float]:
        """Return the seconds per run by operator, slowest first."""

    def peak_memory(self) -> int | None:
        """Return the peak memory of the components in bytes, where the system reports it."""


class Task(ABC):
    """Named components, in an order in which each follows those that feed it. The first takes the samples.

    A task is never modified: the `with_` methods return copies.
    """

    is_autoregressive: ClassVar[bool] = False  # every sample takes one run per generated token

    def __init__(self, models: Mapping[str, ir.Model], assets: ModelAssets) -> None:
        self.models, self.assets = models, assets
        self.component_under_test: str | None = None

    @property
    def entry_name(self) -> str:
        return next(iter(self.models))

    @property
    def entry(self) -> ir.Model:
        return self.models[self.entry_name]

    @cached_property
    def synthesizer(self) -> Synthesizer:
        return create_synthesizer(self.entry)

    @property
    def signature(self) -> Signature:
        """The inputs of the samples, and the outputs that the user reads."""
        return self.synthesizer.signature

    @property
    def budget_fraction(self) -> float:
        """The fraction of the budget that may be used once the component under test is quantized."""
        return 1.0

    @property
    def is_final_component(self) -> bool:
        """Whether no component follows the one under test, so that the error is that of the whole task."""
        return self.budget_fraction == 1

    def with_models(self, models: Mapping[str, ir.Model]) -> Self:
        """Replace components by `models`, which have the same interfaces."""
        _ = self.synthesizer  # derived once, from the original
        task = copy.copy(self)
        task.models = {**self.models, **models}
        return task

    def with_component_under_test(self, name: str) -> Self:
        task = self.with_models({})
        task.component_under_test = name
        return task

    def with_candidate(self, model: ir.Model) -> Self:
        """Replace the component under test by `model`."""
        return self.with_models({self.component_under_test or self.entry_name: model})

    @abstractmethod
    def with_samples(self, samples: Samples | None, *, to_completion: bool = False) -> Self:
        """Return the task set up for `samples`. With `to_completion`, generation is not cut short to save time."""

    @abstractmethod
    def with_int8_cache(self) -> Self:
        """Return the task set up to expose the error of a quantized KV cache."""

    @abstractmethod
    def align_with(self, reference: Task) -> Self:
        """Return this task set up to run exactly as `reference` does. Raise if their interfaces differ."""

    @abstractmethod
    def get_component_spec(self, name: str, spec: RewriteSpec) -> RewriteSpec:
        """Return the settings of `spec` that apply to component `name`. Raise for one that would break the task."""

    @abstractmethod
    def collect_component_samples(self, samples: Samples | None) -> Mapping[str, Samples | None]:
        """Return the feeds that each component receives when the task runs on a few of `samples`."""

    @abstractmethod
    def can_generate(self, samples: Samples) -> bool:
        """Return whether `Runner.generate` works on `samples`."""

    def get_fed_back_outputs(self, samples: Sequence[Feed]) -> Collection[str]:
        """Return the outputs that a runner feeds back as inputs on `samples`."""
        return ()

    @abstractmethod
    def open(
        self, provider: str = "cpu", *, threads: int | None = None, for_benchmark: bool = False
    ) -> AbstractContextManager[Runner]:
        """Load the components on `provider`. Unless `for_benchmark`, they are adapted to give comparable outputs."""

"""Typed specs. Each holds the settings of one concern, so a module receives only those that it uses."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from onnxweld.config.embedding import EmbeddingStep

Precision = Literal["fp32", "fp16", "int8", "int4", "auto"]
BudgetLevel = Literal["fp16", "int8", "int4"]
Activations = Literal["norm", "token", "tensor"]
CacheType = Literal["float", "int8"]
Padding = Literal["any", "right"]
Pool = Literal["mean", "cls", "last", "auto"]
Provider = Literal["cpu", "cuda", "dml", "webgpu"]
TargetName = Literal["cpu", "cuda", "dml", "webgpu", "onnx"]

MAX_DRAFT_TOKENS = 16  # the most that onnxruntime-genai's prompt lookup proposes in one step


@dataclass(frozen=True, kw_only=True)
class SourceSpec:
    """How a model is located and exported."""

    revision: str | None = None
    task: str | None = None
    tokenizer: str | None = None
    trust_remote_code: bool = False
    for_genai: bool = False


@dataclass(frozen=True, kw_only=True)
class SampleSpec:
    """Where the user's samples are, and which columns hold their text."""

    path: Path | None = None
    text_columns: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class InterfaceSpec:
    """How the inputs and outputs of a model are narrowed."""

    outputs: tuple[str, ...] = ()
    dims: Mapping[str, int] = field(default_factory=dict, hash=False)
    padding: Padding = "any"
    skip_padding: bool = False
    last_logits: bool = False
    speculate: bool = False
    pool: Pool | None = None
    embedding_steps: tuple[EmbeddingStep, ...] = ()  # between `pool` and `normalize`; the model declares them
    normalize: bool = False

    def get_value_flags(self) -> list[str]:
        """Return the flags of the settings that change output values."""
        flags = {
            "--skip-padding": self.skip_padding,
            "--last-logits": self.last_logits,
            "--speculate": self.speculate,
            f"--pool {self.pool}": self.pool,
            "--normalize": self.normalize,
        }
        return [flag for flag, is_set in flags.items() if is_set]

    def get_flags(self) -> list[str]:
        """Return the flags of the settings that remove outputs, fix axes or change output values."""
        output_flags = [f"--outputs {','.join(self.outputs)}"] if self.outputs else []
        return [*output_flags, *(f"--dim {name}={size}" for name, size in self.dims.items()), *self.get_value_flags()]


@dataclass(frozen=True, kw_only=True)
class PrecisionSpec:
    """The number formats of the weights, the activations and the KV cache."""

    weights: Precision = "fp32"
    activations: Activations = "token"
    cache: CacheType = "float"
    fp16_io: bool = False  # with integer weights, the rest of the model is then fp16 too

    @property
    def is_lossy(self) -> bool:
        return self.weights != "fp32" or self.cache != "float" or self.fp16_io

    @property
    def quantizes_weights(self) -> bool:
        return self.weights not in ("fp32", "fp16")

    @property
    def converts_to_fp16(self) -> bool:
        return self.weights == "fp16" or self.fp16_io

    @property
    def budget_level(self) -> BudgetLevel:
        """The precision whose default budgets apply."""
        return "int8" if self.weights == "auto" or self.weights == "fp32" else self.weights

    def get_flags(self) -> list[str]:
        """Return the flags of the settings that make the model lossy."""
        flags = {
            "--precision fp16": self.converts_to_fp16,
            f"--precision {self.weights}": self.weights != "fp32",
            f"--cache {self.cache}": self.cache != "float",
        }
        return [flag for flag, is_set in flags.items() if is_set]


@dataclass(frozen=True, kw_only=True)
class BudgetSpec:
    """The error that a lossy model may have."""

    level: BudgetLevel = "int8"  # selects the default limit of each metric
    max_error: float | None = None
    max_changed: float | None = None
    pool: Pool | None = None  # hidden states are pooled like this before they are measured


@dataclass(frozen=True, kw_only=True)
class TargetSpec:
    """The provider, runtime release and client that must run the result."""

    name: TargetName = "cpu"
    opset: int | None = None
    runtime_version: str | None = None
    graph_capture: bool = False
    genai: bool = False


@dataclass(frozen=True, kw_only=True)
class RewriteSpec:
    """The settings that a rewrite rule may read."""

    interface: InterfaceSpec = field(default_factory=InterfaceSpec)
    precision: PrecisionSpec = field(default_factory=PrecisionSpec)
    target: TargetSpec = field(default_factory=TargetSpec)
    disabled_rules: frozenset[str] = frozenset()

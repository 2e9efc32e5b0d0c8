"""The records of an optimization report. Their field names are public, as the keys of `--json`."""

from collections.abc import Mapping
from dataclasses import dataclass

from onnxweld.evaluate.bench.speed import Speed
from onnxweld.evaluate.verify.verifier import Verification
from onnxweld.quantize.records import Quantization
from onnxweld.rewrite.events import FusedAttention


@dataclass(frozen=True)
class Refusal:
    """The reason why a Softmax, or the sum that ends a mixture of experts, was not fused."""

    node: str
    at: str
    expected: str
    found: str


@dataclass(frozen=True)
class Rejection:
    """A rewrite that was excluded because it failed verification."""

    rule: str
    node: str
    reason: str


@dataclass(frozen=True)
class Trial:
    """An alternative that `--tune` timed against the fastest model up to then."""

    alternative: str
    speedup: float
    kept: bool


@dataclass(frozen=True)
class EndToEnd:
    """The latency and error of the encoder and this decoder, run together on one sample."""

    inputs: str
    tokens: int
    before_ms: float
    after_ms: float
    error: float | None  # the largest logit error of any step; None if `Quantization.error` applies instead


@dataclass(frozen=True)
class Findings:
    """The applied and refused rewrites of a model, as `inspect` returns them."""

    attention: tuple[FusedAttention, ...]
    already_fused: int  # attention operators in the original model
    refusals: tuple[Refusal, ...]
    unfused_experts: tuple[Refusal, ...]
    rewrites: Mapping[str, int]  # the count for each rule name
    rejections: tuple[Rejection, ...]
    assumptions: tuple[str, ...]


@dataclass(frozen=True)
class Report(Findings):
    """The findings of an optimization, with its verification, quantization and timing results."""

    nodes_before: int
    nodes_after: int
    bytes_before: int
    bytes_after: int
    target: str
    runtime: str  # the oldest ONNX Runtime that runs the result
    narrowing: tuple[str, ...]
    verification: Verification
    speed: Speed | None
    quantization: Quantization | None
    tuning: tuple[Trial, ...]
    hints: tuple[str, ...]
    idle_options: tuple[str, ...]  # explicit options that had no effect, each with the reason
    end_to_end: EndToEnd | None = None
    chosen: tuple[str, ...] | None = None  # the flags that --fast selected

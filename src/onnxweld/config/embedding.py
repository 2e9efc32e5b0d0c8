"""The steps that a sentence-transformers model applies to its pooled embedding."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:  # `onnxweld --help` imports this module, and must not wait for NumPy
    import numpy as np
    from numpy.typing import NDArray

type Weight = NDArray[np.float32]
type DenseActivation = Literal["Identity", "Tanh", "ReLU", "Sigmoid", "GELU", "SiLU"]

MIN_NORM = 1e-12  # the default `eps` of torch.nn.functional.normalize


@dataclass(frozen=True, eq=False)
class DenseStep:
    """Computes `activation(x @ weight.T + bias)`, plus `x @ residual_weight.T` if that is set."""

    weight: Weight
    bias: Weight | None
    activation: DenseActivation
    residual_weight: Weight | None = None


@dataclass(frozen=True, eq=False)
class LayerNormStep:
    scale: Weight
    bias: Weight
    epsilon: float = 1e-5  # the default of torch.nn.LayerNorm


@dataclass(frozen=True)
class NormalizeStep:
    """Divides each embedding by its L2 norm."""


@dataclass(frozen=True)
class TruncateStep:
    """Retains the first `width` features of each embedding."""

    width: int


type EmbeddingStep = DenseStep | LayerNormStep | NormalizeStep | TruncateStep

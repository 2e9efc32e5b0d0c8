"""Converts the outputs of a sample into the [rows, width] arrays that metrics compare."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from onnxweld.analysis.signature import Output, OutputRole, Signature
from onnxweld.config.specs import Pool
from onnxweld.errors import OnnxweldError
from onnxweld.graph.nodes import Array
from onnxweld.tasks.declaration import OutputKind
from onnxweld.tasks.task import Observation

_MAX_TRAILING_CHANNELS = 4  # as in an RGBA image


@dataclass(frozen=True)
class Rows:
    values: Array  # with NaN where a row spans tokens and some of them are padding
    is_finite: bool  # no real entry is NaN or +inf


@dataclass(frozen=True)
class RowExtractor:
    """Extracts the rows of the output `name`, without those of padding."""

    signature: Signature
    name: str
    kind: OutputKind
    pool: Pool | None = None  # applied to hidden states
    skips_zero_rows: bool = False  # the model computes no logits for early tokens

    @property
    def has_columns(self) -> bool:
        """Whether a column has the same meaning in every row, as it has not along the tokens."""
        output = self._output
        return output.token_axis is None or output.token_axis + 1 != output.rank or output.token_axis > 1

    def extract(self, observations: Iterable[Observation], max_size: int) -> Rows:
        """Concatenate the rows of `observations`, subsampled at even steps to about `max_size` entries."""
        parts = list(map(self._to_rows, observations))
        stride = sum(part.size for part in parts) // max(max_size, 1) + 1
        starts = np.cumsum([0, *map(len, parts[:-1])])
        rows = _concatenate([part[-start % stride :: stride] for part, start in zip(parts, starts, strict=True)])
        if self.kind is OutputKind.LABELS:
            return Rows(np.array(rows), is_finite=True)
        return Rows(np.array(np.ma.filled(rows, np.nan)), bool(np.ma.filled(rows < np.inf, True).all()))

    @property
    def _output(self) -> Output:
        return self.signature.outputs[self.name]

    def _get_column_axis(self, shape: Sequence[int]) -> int:
        """Return the last axis of `shape`, or the channel axis of a channels-first signal or image."""
        output = self._output
        if self.kind is not OutputKind.VALUES or len(shape) < 3 or output.token_axis == 1:
            return -1
        has_last_channels = len(shape) == 3 or (shape[-1] <= _MAX_TRAILING_CHANNELS and shape[-1] != shape[-2])
        return -1 if has_last_channels and output.width is not None else 1

    def _to_rows(self, observation: Observation) -> Array:
        """Return a masked array of the real rows of one observation."""
        value, output = observation.outputs[self.name], self._output
        if not isinstance(value, np.ndarray):
            raise OnnxweldError(f"the error in output {self.name!r} cannot be measured, since it is no tensor")
        is_real: Array = np.broadcast_to(
            self.signature.get_output_mask(self.name, value.shape, observation.feed), value.shape
        )
        if self.pool and output.role is OutputRole.EMBEDDINGS and (output.rank, output.token_axis) == (3, 1):
            return np.stack([pool_tokens(x[mask[:, 0]], self.pool) for x, mask in zip(value, is_real, strict=True)])
        is_label = self.kind is OutputKind.LABELS
        width = 1
        if (value.ndim > 1 or self.kind is OutputKind.AUDIO) and value.size and not is_label:
            value, is_real = (np.moveaxis(array, self._get_column_axis(array.shape), -1) for array in (value, is_real))
            width = value.shape[-1]
        rows: Array = (value if is_label else value.astype(np.float32, copy=False)).reshape(-1, width)
        is_real = np.asarray(is_real.reshape(-1, width))
        if self.skips_zero_rows:
            is_real = is_real & rows.any(axis=1, keepdims=True)
        return rows if is_real.all() else np.ma.masked_array(rows, ~is_real)[is_real.any(axis=1)]


def pool_tokens(states: Array, pool: str) -> Array:
    """Pool the [tokens, width] `states` of one text into a vector."""
    return np.asarray({"mean": states.mean(axis=0), "cls": states[0], "last": states[-1]}[pool], np.float32)


def _concatenate(parts: Sequence[Array]) -> Array:
    """Concatenate the rows of several steps, as single entries if their widths differ."""
    if len({part.shape[1] for part in parts}) > 1:
        parts = [part.reshape(-1, 1) for part in parts]
    return parts[0] if len(parts) == 1 else np.ma.concatenate(parts)

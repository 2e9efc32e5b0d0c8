"""The metrics of a lossy model's error, and which of them apply to each kind of output."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from onnxweld.analysis.signature import MASKING_BIAS
from onnxweld.graph.nodes import Array
from onnxweld.tasks.declaration import OutputKind

CHANGED_LABEL_BUDGETS = {"fp16": 0.005, "int8": 0.02, "int4": 0.1}
_GEOMETRIC_BUDGETS = {"fp16": 0.0001, "int8": 0.001, "int4": 0.02}
_DIVERGENCE_BUDGETS = {"fp16": 0.001, "int8": 0.02, "int4": 0.15}
_MIN_ROWS_FOR_COLUMN_VARIANCE = 16
_COLUMN_ERROR_RATIO = 20  # one column of a normalized vector may have this many times the relative error of all
_SUPPRESSION_RATIO = 10  # of a suppressed logit's magnitude to that of every other entry
_STFT_WINDOW, _STFT_HOP = 1024, 256  # samples


class Metric(Protocol):
    name: str
    budgets: Mapping[str, float]  # by precision
    exponent: int  # the errors of several layers add up in this power
    typical_variation: float  # the usual coefficient of variation of the error between samples

    def compute_errors(self, expected: Array, actual: Array) -> Array:
        """Return the error of each row of two [rows, width] arrays, or of each row and column.

        Entries that stand for padding are NaN in `expected`.
        """


@dataclass
class KlDivergence:
    """KL(expected || actual) in nats."""

    of_probabilities: bool = False
    name: str = "KL"
    exponent: int = 1
    typical_variation: float = 1.0
    budgets: Mapping[str, float] = field(default_factory=_DIVERGENCE_BUDGETS.copy)

    def compute_errors(self, expected: Array, actual: Array) -> Array:
        p, q = (self._compute_log_probabilities(rows, np.isnan(expected)) for rows in (expected, actual))
        terms = np.subtract(p, q, out=np.zeros_like(p), where=p > -np.inf) * np.exp(p)
        return np.asarray(terms.sum(axis=1, dtype=np.float64))

    def _compute_log_probabilities(self, rows: Array, is_padding: Array) -> Array:
        logits = np.where(is_padding, -np.inf, np.log(np.maximum(rows, 1e-30)) if self.of_probabilities else rows)
        shifted = logits - logits.max(axis=1, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


@dataclass
class CosineDistance:
    """1 - cosine, or half the squared relative change of the norm where that is larger."""

    name: str = "1 - cosine"
    exponent: int = 1
    typical_variation: float = 0.3
    budgets: Mapping[str, float] = field(default_factory=_GEOMETRIC_BUDGETS.copy)

    def compute_errors(self, expected: Array, actual: Array) -> Array:
        expected, actual = (np.where(np.isnan(expected), 0, rows) for rows in (expected, actual))
        expected_norms, actual_norms = (np.maximum(np.linalg.norm(x, axis=1), 1e-30) for x in (expected, actual))
        # Half the squared distance between the unit vectors is 1 - cosine, without its cancellation.
        distances = np.square(expected / expected_norms[:, None] - actual / actual_norms[:, None]).sum(axis=1)
        return np.asarray(np.maximum(distances, np.square(actual_norms / expected_norms - 1)) / 2)


@dataclass
class Decorrelation:
    """The mean squared error over twice the variance: 1 - correlation, where a shift or a scale counts too."""

    variance: Array  # of each column, or a scalar for all of them
    suppressed_value: float | None
    name: str = "1 - correlation"
    exponent: int = 1
    typical_variation: float = 0.5
    budgets: Mapping[str, float] = field(default_factory=_GEOMETRIC_BUDGETS.copy)

    def compute_errors(self, expected: Array, actual: Array) -> Array:
        is_counted = np.isfinite(expected) & ~((expected == self.suppressed_value) & (actual <= MASKING_BIAS))
        errors = np.square(np.where(is_counted, actual - expected, 0), dtype=np.float64) / (2 * self.variance)
        return np.asarray(errors if self.variance.ndim else errors.sum(axis=1) / np.maximum(is_counted.sum(axis=1), 1))


@dataclass
class ChangedLabels:
    name: str = "changed labels"
    exponent: int = 1
    typical_variation: float = 1.0
    budgets: Mapping[str, float] = field(default_factory=CHANGED_LABEL_BUDGETS.copy)

    def compute_errors(self, expected: Array, actual: Array) -> Array:
        return np.asarray((expected != actual).mean(axis=1))


@dataclass
class BoxShift:
    """The mean shift of a coordinate, as a fraction of the image's side.

    Most of a detector's candidates match no object, and some of those move across the image at the least change.
    A squared error would measure only them.
    """

    name: str = "box shift"
    exponent: int = 2
    typical_variation: float = 0.3
    budgets: Mapping[str, float] = field(default_factory=lambda: {"fp16": 0.002, "int8": 0.02, "int4": 0.05})

    def compute_errors(self, expected: Array, actual: Array) -> Array:
        return np.asarray(np.abs(expected - actual).mean(axis=1))


@dataclass
class SpectralDistance:
    """The norm of the difference between two waveforms' STFT magnitudes, over the norm of the expected ones.

    The phase is ignored: it is inaudible, and the least change of a model may shift it.
    """

    name: str = "spectral distance"
    exponent: int = 2
    typical_variation: float = 0.3
    budgets: Mapping[str, float] = field(default_factory=lambda: {"fp16": 0.01, "int8": 0.05, "int4": 0.2})

    def compute_errors(self, expected: Array, actual: Array) -> Array:
        expected, actual = _compute_stft_magnitudes(expected), _compute_stft_magnitudes(actual)
        norms = np.maximum(np.linalg.norm(expected, axis=(1, 2)), 1e-30)
        return np.asarray(np.linalg.norm(expected - actual, axis=(1, 2)) / norms)


def select_metrics(kind: OutputKind, expected: Sequence[Array], *, has_columns: bool) -> list[Metric]:
    """Return the metrics of an output, given the original's `expected` rows for each sample.

    `has_columns` says that a column has the same meaning in every row, as it has not along an axis of tokens.
    """
    match kind:
        case OutputKind.LABELS:
            return [ChangedLabels()]
        case OutputKind.BOXES:
            return [BoxShift()]
        case OutputKind.AUDIO if all(map(_is_waveform, expected)):
            return [SpectralDistance()]
        case OutputKind.TOKEN_LOGITS | OutputKind.PROBABILITIES:
            return [KlDivergence(of_probabilities=kind is OutputKind.PROBABILITIES)]
        case OutputKind.CLASS_LOGITS:  # KL ignores a shift of all logits, which a sigmoid or a threshold would not
            return [KlDivergence(), _fit_decorrelation(expected, by_column=False)]
        case OutputKind.EMBEDDINGS:
            return [CosineDistance()]
        case OutputKind.ATTENTION_CACHE:  # attention averages its error out, so it gets the budget of the logits
            return [CosineDistance(name="1 - cosine of the cache", budgets=_DIVERGENCE_BUDGETS)]
    if all(map(_is_log_probability, expected)):
        return [KlDivergence()]
    by_column = has_columns and len({rows.shape[1] for rows in expected}) == 1
    if kind is OutputKind.NORMALIZED and by_column:  # the cosine alone would miss a small column beside a large one
        mean_squares = np.square(np.concatenate(expected), dtype=np.float64).mean(axis=0)
        scales = _COLUMN_ERROR_RATIO * np.where(mean_squares > 0, mean_squares, mean_squares.mean() or 1)
        return [CosineDistance(), Decorrelation(scales, None, name="column error")]
    return [_fit_decorrelation(expected, by_column=by_column)]


def is_suppressed(values: Array) -> Array:
    """Return which entries hold a large negative number that removes them from a Softmax."""
    is_low = values <= MASKING_BIAS
    largest_other = np.abs(values).max(where=~is_low & np.isfinite(values), initial=0)
    return np.asarray(is_low & (values < -_SUPPRESSION_RATIO * largest_other) & (largest_other > 0))


def _fit_decorrelation(expected: Sequence[Array], *, by_column: bool) -> Decorrelation:
    """Return the metric with the variances of `expected`, without its padding and a constant suppressed logit."""
    values = np.concatenate(expected if by_column else [rows.reshape(-1, 1) for rows in expected])
    suppressed = values[is_suppressed(values) & np.isfinite(values)]
    suppressed_value = float(suppressed[0]) if suppressed.size > 1 and (suppressed == suppressed[0]).all() else None
    columns = np.ma.masked_array(values, ~np.isfinite(values) | (values == suppressed_value), np.float64)
    variance = np.ma.filled(columns.var(axis=0), 0)
    if by_column:  # the zeros of a rectified column that is seldom active say nothing about its scale
        variance = np.maximum(variance, np.ma.filled(np.ma.masked_equal(columns, 0).var(axis=0), 0))
    variance = np.where(variance > 0, variance, np.ma.filled(np.square(columns).mean(axis=0), 0))
    typical = float(np.median(variance[variance > 0])) if variance.any() else 1.0
    # A few rows underestimate the variance of some column by chance.
    is_unknown = (variance == 0) | ((columns != 0).sum(axis=0).filled(0) < _MIN_ROWS_FOR_COLUMN_VARIANCE)
    variance = np.where(is_unknown, np.maximum(variance, typical), variance)
    return Decorrelation(variance if by_column else variance.reshape(()), suppressed_value)


def _compute_stft_magnitudes(rows: Array) -> Array:
    padded = np.pad(rows, [(0, 0), (_STFT_WINDOW // 2, _STFT_WINDOW // 2)])
    frames = np.lib.stride_tricks.sliding_window_view(padded, _STFT_WINDOW, axis=1)[:, ::_STFT_HOP]
    return np.asarray(np.abs(np.fft.rfft(frames * np.hanning(_STFT_WINDOW))))


def _is_waveform(rows: Array) -> bool:
    """Return whether `rows` are long and oscillate about zero, as a score for each frame would not."""
    return rows.shape[1] > _STFT_WINDOW and bool(abs(rows.mean()) < rows.std())


def _is_log_probability(rows: Array) -> bool:
    return rows.shape[1] > 1 and bool((np.abs(np.logaddexp.reduce(rows, axis=1)) < 1e-3).all())

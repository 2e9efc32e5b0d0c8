"""Verifies the options that change outputs: a padded row must match the original's result for that row without padding.

The check shares no code with those options. It repeats their steps in NumPy, and infers an output's axes from how its
shape differs between a batch and a single row. If padding was misidentified, the original differs between the two.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
from scipy import special

from onnxweld.analysis.signature import PaddingMask
from onnxweld.config.embedding import MIN_NORM, DenseStep, EmbeddingStep, LayerNormStep, NormalizeStep, TruncateStep
from onnxweld.config.specs import MAX_DRAFT_TOKENS, InterfaceSpec
from onnxweld.errors import OnnxweldError
from onnxweld.evaluate.verify.difference import compute_relative_error, get_output_tolerances
from onnxweld.execute.partitions import Outputs
from onnxweld.execute.scenarios import run_scenarios
from onnxweld.graph.nodes import Array, Feed
from onnxweld.inputs.synthetic import Case, Scenario, Synthesizer, make_token_mask
from onnxweld.runtime.workers import RuntimeFailure

_BATCH_CASE = Case(3, 11, "right", skew=0)
_EXTRA_COLUMN_COUNT = 4
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": special.expit,
    "GELU": lambda x: x * special.ndtr(x),
    "SiLU": lambda x: x * special.expit(x),
}


@dataclass(frozen=True)
class _ReferenceRow:
    """The original's outputs for the real tokens of one row, each as [tokens, ...]."""

    length: int
    outputs: Mapping[str, Array]


class UnpaddedOracle:
    """The original's outputs for unpadded rows, and the padded batches that must reproduce them."""

    def __init__(self, original: ir.Model, synthesizer: Synthesizer, interface: InterfaceSpec) -> None:
        """Run `original`, the model before its outputs were transformed, on padded batches and on their rows."""
        self.synthesizer, self.signature, self.interface = synthesizer, synthesizer.signature, interface
        self.tolerances = get_output_tolerances(synthesizer.inference)
        self.flags = " and ".join(interface.get_value_flags())
        self.axes: dict[str, tuple[int, int]] = {}  # the batch and token axes of each output that has both
        self.batches: list[tuple[str, Feed, list[_ReferenceRow]]] = []
        self.sequence = next(
            x.sequence for x in self.signature.outputs.values() if x.sequence and x.token_axis is not None
        )
        feed = synthesizer.make_scenario(
            replace(_BATCH_CASE, tokens=3 * MAX_DRAFT_TOKENS) if interface.speculate else _BATCH_CASE
        ).feeds[0]
        lengths, unpadded_feeds = self._make_unpadded_feeds(feed)
        wide_mask_feeds = list(self._make_wide_mask_feeds(feed))
        left_padded = self._make_left_padded_feeds(feed)
        results = _run_feeds(
            original,
            [feed, *unpadded_feeds, *(variant for _, variant in wide_mask_feeds), *left_padded],
            optimize=False,
        )
        left_padded_results = [results.pop() for _ in left_padded]
        batch_outputs, *row_outputs = map(_require_outputs, results[: 1 + len(unpadded_feeds)])
        rows = self._collect_reference_rows(feed, batch_outputs, row_outputs, lengths)
        if output_name := self._find_mismatched_output(batch_outputs, rows):
            raise OnnxweldError(
                f"{self.flags} cannot tell which tokens are padding: with {self.sequence.padding!r} read as "
                f"the graph suggests, the original's {output_name} differs between a padded row and that row alone"
            )
        self.batches.append(("right padding", feed, rows))
        for (name, variant), outputs in zip(wide_mask_feeds, results[1 + len(unpadded_feeds) :], strict=True):
            if not isinstance(outputs, RuntimeFailure) and not self._find_mismatched_output(outputs, rows):
                self.batches.append((name, variant, rows))
        for variant, outputs in zip(left_padded, left_padded_results, strict=True):
            if not isinstance(outputs, RuntimeFailure):
                # Left padding shifts absolute positions, so the reference is the original on the padded batch.
                shifted_rows = [
                    self._extract_row(outputs, index, length, is_left_padded=True)
                    for index, length in enumerate(lengths)
                ]
                if all(np.isfinite(states).all() for row in shifted_rows for states in row.outputs.values()):
                    self.batches.append(("left padding", variant, shifted_rows))

    def check_model(self, model: ir.Model, provider: str) -> None:
        """Raise OnnxweldError unless `model`, run on `provider`, reproduces every reference row."""
        output_names = {value.name for value in model.graph.outputs}
        results = _run_feeds(model, [feed for _, feed, _ in self.batches], optimize=True, provider=provider)
        _require_outputs(results[0])
        for (description, _, rows), outputs in zip(self.batches, results, strict=True):
            if isinstance(outputs, RuntimeFailure):
                continue  # rejecting the mask with an error is not a wrong result
            for row_index, row in enumerate(rows):
                for name, source, expected, actual in self._iter_comparisons(row, row_index, outputs, output_names):
                    if (error := compute_relative_error(expected, actual)) > self.tolerances[source]:
                        raise OnnxweldError(
                            f"{self.flags} would give another {name!r} for a row with {description} than the "
                            f"original gives for that row alone (off by {error:.1e}), so nothing was written"
                        )

    def _iter_comparisons(
        self, row: _ReferenceRow, row_index: int, outputs: Outputs, output_names: Collection[str | None]
    ) -> Iterator[tuple[str, str, Array, Array]]:
        """Yield the name, the original's output name, and the expected and actual values of each changed output."""
        interface = self.interface
        for name, states in row.outputs.items():
            if name not in output_names:
                float64_states = states.astype(np.float64)
                pooled = {"mean": float64_states.mean(axis=0), "cls": float64_states[0], "last": float64_states[-1]}[
                    str(interface.pool)
                ]
                for step in (*interface.embedding_steps, *[NormalizeStep()] * interface.normalize):
                    pooled = _apply_embedding_step(pooled, step)
                yield "sentence_embedding", name, pooled.astype(states.dtype), outputs["sentence_embedding"][row_index]
            elif interface.last_logits and outputs[name].ndim == 3 and outputs[name].shape[1] == 1:
                yield name, name, states[-1], outputs[name][row_index, 0]
            elif interface.speculate and states.ndim == 2:
                draft_range = slice(max(row.length - MAX_DRAFT_TOKENS - 1, 0), row.length)
                yield name, name, states[draft_range], outputs[name][row_index, draft_range]
            elif interface.skip_padding and states.ndim <= 2:
                actual = np.moveaxis(outputs[name], self.axes[name], (0, 1))[row_index]
                yield name, name, np.concatenate([states, np.zeros_like(actual[row.length :])]), actual

    def _make_unpadded_feeds(self, feed: Feed) -> tuple[list[int], list[Feed]]:
        """Return the row lengths and a feed for each row or, if sizes are static, one feed with different padding."""
        sequence, dynamic = self.sequence, self.synthesizer.get_dynamic_axes()
        batch, tokens = (feed[sequence.input].shape[axis] for axis in (sequence.batch_axis, sequence.token_axis))
        lengths = make_token_mask(batch, tokens, "right" if sequence.padding else "none").sum(axis=1).tolist()
        if all((sequence.input, axis) in dynamic for axis in (0, 1)) and min(lengths) != batch != tokens:
            return lengths, [
                self._slice_row_feed(feed, row_index, length, tokens) for row_index, length in enumerate(lengths)
            ]
        modified_input = feed[sequence.input].copy()
        batch_major = np.moveaxis(modified_input, (sequence.batch_axis, sequence.token_axis), (0, 1))
        for row_index, length in enumerate(lengths if sequence.padding != sequence.input else ()):
            batch_major[row_index, length:] = batch_major[row_index, 0]
        return lengths, [feed | {sequence.input: modified_input}]

    def _collect_reference_rows(
        self, feed: Feed, batch_outputs: Outputs, row_outputs: Sequence[Outputs], lengths: Sequence[int]
    ) -> list[_ReferenceRow]:
        if len(row_outputs) == 1:
            for name, output in self.signature.outputs.items():
                if output.batch_axis is not None and output.token_axis is not None and output.rank in (2, 3):
                    self.axes[name] = output.batch_axis, output.token_axis
            return [self._extract_row(row_outputs[0], row_index, length) for row_index, length in enumerate(lengths)]
        batch, tokens = len(lengths), feed[self.sequence.input].shape[self.sequence.token_axis]
        for name, value in batch_outputs.items():
            pairs = list(zip(np.shape(value), np.shape(row_outputs[-1][name]), strict=False))
            if pairs.count((batch, 1)) == pairs.count((tokens, lengths[-1])) == 1 and len(pairs) <= 3:
                self.axes[name] = pairs.index((batch, 1)), pairs.index((tokens, lengths[-1]))
        return [self._extract_row(outputs, 0, length) for outputs, length in zip(row_outputs, lengths, strict=True)]

    def _extract_row(
        self, outputs: Outputs, row_index: int, length: int, *, is_left_padded: bool = False
    ) -> _ReferenceRow:
        tokens = slice(-length, None) if is_left_padded else slice(length)
        return _ReferenceRow(
            length,
            {name: np.moveaxis(outputs[name], axes, (0, 1))[row_index, tokens] for name, axes in self.axes.items()},
        )

    def _slice_row_feed(self, feed: Feed, row_index: int, length: int, token_count: int) -> Feed:
        feed = dict(feed)
        for (name, axis), kind in self.synthesizer.get_dynamic_axes().items():
            if kind == "batch":
                feed[name] = feed[name].take([row_index], axis)
            elif feed[name].shape[axis] == token_count and (kind != "extent" or name == self.sequence.input):
                feed[name] = feed[name].take(range(length), axis)
        return feed

    def _find_mismatched_output(self, batch_outputs: Outputs, rows: Sequence[_ReferenceRow]) -> str | None:
        for row_index, row in enumerate(rows):
            for name, actual in self._extract_row(batch_outputs, row_index, row.length).outputs.items():
                if (
                    not np.isfinite(row.outputs[name]).any()
                    or compute_relative_error(row.outputs[name], actual) > self.tolerances[name]
                ):
                    return repr(name)
        return None

    def _make_left_padded_feeds(self, feed: Feed) -> list[Feed]:
        """Return `feed` with its mask reversed, if the model pools and its mask can express left padding."""
        name = self.sequence.padding or ""
        role, interface = self.signature.inputs.get(name), self.interface
        if not (interface.pool and interface.padding == "any" and isinstance(role, PaddingMask)):
            return []
        token_count = feed[self.sequence.input].shape[self.sequence.token_axis]
        if feed[name].ndim != 2 or feed[name].shape[role.token_axis] != token_count:
            return []
        return [feed | {name: np.flip(feed[name], role.token_axis).copy()}]

    def _make_wide_mask_feeds(self, feed: Feed) -> Iterator[tuple[str, Feed]]:
        """Yield `feed` with extra mask columns at either end. The caller retains those that the original accepts."""
        name = self.sequence.padding or ""
        role = self.signature.inputs.get(name)
        if not isinstance(role, PaddingMask) or self.interface.padding == "right":
            return
        # Leading real columns are not tested: a causal model accepts them, since it ignores later positions anyway.
        for pad_widths, fill_value in (
            ((0, _EXTRA_COLUMN_COUNT), role.real),
            ((0, _EXTRA_COLUMN_COUNT), role.padded),
            ((_EXTRA_COLUMN_COUNT, 0), role.padded),
        ):
            widths = [
                pad_widths if axis == role.token_axis % feed[name].ndim else (0, 0) for axis in range(feed[name].ndim)
            ]
            yield "a mask wider than its tokens", feed | {name: np.pad(feed[name], widths, constant_values=fill_value)}


def _apply_embedding_step(embedding: Array, step: EmbeddingStep) -> Array:
    result: Array
    match step:
        case DenseStep():
            result = _ACTIVATIONS[step.activation](step.weight @ embedding + (0 if step.bias is None else step.bias))
            result = result if step.residual_weight is None else result + step.residual_weight @ embedding
        case LayerNormStep():
            result = (embedding - embedding.mean()) / np.sqrt(embedding.var() + step.epsilon) * step.scale + step.bias
        case TruncateStep():
            result = embedding[: step.width]
        case NormalizeStep():
            result = embedding / max(float(np.linalg.norm(embedding)), MIN_NORM)
    return result


def _run_feeds(
    model: ir.Model, feeds: Sequence[Feed], *, optimize: bool, provider: str = "cpu"
) -> list[Outputs | RuntimeFailure]:
    results = run_scenarios(model, [Scenario("", [feed]) for feed in feeds], optimize=optimize, provider=provider)
    return [steps if isinstance(steps, RuntimeFailure) else steps[0] for steps in results]


def _require_outputs(result: Outputs | RuntimeFailure) -> Outputs:
    if isinstance(result, RuntimeFailure):
        raise result
    return result

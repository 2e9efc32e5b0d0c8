"""Inputs that violate the common assumptions of rewrites. They depend only on the original model's inputs."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from onnxweld.analysis.signature import (
    MIN_TABLE_ROWS,
    Features,
    Ids,
    Memory,
    PaddingMask,
    Past,
    Positions,
    Signature,
    State,
    TokenSequence,
)
from onnxweld.analysis.signature.padding import propagate_mask_values
from onnxweld.graph.nodes import Feed
from onnxweld.inputs.synthetic import Case, Scenario, Synthesizer

_BASE_CASE = Case(3, 5, "right", past=4, skew=0)
_MAX_AXES = 24
_INTEGER_BOUNDS = (0, 2, 3, 5, 8, 32, 256, 1024)
_OFFSET_RATIO = 100  # of the mean to the standard deviation


def generate_probes(synthesizer: Synthesizer, *, right_padding: bool) -> Iterator[Scenario]:
    """Yield the probe scenarios. The original model may reject any of them."""
    signature, axes = synthesizer.signature, synthesizer.get_dynamic_axes()
    [feed] = synthesizer.make_scenario(replace(_BASE_CASE, past=0) if right_padding else _BASE_CASE).feeds
    yield from _vary_integers(feed, synthesizer)
    yield from _offset_features(feed, signature)
    if len(axes) < 2 or (len(signature.inputs) == 1 and not _has_repeated_axis_name(synthesizer)):
        return
    if right_padding and signature.carried:  # the cache may then be a fixed buffer, with a mask of its width
        axes = {axis: kind for axis, kind in axes.items() if kind == "batch"}
    # The runtime concatenates an empty cache whatever its other sizes are, but ONNX does not allow that.
    yield from _vary_axis_sizes(feed, {axis: kind for axis, kind in axes.items() if feed[axis[0]].size}, signature)
    for name in signature.get_inputs_by_role(PaddingMask):
        if feed[name].dtype.kind in "iu" and not right_padding:  # a float mask remains a bias for any values
            doubled = feed[name].copy()
            doubled[..., 1:] *= 2  # the graph may mask a 2, and each query needs an unmasked key
            yield Scenario(f"a 2 in {name}", [feed | {name: doubled}])
    for sequence in signature.sequences:
        if sequence.padding and feed[sequence.input].dtype.kind == "f":
            yield from _inject_nan(feed, sequence)
    empty_batch_sizes = {axis: 0 for axis, kind in axes.items() if kind == "batch"}
    yield Scenario("an empty batch", [_resize_feed(feed, empty_batch_sizes)])


def has_conflicting_axis_sizes(model: ir.Model, feed: Feed) -> bool:
    """Return whether `feed` has different sizes on two axes that `model` declares with the same name."""
    sizes: dict[str, int] = {}
    for value in model.graph.inputs:
        if value.shape is not None and value.name in feed:
            for dim, size in zip(value.shape, np.shape(feed[value.name]), strict=False):
                if not isinstance(dim, int) and dim.value and sizes.setdefault(dim.value, size) != size:
                    return True
    return False


def _vary_integers(feed: Feed, synthesizer: Synthesizer) -> Iterator[Scenario]:
    """Yield probes with increasing values in each integer input whose valid range is unknown.

    Each input and range has a separate probe, so a value that the original rejects invalidates no other probe.
    """
    random, signature = np.random.default_rng(0), synthesizer.signature
    for value, role in synthesizer.roles.items():
        name = str(value.name)
        array = feed[name]
        is_table_unknown = (
            isinstance(role, Ids | Positions) and role.row_count is not None and role.row_count <= MIN_TABLE_ROWS
        )
        is_unclassified = role is None or (isinstance(role, PaddingMask) and not signature.sequences)
        if array.dtype.kind not in "iu" or not array.size or not (is_table_unknown or is_unclassified):
            continue
        if (
            is_unclassified
            and (hidden := propagate_mask_values(value, [0, 1], synthesizer.inference).masked_index) is not None
        ):
            if role is None and array.ndim > 1:  # an attention mask, in which each query needs an unmasked key
                causal = np.where(np.tril(np.ones_like(array)), 1 - hidden, hidden).astype(array.dtype)
                yield Scenario(f"a causal mask in {name}", [feed | {name: causal}])
            continue
        # A vector of fixed length may hold sizes or trip counts, for which large values exhaust memory or time.
        may_hold_sizes = array.ndim < 2 and value.shape is not None and value.shape.is_static()
        for low, high in pairwise(_INTEGER_BOUNDS[:-2] if may_hold_sizes else _INTEGER_BOUNDS):
            if high - 1 <= np.iinfo(array.dtype).max:
                varied = np.resize(random.permutation(np.arange(low, high, dtype=array.dtype)), array.shape)
                yield Scenario(f"integers from {low} to {high - 1} in {name}", [feed | {name: varied}])
        if array.size == 1:  # one element covers only half of the first range
            yield Scenario(f"a 0 in {name}", [feed | {name: np.zeros_like(array)}])


def _offset_features(feed: Feed, signature: Signature) -> Iterator[Scenario]:
    """Yield a probe with a large mean, on which a variance computed as E[x^2] - E[x]^2 loses its precision."""
    features = {
        name: feed[name] for name in signature.get_inputs_by_role(Features) if feed[name].ndim > 1 and feed[name].size
    }
    if features:
        shifted = {name: (x + _OFFSET_RATIO * x.std(dtype=np.float32)).astype(x.dtype) for name, x in features.items()}
        yield Scenario(f"a large mean in {', '.join(shifted)}", [feed | shifted], is_offset=True)


def _has_repeated_axis_name(synthesizer: Synthesizer) -> bool:
    names = [str(dim) for value in synthesizer.roles for dim in value.shape or () if not isinstance(dim, int)]
    return len(set(names)) < len(names)


def _vary_axis_sizes(feed: Feed, axes: Mapping[tuple[str, int], str], signature: Signature) -> Iterator[Scenario]:
    """Yield probes with each of `axes` at size 1, enlarged, and as the only axis of its size that is not set to 1."""
    cache_names = [name for name, role in signature.inputs.items() if isinstance(role, Past | Memory | State)]
    probed_axes = [axis for axis in axes if axis[0] not in cache_names[1:-1]]
    for name, axis in probed_axes[:_MAX_AXES]:
        size = feed[name].shape[axis]
        unit_sizes = {(n, a): 1 for (n, a) in axes if (n, a) != (name, axis) and feed[n].shape[a] == size}
        yield Scenario(f"axis {axis} of {name} at 1", [_resize_feed(feed, {(name, axis): 1})])
        yield Scenario(f"axis {axis} of {name} longer than the others", [_resize_feed(feed, {(name, axis): size + 2})])
        if len(unit_sizes) > 1:
            yield Scenario(f"axis {axis} of {name} at {size}, and the others at 1", [_resize_feed(feed, unit_sizes)])


def _resize_feed(feed: Feed, sizes: Mapping[tuple[str, int], int]) -> Feed:
    """Return a copy of `feed` with each (input, axis) in `sizes` truncated or cyclically extended."""
    feed = dict(feed)
    for (name, axis), size in sizes.items():
        if feed[name].shape[axis]:
            feed[name] = feed[name].take(np.arange(size), axis, mode="wrap")
    return feed


def _inject_nan(feed: Feed, sequence: TokenSequence) -> Iterator[Scenario]:
    for row in range(feed[sequence.input].shape[sequence.batch_axis]):
        array_with_nan = feed[sequence.input].copy()
        np.moveaxis(array_with_nan, sequence.batch_axis, 0)[row] = np.nan
        yield Scenario(
            f"a NaN in row {row} of {sequence.input}", [feed | {sequence.input: array_with_nan}], nan_row=row
        )

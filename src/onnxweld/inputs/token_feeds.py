"""Fills the inputs of a text model according to their roles, and slices and batches feeds."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import onnx_ir as ir

from onnxweld.analysis.signature import (
    Features,
    Ids,
    Lengths,
    PaddingMask,
    Past,
    Positions,
    Segments,
    Signature,
    State,
    Switch,
    TokenSequence,
)
from onnxweld.errors import OnnxweldError
from onnxweld.graph.nodes import F32, Array, Feed

_ELEMENTS_PER_PATCH = 768  # of an image or of audio


def get_required_inputs(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.inputs if not value.is_initializer()]


def get_static_size(value: ir.Value, axis: int) -> int | None:
    size = value.shape[axis] if value.shape is not None and axis < len(value.shape) else None
    return size if isinstance(size, int) and size >= 0 else None


def cast_to_input(array: Array, value: ir.Value, location: str) -> Array:
    """Check the shape of `array` against the input `value`, and cast it, since NumPy defaults to float64 and int64."""
    if value.shape is not None and (
        array.ndim != len(value.shape)
        or any(isinstance(dim, int) and 0 <= dim != size for dim, size in zip(value.shape, array.shape, strict=True))
    ):
        raise OnnxweldError(f"{location} has shape {list(array.shape)}, but the model takes {value.shape}")
    if value.dtype is None or array.dtype == value.dtype.numpy():
        return array
    if array.dtype.kind in "biuf":
        with np.errstate(invalid="ignore", over="ignore"):
            converted = array.astype(value.dtype.numpy())
        is_only_rounded = value.dtype.is_floating_point() and np.array_equal(np.isfinite(converted), np.isfinite(array))
        if is_only_rounded or np.array_equal(converted, array):
            return converted
    raise OnnxweldError(
        f"{location} holds {array.dtype} values that do not fit the input's type, {value.dtype.numpy()}"
    )


def get_token_input(model: ir.Model, signature: Signature) -> tuple[ir.Value, TokenSequence]:
    for sequence in signature.sequences:
        if isinstance(signature.inputs[sequence.input], Ids):
            return next(value for value in model.graph.inputs if value.name == sequence.input), sequence
    raise OnnxweldError(
        "text samples need a model that takes token ids; pass an .npz file, images or audio to --samples"
    )


def make_text_feed(
    model: ir.Model, signature: Signature, ids: Sequence[int], type_ids: Sequence[int], partial_feed: Feed | None = None
) -> Feed:
    """Return a prefill feed for `ids` that includes `partial_feed`. Only fixed axes are repeated or padded."""
    ids_input, sequence = get_token_input(model, signature)
    batch_size, length = (
        get_static_size(ids_input, sequence.batch_axis) or 1,
        get_static_size(ids_input, sequence.token_axis) or len(ids),
    )

    def make_rows(items: Sequence[float], padding: float = 0) -> Array:
        return np.tile(np.array([*items, *[padding] * (length - len(items))]), (batch_size, 1))

    def make_ids_array(items: Sequence[int], padding: int = 0) -> Array:
        return make_rows(items, padding).T if sequence.batch_axis else make_rows(items, padding)

    def make_input_array(value: ir.Value) -> Array:
        rank = len(value.shape or ())
        match role := signature.inputs[str(value.name)]:
            case Ids():
                return make_ids_array(ids, role.pad_id or 0)
            case Segments():
                return make_ids_array(type_ids)
            case Positions() if rank in (1, 2):
                return make_ids_array(range(len(ids))) if rank == 2 else np.arange(length)
            case PaddingMask() if all(get_static_size(value, axis) == 1 for axis in range(1, rank - 1)):
                mask = make_rows([role.real] * len(ids), role.padded)
                return mask.T if role.token_axis == 0 else np.expand_dims(mask, tuple(range(1, rank - 1)))
            case Lengths():
                return np.full([batch_size, *[1] * (rank - 1)], len(ids))
            case Switch():
                return np.zeros([1] * rank)
            case Past() | State():
                sizes = [get_static_size(value, axis) or batch_size for axis in range(rank)]
                return np.zeros(
                    [0 if isinstance(role, Past) and axis == role.axis else size for axis, size in enumerate(sizes)]
                )
        raise OnnxweldError(f"text cannot fill the model's input {value.name!r}; pass an .npz file to --samples")

    missing_inputs = (value for value in get_required_inputs(model) if value.name not in (partial_feed or {}))
    return (partial_feed or {}) | {
        str(value.name): make_input_array(value).astype((value.dtype or F32).numpy()) for value in missing_inputs
    }


def slice_tokens(feed: Feed, model: ir.Model, signature: Signature, start: int, stop: int) -> Feed | None:
    """Slice the tokens `start:stop` from an unpadded prefill `feed`, or return None if its inputs do not allow that.

    If `start` is positive, the caller must supply the cache.
    """
    if len(signature.sequences) != 1 or not all(
        signature.get_token_mask(name, feed).all() for name in signature.padding_inputs
    ):
        return None
    [sequence], inputs = signature.sequences, {value.name: value for value in model.graph.inputs}
    length = feed[sequence.input].shape[sequence.token_axis]
    if get_static_size(inputs[sequence.input], sequence.token_axis) is not None or stop > length:
        return None
    span = {}
    for name, array in feed.items():
        role = signature.inputs.get(name)
        if isinstance(role, PaddingMask):
            span[name] = array.take(np.arange(stop), role.token_axis)
        elif isinstance(role, Lengths):
            span[name] = np.full_like(array, stop)
        elif name == sequence.input or isinstance(role, Segments | Positions):
            span[name] = array.take(np.arange(start, stop), min(sequence.token_axis, array.ndim - 1))
        elif isinstance(role, Switch):
            span[name] = np.full_like(array, start > 0)
        elif name not in signature.inputs or (
            isinstance(role, Past | State) and not (isinstance(role, Past) and array.shape[role.axis])
        ):
            span[name] = array
        else:
            return None
    return span


def count_tokens(feed: Feed, signature: Signature) -> int:
    """Estimate the count of positions that the model computes for `feed`."""
    sizes = [math.prod(feed[sequence.input].shape[:2]) for sequence in signature.sequences]
    sizes += [feed[name].size // _ELEMENTS_PER_PATCH for name in signature.get_inputs_by_role(Features) if name in feed]
    return max(sizes, default=0) or 1


def split_batch(feed: Feed, model: ir.Model, signature: Signature) -> list[Feed]:
    """Split `feed` into feeds of one row each, if its inputs share a dynamic batch axis."""
    if not (batched_names := _get_batched_input_names(feed, model, signature)):
        return [feed]
    row_indices = range(len(feed[batched_names[0]]))
    return [feed | {name: feed[name][row : row + 1] for name in batched_names} for row in row_indices]


def batch_feeds(feeds: Sequence[Feed], model: ir.Model, signature: Signature) -> list[Feed]:
    """Concatenate the `feeds` of equal shapes in which every input has a dynamic batch axis."""
    groups: dict[Hashable, list[Feed]] = defaultdict(list)
    for index, feed in enumerate(feeds):
        is_batchable = len(_get_batched_input_names(feed, model, signature)) == len(feed)
        groups[tuple((name, array.shape) for name, array in feed.items()) if is_batchable else index].append(feed)
    return [
        {name: np.concatenate([feed[name] for feed in group]) for name in group[0]} if group[1:] else group[0]
        for group in groups.values()
    ]


def _get_batched_input_names(feed: Feed, model: ir.Model, signature: Signature) -> list[str]:
    """Return the inputs with a dynamic first axis, or none if their sizes on it differ."""
    dynamic_names = {value.name for value in model.graph.inputs if value.shape and not isinstance(value.shape[0], int)}
    names, lengths = [name for name in feed if name in dynamic_names], signature.get_inputs_by_role(Lengths)
    has_vectors = any(feed[name].ndim < 2 and name not in lengths for name in names)
    is_batch_first = not has_vectors and not any(sequence.batch_axis for sequence in signature.sequences)
    return names if is_batch_first and len({len(feed[name]) for name in names}) == 1 else []

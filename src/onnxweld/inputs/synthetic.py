"""Synthesizes valid inputs from the graph alone."""

import copy
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import onnx_ir as ir

from onnxweld.algebra.dims import get_sole_atom
from onnxweld.analysis.inference import Inference
from onnxweld.analysis.signature import (
    Ids,
    Lengths,
    PaddingMask,
    Past,
    Positions,
    Segments,
    TokenSequence,
    derive_signature,
)
from onnxweld.errors import OnnxweldError
from onnxweld.graph.nodes import FLOAT_DTYPES, Array, Feed
from onnxweld.inputs.samples import Samples
from onnxweld.inputs.strides import get_spatial_multiple
from onnxweld.io.load import copy_model
from onnxweld.transforms.canonicalize.prepare import flatten_model

PaddingPattern = Literal["none", "right", "mixed", "holes", "empty"]
MAX_ELEMENTS = 1 << 26  # of one input
_PADDING_DESCRIPTIONS = {
    "right": "right padding",
    "mixed": "left and right padding",
    "holes": "holes in the mask",
    "empty": "a row of padding alone",
}
_MIN_TOKEN_ROWS = 8
_IMAGE_SIDE, _LATENT_SIDE = 224, 32
_CANDIDATE_EXTENTS = (*range(1, 1025), 3000, 4096, 16000)


class SynthesisError(OnnxweldError):
    """An input cannot be synthesized."""


@dataclass(frozen=True)
class Case:
    """The sizes and padding from which a scenario is synthesized."""

    batch: int
    tokens: int
    padding: PaddingPattern = "none"
    past: int = 0  # tokens already in the cache, if there is one
    steps: tuple[int, ...] = ()  # tokens added to the cache by each later run
    extent: int | None = None  # the size of the dynamic axes of float inputs, such as an image's height
    skew: int = 3  # the size difference between differently named axes
    seed: int = 0
    is_stride_aligned: bool = True  # spatial sizes are rounded up to the multiple that skip connections need


@dataclass(frozen=True)
class Scenario:
    """Consecutive runs. From the second on, each input in `carried` takes an output of the previous run."""

    description: str
    feeds: Sequence[Feed]
    carried: Mapping[str, str] = field(default_factory=dict)
    is_probe: bool = False  # it is designed to violate an assumption
    nan_row: int | None = None  # the row that holds a NaN, which is excluded from the comparison
    is_offset: bool = False  # the mean of its float inputs is large, which magnifies rounding errors


class Synthesizer:
    """Generates inputs for a graph from the roles and symbolic shapes of its inputs."""

    def __init__(self, inference: Inference) -> None:
        self.inference = inference
        self.signature = derive_signature(inference)
        self.roles = {
            x: self.signature.inputs[str(x.name)] for x in inference.graph.inputs if x.name in self.signature.inputs
        }
        self.pasts = {value: role for value, role in self.roles.items() if isinstance(role, Past)}
        self._axes = self._classify_axes()
        self._spatial_multiple = get_spatial_multiple(inference.graph)
        self._std_by_input: dict[str, float] = {}

    def match_input_scale(self, feeds: Sequence[Feed]) -> Synthesizer:
        """Return a copy whose floats have the scale of `feeds`. Larger ones would make attention ill-conditioned."""
        synthesizer = copy.copy(self)
        float_arrays = ((name, x) for feed in feeds for name, x in feed.items() if x.dtype.kind == "f" and x.size > 1)
        deviations = {name: float(array.std(dtype=np.float32)) for name, array in float_arrays}
        synthesizer._std_by_input = {name: deviation for name, deviation in deviations.items() if 0 < deviation < 1}
        return synthesizer

    def make_scenario(self, case: Case) -> Scenario:
        if not self.signature.carried:
            case = replace(case, past=case.past if self.pasts else 0, steps=())
        case = self.fit_case(self._fit_fixed_step_size(case))
        feeds = [
            {
                str(value.name): self.make_array(value, case, step, self.inference)
                for value in self.roles
                if not step or value.name not in self.signature.carried
            }
            for step in range(1 + len(case.steps))
        ]
        return Scenario(self._describe_case(case, feeds[0]), feeds, self.signature.carried)

    def _fit_fixed_step_size(self, case: Case) -> Case:
        """Adapt `case` to a decoder with a fixed token count. The rest of a left-padded prompt moves to the cache."""
        step_sizes = [role.new_tokens for role in self.pasts.values() if isinstance(role.new_tokens, int)]
        if not step_sizes:
            return case
        cached_count = 0 if case.padding in ("none", "right") else max(case.tokens - step_sizes[0], 0)
        return replace(
            case, tokens=step_sizes[0], past=case.past + cached_count, steps=(step_sizes[0],) * len(case.steps)
        )

    def fit_case(self, case: Case) -> Case:
        """Return `case`, with its dynamic sizes adjusted if they violate the graph's shape constraints."""

        def iter_candidates() -> Iterator[Case]:
            yield case
            yield replace(case, skew=0)
            if any(kind == "extent" for kind, _ in self._axes.values()):
                resized = [replace(case, extent=extent, skew=0) for extent in _CANDIDATE_EXTENTS[case.tokens :]]
                yield from resized
                if self._spatial_multiple > 1:  # a position table may require a size that is not a multiple
                    yield from (replace(candidate, is_stride_aligned=False) for candidate in resized)
            yield from (replace(case, tokens=tokens, skew=0) for tokens in range(min(case.tokens, 512) - 1, 0, -1))

        best_case, min_violations = case, math.inf
        for candidate in iter_candidates():
            if (
                violations := self.inference.shape_env.count_violations(self._make_size_lookup(candidate, 0))
            ) < min_violations:
                best_case, min_violations = candidate, violations
            if not min_violations:
                break
        if best_case.extent and not case.extent and self._count_extent_axes() == 1:
            # Strided convolutions need this many audio samples for one token.
            scaled_case = replace(best_case, extent=best_case.extent * case.tokens)
            return (
                scaled_case
                if self.inference.shape_env.count_violations(self._make_size_lookup(scaled_case, 0)) <= min_violations
                else best_case
            )
        return best_case

    def use_default_image_size(self, case: Case) -> Case:
        """Return `case` with the typical size of an image or a latent, if the model takes one."""
        channels = [self.inference.get_shape(x)[1] for x in self.roles if len(x.shape or ()) == 4]
        side = _LATENT_SIDE if channels and all(n not in (1, 3) for n in channels) else _IMAGE_SIDE
        return replace(case, extent=side, skew=0) if self._count_extent_axes() > 1 else case

    def _count_extent_axes(self) -> int:
        names = [name for (name, _), kind in self.get_dynamic_axes().items() if kind == "extent"]
        return max(map(names.count, names), default=0)

    def evaluate_shape(self, value: ir.Value, case: Case, step: int, inference: Inference) -> list[int]:
        if inference.get_value_info(value).shape is None or inference.get_value_info(value).dtype in (
            None,
            ir.DataType.STRING,
        ):
            raise SynthesisError(f"input {value.name!r} is not a numeric tensor of a known rank")
        return [
            max(inference.shape_env.evaluate(dim, self._make_size_lookup(case, step)), 0)
            for dim in inference.get_shape(value)
        ]

    def make_array(self, value: ir.Value, case: Case, step: int, inference: Inference) -> Array:
        """Generate data for `value`, which is an input or any other value with an inferred shape."""
        shape, dtype = self.evaluate_shape(value, case, step, inference), inference.get_dtype(value)
        role = self.signature.inputs.get(str(value.name)) if value.is_graph_input() else None
        if math.prod(shape) > MAX_ELEMENTS:
            raise SynthesisError(f"input {value.name!r} of shape {shape} is too large to synthesize")
        random = np.random.default_rng([zlib.crc32(str(value.name).encode()), case.batch, step, case.seed])
        data: Array
        if isinstance(role, PaddingMask) and not (role.is_additive and case.padding == "none"):
            data = self._make_mask(role, self.evaluate_shape(value, case, 0, inference), shape, case.padding)
        elif isinstance(role, Lengths):
            sequence = self.signature.find_sequence(str(value.name))
            width = self.get_sequence_length(sequence, case, step) if sequence else case.tokens
            data = make_token_mask(shape[0], width, case.padding).sum(axis=1).reshape(shape)
        elif isinstance(role, Ids | Segments | Positions):
            data = random.integers(role.row_count or 2 * case.tokens, size=shape)
            if isinstance(role, Ids) and role.pad_id is not None and len(shape) == 2:
                data = self._insert_pad_ids(data, role, value, "none" if step else case.padding)
        elif dtype == ir.DataType.BOOL and math.prod(shape) == 1:  # a switch, as between a merged decoder's branches
            data = np.full(shape, bool(step or case.past) if self.pasts else case.padding == "none")
        elif dtype == ir.DataType.BOOL:
            data = random.random(shape) < 0.8
        elif dtype in FLOAT_DTYPES:
            data = random.standard_normal(shape, np.float32)
            # A temperature or a rate is positive.
            data = data * self._std_by_input.get(str(value.name), 1) if len(shape) > 1 else 0.5 + np.abs(data) / 4
        else:
            data = np.ones(shape)
        return np.asarray(data).astype(dtype.numpy())

    def get_sequence_length(self, sequence: TokenSequence, case: Case, step: int) -> int:
        value = next(value for value in self.roles if value.name == sequence.input)
        return self.evaluate_shape(value, case, step, self.inference)[sequence.token_axis]

    def get_dynamic_axes(self) -> dict[tuple[str, int], str]:
        """Return the kind of each dynamic (input, axis): batch, past, new, total, tokens or extent."""
        origins = self.inference.origins
        return {(str(origins[name][0].name), origins[name][1]): kind for name, (kind, _) in self._axes.items()}

    def describe_inputs(self, feed: Feed) -> str:
        """Describe `feed` by the shape of its token ids, or else of its first input."""
        ids_names = [str(value.name) for value, role in self.roles.items() if isinstance(role, Ids)]
        name = next(iter([*ids_names, *feed]), None)
        return "no inputs" if name is None else f"{name} {'x'.join(map(str, feed[name].shape))}".strip()

    def _make_mask(
        self, role: PaddingMask, first_shape: Sequence[int], shape: Sequence[int], padding: PaddingPattern
    ) -> Array:
        """Build a mask of `shape`. `first_shape` is its shape in the first step; tokens added later are not padding."""
        row_count, first_width, width = (
            shape[1 if role.token_axis == 0 else 0],
            first_shape[role.token_axis],
            shape[role.token_axis],
        )
        is_real = np.pad(
            make_token_mask(row_count, first_width, padding),
            [(0, 0), (0, max(width - first_width, 0))],
            constant_values=True,
        )
        is_real = is_real[:, is_real.shape[1] - width :]
        is_real = is_real.T if role.token_axis == 0 else np.expand_dims(is_real, tuple(range(1, len(shape) - 1)))
        return np.asarray(np.where(np.broadcast_to(is_real, shape), role.real, role.padded))

    def _insert_pad_ids(self, ids: Array, role: Ids, value: ir.Value, padding: PaddingPattern) -> Array:
        assert role.pad_id is not None
        sequence = self.signature.find_sequence(str(value.name))
        is_real = (
            make_token_mask(ids.shape[1], ids.shape[0], padding).T
            if sequence and sequence.batch_axis
            else make_token_mask(ids.shape[0], ids.shape[1], padding)
        )
        return np.where(is_real, np.where(ids == role.pad_id, (ids + 1) % role.row_count, ids), role.pad_id)

    def _is_batch_axis(self, value: ir.Value, axis: int) -> bool:
        role, sequence = self.roles.get(value), self.signature.find_sequence(str(value.name))
        if isinstance(role, PaddingMask):
            return axis == (1 if role.token_axis == 0 else 0)
        if sequence and sequence.input == value.name:
            return axis == sequence.batch_axis
        return axis == 0 and (isinstance(role, Lengths) or self.inference.get_rank(value) > 1)

    def _is_key_axis(self, value: ir.Value, axis: int) -> bool:
        role = self.roles.get(value)
        return isinstance(role, PaddingMask) and axis == role.token_axis % self.inference.get_rank(value)

    def _is_spatial_axis(self, symbol_name: str) -> bool:
        value, axis = self.inference.origins[symbol_name]
        return axis > 1 or self.inference.get_rank(value) > 3

    def _make_size_lookup(self, case: Case, step: int) -> Callable[[str], int]:
        step_sizes = (case.tokens, *case.steps)
        new_count, past_count = step_sizes[step], case.past + sum(step_sizes[:step])

        def get_size(name: str) -> int:
            kind, group = self._axes.get(name, ("tokens", 0))
            sizes = {"batch": case.batch, "past": past_count, "new": new_count, "total": past_count + new_count}
            base_size = case.extent if kind == "extent" and case.extent else case.tokens
            multiple = self._spatial_multiple if case.is_stride_aligned else 1
            if kind == "extent" and multiple > 1 and self._is_spatial_axis(name):
                # At least 2 at the lowest resolution, since a norm over one element is ill-conditioned.
                return multiple * (max(math.ceil(base_size / multiple), 2) + (group if case.skew else 0))
            return sizes.get(kind, base_size + group * case.skew)

        return get_size

    def _classify_axes(self) -> dict[str, tuple[str, int]]:
        """Return the kind and group index of each dynamic axis. Axes with the same declared name share both."""
        inference, groups = self.inference, dict[str, list[tuple[str, ir.Value, int]]]()
        for name, symbol in inference.shape_env.symbols.items():
            if symbol.is_input_axis:
                value, axis = inference.origins[name]
                groups.setdefault(symbol.label or str(self._is_batch_axis(value, axis)), []).append((name, value, axis))
        new_token_symbols = {
            name for role in self.pasts.values() for name in inference.shape_env.get_root_atoms(role.new_tokens)
        }
        axes, free_group_count = {}, 0
        for members in groups.values():
            cache_symbols = {
                name for name, value, axis in members if value in self.pasts and axis == self.pasts[value].axis
            }
            other_members = [(name, value, axis) for name, value, axis in members if name not in cache_symbols]
            mask_symbols = {name for name, value, axis in other_members if self._is_key_axis(value, axis)}
            if any(self._is_batch_axis(value, axis) for _, value, axis in other_members):
                kind = "batch"
            elif any(name in new_token_symbols for name, _, _ in other_members):
                kind = "new"
            else:
                kind = (
                    "extent"
                    if not mask_symbols
                    and all(inference.get_dtype(value) in FLOAT_DTYPES for _, value, _ in other_members)
                    else "tokens"
                )
            # A self-attention mask also covers the cache, unless the graph constrains its width otherwise.
            spans_cache = self.pasts and (kind == "new" or len(mask_symbols) == len(other_members))
            if kind in ("extent", "tokens") and other_members:
                free_group_count += 1
            for name, value, axis in members:
                is_total_length = (
                    name in mask_symbols and spans_cache and get_sole_atom(inference.get_shape(value)[axis]) == name
                )
                axes[name] = (
                    "past" if name in cache_symbols else "total" if is_total_length else kind,
                    free_group_count if new_token_symbols else free_group_count - 1,
                )
        return axes

    def _describe_case(self, case: Case, feed: Feed) -> str:
        parts = [self.describe_inputs(feed)]
        if self.signature.padding_inputs and case.padding != "none":
            parts.append(_PADDING_DESCRIPTIONS[case.padding])
        if case.past:
            parts.append(f"a cache of {case.past}")
        if case.steps:
            parts.append("and decoding")
        return ", ".join(parts)


def create_synthesizer(model: ir.Model) -> Synthesizer:
    flattened = copy_model(model)
    flatten_model(flattened)
    return Synthesizer(Inference.from_model(flattened))


def make_synthetic_samples(synthesizer: Synthesizer) -> Samples:
    """Return random feeds. Token ids get at least `_MIN_TOKEN_ROWS` rows, so that a part of them can be held out."""
    signature = synthesizer.signature
    batch_axes = {x.input: x.batch_axis for x in signature.sequences}
    ids_name = next(iter(signature.get_inputs_by_role(Ids)), None)
    feeds: list[Feed] = []
    try:
        cases = (Case(1, 128 if synthesizer.fit_case(Case(1, 48)).extent else 48), Case(3, 24, "right"))
        for seed in range(_MIN_TOKEN_ROWS):
            feeds += [
                synthesizer.make_scenario(synthesizer.use_default_image_size(replace(case, seed=seed))).feeds[0]
                for case in cases
            ]
            batch_axis = batch_axes.get(ids_name or "", 0)
            if not ids_name or sum(np.atleast_2d(x[ids_name]).shape[batch_axis] for x in feeds) >= _MIN_TOKEN_ROWS:
                break
    except SynthesisError as error:
        raise SynthesisError(f"{error}, so the error cannot be measured; supply inputs with --samples") from None
    return Samples(feeds, "random inputs made from the graph", is_synthetic=True, is_random=True)


def make_token_mask(row_count: int, width: int, padding: PaddingPattern) -> Array:
    """Return a boolean [row_count, width] mask of the non-padding tokens.

    The first of several rows has no padding, and every row has a token unless `padding` is "empty".
    """
    is_real = np.ones((row_count, width), bool)
    for row in range(1 if row_count > 1 else 0, row_count if padding != "none" else 0):
        padding_length = min(max(width * (1 + row % 3) // 5, 1), width - 1)
        if padding == "empty" and row == 1:
            is_real[row] = False
        elif padding == "holes":
            is_real[row, 1 + row % 2 : -1 : 3] = False
        elif padding != "mixed" or row % 2:
            is_real[row, width - padding_length :] = False
        else:
            is_real[row, :padding_length] = False
    return is_real

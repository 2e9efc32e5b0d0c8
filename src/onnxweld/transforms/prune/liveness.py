"""Token liveness: a backward analysis, from the outputs, of the positions at which each tensor is needed.

It covers tensors of shape [batch, tokens, ...] in the main graph. An unknown operator needs every token.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce

import onnx_ir as ir

from onnxweld.algebra.dims import Shape
from onnxweld.analysis.assumptions import BIAS_IS_PAIRWISE, Assumption, BinaryMask
from onnxweld.analysis.inference import Inference
from onnxweld.analysis.shape_rules import get_slice_ranges
from onnxweld.analysis.signature import PaddingMask
from onnxweld.analysis.views import MOVEMENT_OPS
from onnxweld.graph.interpreter import ELEMENTWISE_OPS, RESHAPE_OPS
from onnxweld.graph.nodes import (
    FLOAT_DTYPES,
    find_ancestors,
    get_all_inputs,
    get_attribute,
    get_constant_tensor,
    get_dtype_min,
    get_input,
    get_input_permutations,
    get_inputs,
    get_op_name,
    get_scalar,
)
from onnxweld.graph.refusal import RefusalError
from onnxweld.ops import (
    ACTIVATION_OPS,
    MATMUL_NBITS,
    NORM_OPS,
    ROTARY,
    SDPA,
    SKIP_NORM_OPS,
    get_integers,
    require_operand,
)
from onnxweld.rewrite.builder import Builder
from onnxweld.transforms.recognize.mask import ABSORBING_FILL, KeyPadding, read_token_mask
from onnxweld.transforms.recognize.scores import MASKING_FILL
from onnxweld.transforms.sdpa import Sdpa

_POINTWISE = {
    *ELEMENTWISE_OPS,
    *ACTIVATION_OPS,
    *SKIP_NORM_OPS,
    "Cast",
    "Clip",
    "Erf",
    "Gelu",
    "HardSigmoid",
    "LeakyRelu",
}
_POINTWISE |= {"Relu", "Softplus", "Sum", "Swish"}
MATMUL_OPS = ("MatMul", MATMUL_NBITS)


@dataclass(frozen=True)
class LiveTokens:
    """The unpadded tokens of `mask`, plus one `position` in each row. With neither, every token is live."""

    grid: Shape = ()  # [batch, tokens]; a live tensor may be broadcast to it
    mask: KeyPadding | None = None
    position: int | ir.Value | None = None  # an `ir.Value` has shape [batch, 1, 1]
    includes_empty_rows: bool = False  # every token of a fully padded row is live too

    def __or__(self, other: LiveTokens) -> LiveTokens:
        masks, positions = ({a, b} - {None} for a, b in ((self.mask, other.mask), (self.position, other.position)))
        if ALL_TOKENS in (self, other) or self.grid != other.grid or len(masks) > 1 or len(positions) > 1:
            return ALL_TOKENS
        position = other.position if self.position is None else self.position
        return LiveTokens(
            self.grid, self.mask or other.mask, position, self.includes_empty_rows or other.includes_empty_rows
        )


ALL_TOKENS = LiveTokens()


class Liveness:
    """The live tokens of each value and node of the main graph."""

    def __init__(self, builder: Builder) -> None:
        self.builder, self.inference = builder, builder.inference
        generation = -1
        while generation != self.inference.shape_env.generation:  # new size assumptions change earlier grids
            generation = self.inference.shape_env.generation
            self._analyze_graph(builder)

    def _analyze_graph(self, builder: Builder) -> None:
        self.values: dict[ir.Value, LiveTokens] = dict.fromkeys(builder.graph.outputs, ALL_TOKENS)
        self.nodes: dict[ir.Node, LiveTokens] = {}  # the nodes that can be restricted to their live tokens
        self.assumptions: set[Assumption] = set()
        self._bias_values: dict[ir.Value, LiveTokens] = {}  # the bias values that read tokens, with their live tokens
        for node in reversed(builder.graph):
            input_liveness: dict[ir.Value, LiveTokens] = {}
            with suppress(RefusalError):
                input_liveness = self._propagate_node(node)
            for value in get_all_inputs(node):
                live = input_liveness.get(value, ALL_TOKENS)
                self.values[value] = self.values.get(value, live) | live

    def get_key_mask(self, sdpa: Sdpa) -> KeyPadding | None:
        """Return the padding mask of the keys of `sdpa`, if masked keys provably do not affect its result."""
        # A fill of -10000 masks a key only if the scores stay small, so it requires --skip-padding.
        max_fill = MASKING_FILL if self.builder.spec.interface.skip_padding else ABSORBING_FILL
        if sdpa.key_mask is None or sdpa.fill > max(max_fill, get_dtype_min(sdpa.dtype)):
            return None
        return self._read_canonical_mask(sdpa.key_mask, self.inference.get_shape(sdpa.key_mask))

    def _propagate_node(self, node: ir.Node) -> dict[ir.Value, LiveTokens]:
        """Return the live tokens of the inputs of `node`. An input that is omitted is fully live."""
        output_liveness = [self.values[value] for value in node.outputs if value in self.values]
        live = reduce(LiveTokens.__or__, output_liveness) if output_liveness else ALL_TOKENS
        if (position := get_selected_position(node, self.inference)) is not None:
            return {get_input(node): LiveTokens(self.inference.get_shape(get_input(node))[:2], position=position)}
        if get_op_name(node) == SDPA:
            return self._propagate_attention(node, live)
        if bias_liveness := self._propagate_bias(node):
            return bias_liveness
        if live == ALL_TOKENS:
            return self._propagate_masking(node)
        token_inputs = get_token_operands(node, self.inference)
        if token_inputs:
            self.nodes[node] = live
        return {x: live for x in token_inputs if not self._is_broadcast(x, live.grid)}

    def _is_broadcast(self, tensor: ir.Value, grid: Shape) -> bool:
        """Return whether `tensor` is broadcast over the rows or tokens of `grid`, which makes it fully live."""
        return any(
            size == 1 != grid_size for size, grid_size in zip(self.inference.get_shape(tensor), grid, strict=False)
        )

    def _propagate_attention(self, node: ir.Node, live: LiveTokens) -> dict[ir.Value, LiveTokens]:
        """Propagate through SDPA: a query is live where its result is, keys and values where they are unmasked."""
        sdpa = Sdpa.from_node(node, self.inference)
        if sdpa.has_cache:
            return {}
        (batch, _, queries, keys), mask = sdpa.grid, self.get_key_mask(sdpa)
        if live.grid != (batch, queries):
            live = ALL_TOKENS
        elif live.mask is None and (sdpa.head_sink or not sdpa.is_position_independent):
            live = replace(live, mask=mask) if mask and sdpa.one_key_per_query else ALL_TOKENS
        if live != ALL_TOKENS:
            self.nodes[node] = live
        # With a finite fill, a fully masked query attends to all keys.
        may_be_fully_masked = live.mask != mask or live.position is not None or live.includes_empty_rows
        live_keys = (
            LiveTokens((batch, keys), mask, includes_empty_rows=may_be_fully_masked and math.isfinite(sdpa.fill))
            if mask
            else ALL_TOKENS
        )
        if sdpa.attention_bias and live == live_keys != ALL_TOKENS and self.builder.spec.interface.get_value_flags():
            self._record_bias_values(node, sdpa.attention_bias, live)
        return {sdpa.query: live} | {
            x: live_keys | live if x is sdpa.query else live_keys for x in (sdpa.key, sdpa.value)
        }

    def _record_bias_values(self, attention: ir.Node, bias: ir.Value, live: LiveTokens) -> None:
        """Record the nodes that read tokens and contribute only to the `bias` of `attention`."""

        def has_tokens(value: ir.Value) -> bool:
            info = self.inference.get_value_info(value)
            return (
                info.dtype in FLOAT_DTYPES
                and info.shape is not None
                and self.inference.get_shape(value)[:2] == live.grid
            )

        exclusive_nodes = {attention}
        for node in reversed(find_ancestors([bias], has_tokens)):
            if exclusive_nodes.issuperset(node.successors()) and not any(x.is_graph_output() for x in node.outputs):
                exclusive_nodes.add(node)
                self._bias_values |= {node.outputs[0]: live} if any(map(has_tokens, get_inputs(node))) else {}

    def _propagate_bias(self, node: ir.Node) -> dict[ir.Value, LiveTokens]:
        live = self._bias_values.get(node.outputs[0])
        if live is None or get_op_name(node) not in MOVEMENT_OPS:
            return {}
        self.assumptions.add(BIAS_IS_PAIRWISE)
        return {get_input(node): live}

    def _propagate_masking(self, node: ir.Node) -> dict[ir.Value, LiveTokens]:
        """Propagate through a Mul or Where with the padding mask, which reads unpadded tokens only."""
        inference, result = self.inference, node.outputs[0]
        if get_op_name(node) not in ("Mul", "Where") or inference.get_rank(result) < 2:
            return {}
        if get_op_name(node) == "Mul":
            candidates = [(data, gate, True) for data, gate in get_input_permutations(node)]
        else:
            candidates = [
                (require_operand(node, "X"), get_input(node), True),
                (require_operand(node, "Y"), get_input(node), False),
            ]
        for data, gate, keep_if in candidates:
            if (
                get_inputs(node).count(data) > 1
                or inference.get_rank(data) != inference.get_rank(result)
                or not _is_computed(data)
            ):
                continue
            if mask := self._read_canonical_mask(gate, inference.get_shape(result), keep_if=keep_if):
                for size, result_size in zip(inference.get_shape(data), inference.get_shape(result), strict=True):
                    if not isinstance(size, int):
                        inference.shape_env.assume_equal(result_size, size)
                if inference.get_shape(data) == inference.get_shape(result):
                    return {data: LiveTokens(inference.get_shape(data)[:2], mask)}
        return {}

    def _read_canonical_mask(self, flags: ir.Value, shape: Shape, *, keep_if: bool = True) -> KeyPadding | None:
        """Read `flags` as a padding mask in canonical form, so that equivalent masks compare equal."""
        mask = read_token_mask(flags, shape, self.inference, keep_if=keep_if)
        if mask is None:
            return None
        sizes, source_shape = self.inference.shape_env, self.inference.get_shape(mask.source)
        for axis, full_size in ((mask.batch_axis, shape[0]), (mask.key_axis, shape[1])):
            # Only a prefix of a larger mask is read. Two consumers agree only if neither broadcasts that prefix.
            is_sliced = axis is not None and not sizes.can_broadcast_to(source_shape[axis], mask.extents[axis])
            if axis is not None and is_sliced and not sizes.assume_equal(mask.extents[axis], full_size):
                return None
        name = str(mask.source.name)
        if (
            mask.marker == 1
            and mask.source.is_graph_input()
            and name in self.builder.signature.get_inputs_by_role(PaddingMask)
        ):
            self.assumptions.add(BinaryMask(name, str(self.builder.graph.name)))
            mask = replace(mask, marker=0, keep_marked=not mask.keep_marked)
        return mask


def _is_computed(value: ir.Value, depth: int = 4) -> bool:
    """Return whether `value` is more than `depth` casts and reshapes of an input, and so is not a mask."""
    node = value.producer()
    return node is not None and (
        not depth or get_op_name(node) not in {*MOVEMENT_OPS, "Cast"} or _is_computed(get_input(node), depth - 1)
    )


def get_selected_position(node: ir.Node, inference: Inference) -> int | ir.Value | None:
    """Return the position that `node` selects, if it takes one token from each row."""
    if get_op_name(node) not in ("Gather", "GatherND", "Slice") or inference.get_rank(get_input(node)) < 3:
        return None
    batch, tokens = inference.get_shape(get_input(node))[:2]
    if tokens == 1:
        return None
    if get_op_name(node) == "GatherND":
        rows, *inner_shape = inference.get_shape(get_input(node, 1))
        is_per_row = (
            get_attribute(node, "batch_dims", 0) == 1
            and inner_shape == [1, 1]
            and inference.shape_env.is_equal(rows, batch)
        )
        return get_input(node, 1) if is_per_row else None
    if get_op_name(node) == "Gather":
        index = get_scalar(get_input(node, 1))
        return (
            int(index)
            if index is not None and get_attribute(node, "axis", 0) % inference.get_rank(get_input(node)) == 1
            else None
        )
    ranges = {
        axis: axis_range
        for axis, axis_range in get_slice_ranges(node, inference).items()
        if axis_range != (0, inference.get_shape(get_input(node))[axis], 1)
    }
    start = ranges[1][0] if ranges.keys() == {1} and ranges[1] and ranges[1][1] == 1 else None
    return start if isinstance(start, int) else -1 if start == tokens - 1 else None


def get_token_operands(node: ir.Node, inference: Inference) -> list[ir.Value]:
    """Return the per-token inputs of `node`, or [] unless it applies one function to each token independently."""
    op_name, shape = get_op_name(node), inference.get_shape(node.outputs[0])
    if len(shape) < 2:
        return []

    def is_feature_axis(axis: int) -> bool:
        return axis % inference.get_rank(get_input(node)) >= 2

    token_inputs = get_inputs(node)[:1]
    if op_name in _POINTWISE and (len(shape) > 2 or op_name not in (*SKIP_NORM_OPS, *ACTIVATION_OPS)):
        token_inputs = [
            x for x in get_inputs(node) if any(size != 1 for size in inference.get_shape(x)[: 2 - len(shape) or None])
        ]
        return token_inputs if all(inference.get_rank(x) == len(shape) for x in token_inputs) else []
    if op_name == "Expand":
        return (
            token_inputs
            if inference.get_rank(get_input(node)) == len(shape)
            and inference.get_shape(get_input(node))[2:] == shape[2:]
            else []
        )
    if op_name == "Gather" and get_attribute(node, "axis", 0) == 0:
        token_inputs = [require_operand(node, "indices")]
        is_per_token = inference.get_rank(*token_inputs) == 2
    elif op_name == "Gather":
        is_per_token = (
            is_feature_axis(get_attribute(node, "axis")) and get_constant_tensor(get_input(node, 1)) is not None
        )
    elif op_name in MATMUL_OPS:
        is_per_token = len(shape) > 2 and (op_name != "MatMul" or inference.get_rank(get_input(node, 1)) == 2)
    elif op_name in NORM_OPS and len(node.outputs) == 1:
        is_per_token = is_feature_axis(get_attribute(node, "axis", -1)) and all(
            inference.get_rank(x) <= len(shape) - 2 for x in get_inputs(node)[1:]
        )
    elif op_name in ("Concat", "Split"):
        token_inputs, is_per_token = (
            get_inputs(node) if op_name == "Concat" else token_inputs,
            is_feature_axis(get_attribute(node, "axis", 0)),
        )
    elif op_name == "Slice":
        is_per_token = all(map(is_feature_axis, get_slice_ranges(node, inference)))
    elif op_name.startswith("Reduce"):
        is_per_token = all(map(is_feature_axis, get_integers(node, "axes") or [0]))
    elif op_name == ROTARY:
        is_per_token = len(shape) == 3
    else:
        is_per_token = op_name in RESHAPE_OPS and all(isinstance(size, int) for size in shape[2:])
    return token_inputs if is_per_token and all(inference.get_shape(x)[:2] == shape[:2] for x in token_inputs) else []

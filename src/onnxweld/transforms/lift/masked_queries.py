"""Dataflow analysis of fully masked queries, whose results differ between the source graph and the kernels.

The analysis follows the token axis forward from an SDPA node. An operator that it does not model counts as a read.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxweld.algebra.dims import Dim, Polynomial, Shape, multiply_dims
from onnxweld.analysis.assumptions import MASKED_ROWS_UNREAD, Assumption, PooledTokenSeesKey
from onnxweld.analysis.elements import Elements
from onnxweld.analysis.inference import Inference
from onnxweld.analysis.shape_rules import get_slice_ranges
from onnxweld.analysis.views import strip_reshapes
from onnxweld.graph.interpreter import ELEMENTWISE_OPS, RESHAPE_OPS
from onnxweld.graph.nodes import (
    find_ancestors,
    get_attribute,
    get_input,
    get_input_permutations,
    get_inputs,
    get_op_name,
    get_producer,
    get_scalar,
)
from onnxweld.graph.refusal import RefusalError
from onnxweld.ops import (
    ACTIVATION_OPS,
    CAUSAL_CONV,
    DYNAMIC_MATMUL,
    LINEAR_ATTENTION,
    MATMUL_INTEGER,
    MATMUL_INTEGER_TO_FLOAT,
    MATMUL_NBITS,
    MOE,
    NORM_OPS,
    QMOE,
    ROTARY,
    SDPA,
    SKIP_NORM_OPS,
    get_integers,
    get_operand,
    get_operand_name,
)
from onnxweld.rewrite.builder import Builder
from onnxweld.transforms.recognize.mask import KeyPadding, read_token_mask
from onnxweld.transforms.sdpa import Sdpa

_ELEMENTWISE = {*ELEMENTWISE_OPS, *ACTIVATION_OPS, "Cast", "CastLike", "Celu", "Clip", "Elu", "Erf", "Expand", "Gelu"}
_ELEMENTWISE |= {"HardSigmoid", "HardSwish", "IsInf", "IsNaN", "LeakyRelu", "Mish", "PRelu", "Relu", "Round", "Selu"}
_ELEMENTWISE |= {"Softplus", "Softsign", "Sum", "Swish", "DequantizeLinear", "QuantizeLinear"}
_ELEMENTWISE |= {"DynamicQuantizeLinear"}  # all tokens share its scale, which changes only their rounding
_PRODUCTS = {"MatMul", "Gemm", DYNAMIC_MATMUL, MATMUL_INTEGER, MATMUL_INTEGER_TO_FLOAT, MATMUL_NBITS}
_DEFAULT_AXES = dict.fromkeys(("GatherElements", "ScatterElements", "Split"), 0)
_DEFAULT_AXES |= dict.fromkeys(
    (*NORM_OPS, *SKIP_NORM_OPS, MOE, QMOE, "LogSoftmax", "LpNormalization", "Softmax", "TopK"), -1
)

# A value, and its token axis. Its elements may differ at the fully masked positions of that axis.
type _Taint = tuple[ir.Value, int]


def prove_masked_queries_unread(node: ir.Node, builder: Builder) -> list[Assumption]:
    """Prove that the fully masked queries of the SDPA `node` reach only their own positions and masked keys.

    Return the assumptions to record, or an empty list if the proof fails.
    """
    sdpa = Sdpa.from_node(node, builder.inference)
    if not _is_self_attention(sdpa, builder) or not sdpa.band.includes_diagonal:
        return []  # a real token may then be fully masked too
    masking_bias = sdpa.attention_bias if sdpa.bias_may_mask_keys else None
    if masking_bias and sdpa.source_bias and builder.inference.get_shape(masking_bias)[1:3] != (1, 1):
        return []
    key = _TaintAnalysis, sdpa.key_mask, masking_bias, sdpa.band, sdpa.grid[2]
    analysis = builder.inference.memoize(key, lambda: _TaintAnalysis(builder, sdpa, masking_bias))
    return [MASKED_ROWS_UNREAD, *analysis.assumptions] if analysis.is_confined((node.outputs[0], 1)) else []


def _is_self_attention(sdpa: Sdpa, builder: Builder) -> bool:
    """Return whether the last keys belong to the queries. A Concat outside of `sdpa` may prepend a cache."""
    return sdpa.one_key_per_query or (
        bool(builder.signature.carried) and builder.inference.shape_env.is_at_most(*sdpa.grid[2:])
    )


@dataclass(frozen=True)
class _TaintAnalysis:
    """The analysis for all layers that share the mask of `origin`."""

    builder: Builder
    origin: Sdpa
    masking_bias: ir.Value | None
    confined: set[_Taint] = field(default_factory=set)
    assumptions: list[Assumption] = field(default_factory=list)

    def is_confined(self, start: _Taint) -> bool:
        pending, visited = [start], set[_Taint]()
        assumption_count = len(self.assumptions)
        try:
            while pending:
                taint = pending.pop()
                if taint not in visited and taint not in self.confined:
                    visited.add(taint)
                    pending += self._find_successors(*taint)
        except RefusalError:
            del self.assumptions[assumption_count:]
            return False
        self.confined.update(visited)
        return True

    def _find_successors(self, value: ir.Value, axis: int) -> Iterable[_Taint]:
        model_inference = self.builder.model_inference
        if (
            value.is_graph_output()
            and value.graph
            and (owner := model_inference.get_subgraph_parents().get(value.graph))
        ):
            if get_op_name(owner) != "If":
                raise _make_refusal(owner)
            yield owner.outputs[value.graph.outputs.index(value)], axis
        for node, index in value.uses():
            assert node.graph is not None
            yield from self._propagate(node, index, axis, model_inference.get_scope(node.graph))

    def _propagate(self, node: ir.Node, index: int, axis: int, inference: Inference) -> list[_Taint]:
        """Return the tainted outputs of `node`, given that its input `index` is tainted along `axis`."""
        name, result = get_op_name(node), node.outputs[0]
        if name in ("Shape", "Size") or self._discards_padding(node, index, axis, inference):
            return []
        if name == SDPA:
            return self._propagate_attention(node, index, axis, inference)
        shape = inference.get_shape(get_input(node, index))
        rank = len(shape)
        if name in _ELEMENTWISE or (name == ROTARY and index == 0):
            return [(result, axis + inference.get_rank(result) - rank)]
        if name in RESHAPE_OPS:
            return [(result, self._find_reshaped_axis(node, shape, axis, inference))]
        if name == "Transpose":
            return [(result, list(get_attribute(node, "perm", range(rank)[::-1])).index(axis))]
        if name in _PRODUCTS and index < 2 and not get_attribute(node, "transB" if index else "transA"):
            if axis == rank - 1 - index or inference.get_rank(get_input(node, 1 - index)) < 2:
                raise _make_refusal(node)
            return [(result, axis + inference.get_rank(result) - rank)]
        if (
            name == "Concat"
            and get_attribute(node, "axis") % rank == axis
            and index == len(node.inputs) - 1
            and self._has_past
        ):
            return [(result, axis)]  # masks are aligned on the last token, so they still apply
        if name == "Concat" and get_attribute(node, "axis") % rank != axis:
            return [(result, axis)]  # also along axis 0, where keys and values are stacked
        if name == "ScatterND" and index != 1 and inference.get_rank(get_input(node, 2)) == inference.get_rank(result):
            if axis >= inference.get_static_size(get_input(node, 1), -1) == inference.get_rank(get_input(node, 1)) - 1:
                return [(result, axis)]  # an assignment to a slice of the leading axes
            raise _make_refusal(node)
        if name == "Gather" and index == 1:
            return [(result, axis + get_attribute(node, "axis", 0) % inference.get_rank(get_input(node)))]
        mixed_axes = [mixed % rank for mixed in _find_mixed_axes(node, inference)]
        is_selection = name in ("Gather", "Slice", "Split")
        if axis in mixed_axes or (0 in mixed_axes and not is_selection):
            raise _make_refusal(node)
        rank_change = inference.get_rank(result) - rank
        preceding_count = sum(mixed < axis for mixed in mixed_axes)
        shift = rank_change * preceding_count // max(len(mixed_axes), 1)
        return [(output, axis + shift) for output in node.outputs]

    @property
    def _has_past(self) -> bool:
        return bool(self.builder.signature.carried)

    def _propagate_attention(self, node: ir.Node, index: int, axis: int, inference: Inference) -> list[_Taint]:
        sdpa, role = Sdpa.from_node(node, inference), get_operand_name(node, index)
        if role == "query" and axis == 1:
            return [(node.outputs[0], 1)]
        if role in ("attention_bias", "source_bias") and axis == 2:
            return [(node.outputs[0], 1)]
        is_masked = self.origin.key_mask in (None, sdpa.key_mask) or self._matches_key_mask(sdpa, inference)
        if role not in ("key", "value") or axis != 1 or not is_masked:
            raise _make_refusal(node)
        if self.masking_bias not in (None, sdpa.attention_bias):
            raise _make_refusal(node)
        # The fully masked queries of this node read the tainted keys in turn.
        if _is_self_attention(sdpa, self.builder):
            return [(node.outputs[0], 1), *((present, 2) for present in node.outputs[1:])]
        if sdpa.may_mask_queries:
            raise _make_refusal(node)
        return []

    def _matches_key_mask(self, sdpa: Sdpa, inference: Inference) -> bool:
        mask = sdpa.key_mask
        return mask is not None and self._is_origin_padding(read_token_mask(mask, inference.get_shape(mask), inference))

    def _read_origin_padding(self) -> KeyPadding | None:
        mask, inference = self.origin.key_mask, self.builder.inference
        return None if mask is None else read_token_mask(mask, inference.get_shape(mask), inference)

    def _is_origin_padding(self, padding: KeyPadding | None) -> bool:
        """Return whether `padding` masks the same tokens as the key mask of `origin`, for a mask of 0 and 1."""
        expected = self._read_origin_padding()
        if padding is None or expected is None or self.masking_bias:
            return False
        return padding == expected or padding.with_zero_marker() == expected.with_zero_marker()

    def _discards_padding(self, node: ir.Node, index: int, axis: int, inference: Inference) -> bool:
        """Return whether the outputs of `node` are independent of the padded positions of its input `index`."""
        name, result = get_op_name(node), node.outputs[0]
        if name == "Mul" or (name == "Where" and index):
            gate, keep_if = (get_input(node, 1 - index), True) if name == "Mul" else (get_input(node), index == 1)
            shape = inference.get_shape(result)
            if axis != 1 or len(shape) != inference.get_rank(get_input(node, index)) or not self._is_mask_derived(gate):
                return False
            return self._is_origin_padding(read_token_mask(gate, shape, inference, keep_if=keep_if))
        # The exporter of hybrid models moves the real tokens in front of the padding for a convolution, and gates a
        # scan's state update by the mask.
        if name == LINEAR_ATTENTION:
            decay = get_operand(node, "decay")
            return decay is not None and self._has_mask_factor(decay)
        if name == "Gather" and any(get_op_name(consumer) == CAUSAL_CONV for consumer in result.consumers()):
            return self._is_mask_derived(get_input(node, 1))
        return (
            name in ("Gather", "GatherND", "Slice") and index == 0 and self._selects_last_token(node, axis, inference)
        )

    def _has_mask_factor(self, value: ir.Value) -> bool:
        multiplication = get_producer(strip_reshapes(value), "Mul")
        factors = get_inputs(multiplication) if multiplication else []
        return any(self._is_mask_derived(factor) or self._has_mask_factor(factor) for factor in factors)

    def _is_mask_derived(self, value: ir.Value) -> bool:
        """Return whether `value` is computed from the inputs behind the key mask of `origin` and from sizes alone."""
        sources = _find_source_inputs(value)
        return bool(sources and self.origin.key_mask and sources <= _find_source_inputs(self.origin.key_mask))

    def _selects_last_token(self, node: ir.Node, axis: int, inference: Inference) -> bool:
        """Return whether `node` selects a token that is fully masked only in a row that has no real token."""
        if axis != 1 or self.masking_bias:
            return False
        has_no_window = self.origin.band.before is None
        if get_op_name(node) == "Gather":
            return has_no_window and get_attribute(node, "axis", 0) == 1 and get_scalar(get_input(node, 1)) == -1
        if get_op_name(node) == "Slice":
            token_count = inference.get_shape(get_input(node))[1]
            return has_no_window and get_slice_ranges(node, inference) == {1: (token_count - 1, 1, 1)}
        if get_attribute(node, "batch_dims", 0) != 1:
            return False
        return self.builder.spec.interface.last_logits or self._is_last_real_index(get_input(node, 1), inference)

    def _is_last_real_index(self, indices: ir.Value, inference: Inference) -> bool:
        """Return whether `indices` is `ArgMax(arange * flags)`, with flags from the mask or from the pad id."""
        while step := get_producer(indices, "Cast", *RESHAPE_OPS):
            indices = get_input(step)
        argmax = get_producer(indices, "ArgMax")
        ranking = argmax and get_producer(get_input(argmax), "Mul")
        if (
            not argmax
            or not ranking
            or get_attribute(argmax, "axis", 0) not in (1, -1)
            or get_attribute(argmax, "select_last_index")
        ):
            return False
        shape, elements = inference.get_shape(get_input(argmax)), Elements.get_shared(inference)
        index = elements.make_index_variables(shape)
        for flags, positions in get_input_permutations(ranking) if len(shape) == 2 else ():
            position = elements.get_broadcast_element(positions, index, shape)
            if isinstance(position, int | Polynomial) and elements.get_unbroadcast_index(position) == index[1]:
                padding = read_token_mask(flags, shape, inference)
                return self._is_origin_padding(padding) or self._assume_pooled_token_sees_key(padding)
        return False

    def _assume_pooled_token_sees_key(self, id_padding: KeyPadding | None) -> bool:
        """Record the assumption that a guard checks, if `id_padding` compares a graph input with a pad id."""
        mask_padding = self._read_origin_padding()
        if id_padding is None or mask_padding is None or self.origin.band.before is not None:
            return False
        mask_padding = mask_padding.with_zero_marker()
        for padding in (id_padding, mask_padding):
            is_matrix = padding.source in self.builder.model.graph.inputs and len(padding.source.shape or ()) == 2
            if not is_matrix or (padding.batch_axis, padding.key_axis, padding.keep_marked) != (0, 1, False):
                return False
        if mask_padding.marker:
            return False
        ids, mask, scope = (str(x.name) for x in (id_padding.source, mask_padding.source, self.builder.graph))
        self.assumptions.append(PooledTokenSeesKey(ids, id_padding.marker, mask, scope))
        return True

    def _find_reshaped_axis(self, node: ir.Node, shape: Shape, axis: int, inference: Inference) -> int:
        """Return the output axis of a reshape that contains the token axis."""
        shape_env, new_shape, token_count = (
            inference.shape_env,
            inference.get_shape(node.outputs[0]),
            self.origin.grid[2],
        )
        dynamic_axes = [new_axis for new_axis, size in enumerate(new_shape) if not isinstance(size, int)]
        if axis == 0 and dynamic_axes == [0, 1] and all(isinstance(size, int) for size in shape[1:]):
            return 1  # flattened rows become [batch, tokens, ...] again
        for new_axis, size in reversed(list(enumerate(new_shape))):
            if not shape_env.is_equal(multiply_dims(new_shape[new_axis + 1 :]), multiply_dims(shape[axis + 1 :])):
                continue
            if isinstance(size, int):
                is_unsplit = isinstance(token_count, int) and size % token_count == 0
            else:
                is_unsplit = _multiply_static(new_shape[:new_axis]) <= _multiply_static(shape[:axis])
            if is_unsplit or shape_env.is_equal(size, shape[axis]):
                return new_axis
        token_width = multiply_dims(shape[axis + 1 :])
        if dynamic_axes == [0] and isinstance(token_width, int) and token_width % _multiply_static(new_shape) == 0:
            return 0  # several rows for each token, as in [batch * tokens * heads, size]
        raise _make_refusal(node)


def _find_mixed_axes(node: ir.Node, inference: Inference) -> Iterable[int]:
    """Return the axes along which `node` combines or selects elements. Raise `RefusalError` for an unknown operator."""
    name = get_op_name(node)
    if name == "Slice":
        shape = inference.get_shape(get_input(node))
        return [
            axis for axis, axis_range in get_slice_ranges(node, inference).items() if axis_range != (0, shape[axis], 1)
        ]
    if name.startswith("Reduce"):
        return get_integers(node, "axes") or range(inference.get_rank(get_input(node)))
    if name in NORM_OPS or (name.endswith("Softmax") and inference.opset < 13):
        rank = inference.get_rank(get_input(node))
        return range(get_attribute(node, "axis", -1 if name in NORM_OPS else 1) % rank, rank)
    if name in ("ArgMax", "ArgMin", "Gather"):
        return [get_attribute(node, "axis", 0)]
    if name in _DEFAULT_AXES:
        return [get_attribute(node, "axis", _DEFAULT_AXES[name])]
    raise _make_refusal(node)


def _find_source_inputs(value: ir.Value) -> set[ir.Value]:
    """Return the graph inputs whose elements `value` depends on, and the activations at which the search stops."""

    def is_boundary(candidate: ir.Value) -> bool:
        return get_producer(candidate, "Shape", SDPA, *_PRODUCTS) is not None

    operands = [value, *(x for node in find_ancestors([value], is_boundary) for x in get_inputs(node))]
    return {x for x in operands if x.is_graph_input() or (is_boundary(x) and not get_producer(x, "Shape"))}


def _multiply_static(shape: Iterable[Dim]) -> int:
    return math.prod(size for size in shape if isinstance(size, int))


def _make_refusal(node: ir.Node) -> RefusalError:
    return RefusalError(node, "an operator that treats each token independently", node.op_type)

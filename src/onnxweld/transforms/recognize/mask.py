"""Reduces a mask to independent parts: a band, key padding and a residual bias.

A term that depends only on the query-to-key distance and on one padding tensor is piecewise constant between the
constants that it compares with. Evaluating it at those constants is therefore a proof for all sizes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from onnxweld.algebra.dims import Dim, Polynomial, Shape, get_terms
from onnxweld.analysis.elements import (
    Call,
    Elements,
    Expr,
    LessThan,
    Load,
    NotNegative,
    evaluate_call,
    find_leaves,
    iter_calls,
)
from onnxweld.analysis.inference import Inference
from onnxweld.graph.nodes import BOOL, F32, FLOAT_DTYPES, Array, get_constant, get_dtype_min, get_inputs, get_producer
from onnxweld.transforms.recognize.scores import MASKING_FILL, Term, split_selection

ABSORBING_FILL = -1e9  # adding this masks a key regardless of its score
REPLACING_FILL = -1e30  # adding this also rounds the score away, which equals replacing it
MAX_SPLITS = 4
MAX_TABLE_STEPS = 4
_COMPARISONS = ("Equal", "Less", "LessOrEqual")


@dataclass(frozen=True)
class Band:
    """The range of keys that a query attends to, relative to its position. The last query aligns with the last key."""

    before: int | None = None
    after: int | None = None

    @property
    def is_causal(self) -> bool:
        return self.after == 0

    @property
    def includes_diagonal(self) -> bool:
        return (self.before or 0) >= 0 and (self.after or 0) >= 0

    @property
    def window(self) -> int | None:
        return None if self.before is None else self.before + 1


@dataclass(frozen=True)
class KeyPadding:
    """Keys are visible where `(source == marker) == keep_marked`. The others get `fill` added to their scores.

    Without a `key_axis`, `source` holds lengths and represents a mask that is 1 below them.
    """

    source: ir.Value
    batch_axis: int | None
    key_axis: int | None
    marker: int = 0
    keep_marked: bool = False
    fill: float = -np.inf
    extents: Shape = field(default=(), compare=False)  # the leading part of `source` that is read
    assumes_binary: bool = False  # the graph differs from this description for values other than 0 and 1

    def with_zero_marker(self) -> KeyPadding:
        """Return the equivalent padding for a `source` of 0 and 1, in a form that compares equal across idioms."""
        marker, keep_marked = (0, not self.keep_marked) if self.marker == 1 else (self.marker, self.keep_marked)
        return KeyPadding(self.source, self.batch_axis, self.key_axis, marker, keep_marked)


@dataclass(frozen=True)
class Mask:
    terms: tuple[Term, ...]  # the complete mask of the source graph
    bias: tuple[Term, ...]  # the terms that the band and the padding do not cover
    band: Band = Band()
    padding: KeyPadding | None = None

    def describe(self) -> str:
        band, parts = self.band, []
        if band.is_causal:
            parts += ["causal", f"window {band.window}"] if band.window else ["causal"]
        elif band != Band():
            parts.append(f"band of {band.before or 'all'} before and {band.after or 'all'} after")
        if self.padding:
            parts.append("key padding")
        if self.bias:
            parts.append("bias")
        return " + ".join(parts) or "none"


@dataclass(frozen=True)
class _EvaluationPoints:
    """The points at which the terms are evaluated. Each field varies along a separate axis."""

    size_extremes: Array  # the extremes of a size in a comparison, such as the length of the cache
    distances: Array
    padding_values: Array


@dataclass(frozen=True)
class _LeafModel:
    """The dependence of a leaf of a term's expression on the distance and on the padding tensor."""

    evaluate: Callable[[_EvaluationPoints], Array]
    edges: Sequence[int] = ()  # distances at which it may change
    depends_on_size: bool = False
    padding: KeyPadding | None = None
    query_mask: ir.Value | None = None  # a mask that the leaf reads at the query, assumed to be 1


def reduce_mask(
    terms: tuple[Term, ...], grid: Shape, dtype: ir.DataType, inference: Inference, *, for_real_queries: bool = False
) -> Mask:
    """Reduce `terms` on the [batch, heads, queries, keys] `grid`. `for_real_queries` ignores padded queries."""
    key = terms, grid, dtype, for_real_queries
    return inference.memoize(key, lambda: _Reducer(grid, dtype, inference, for_real_queries).reduce(terms))


def read_token_mask(flags: ir.Value, shape: Shape, inference: Inference, *, keep_if: bool = True) -> KeyPadding | None:
    """Return the padding that `flags` encodes when broadcast to `shape`, [batch, tokens, ...], or None."""
    batch, tokens, *trailing_shape = shape
    reducer = _Reducer((batch, 1, 1, tokens), F32, inference)
    index = (reducer.index[0], reducer.index[3], *reducer.elements.make_index_variables(tuple(trailing_shape)))
    return reducer.read_flags(
        reducer.elements.get_broadcast_element(flags, index, shape), Term(flags, shape, -np.inf, keep_if)
    )


class _Reducer:
    def __init__(self, grid: Shape, dtype: ir.DataType, inference: Inference, for_real_queries: bool = False) -> None:
        self.for_real_queries = for_real_queries
        self.grid, self.inference, self.elements = grid, inference, Elements.get_shared(inference)
        self.index = tuple(
            self.elements.get_index_variable(role, size) for role, size in zip("bnqk", grid, strict=True)
        )
        self.distance = self.index[3] - self.index[2] - (grid[3] - grid[2])
        self.absorbing_fill = max(ABSORBING_FILL, get_dtype_min(dtype))
        self.replacing_fill = max(REPLACING_FILL, get_dtype_min(dtype))
        self.leaf_models: dict[Expr, _LeafModel | None] = {}

    def reduce(self, terms: tuple[Term, ...]) -> Mask:
        parts = [part for term in terms for part in self._split_term(term, MAX_SPLITS)]
        supported_terms = [(term, expr) for term, expr in parts if expr is not None]
        reduced = self._tabulate_terms(supported_terms)
        if reduced is None:
            return Mask(terms, terms)
        bias = tuple(term for term, expr in parts if expr is None) if supported_terms else terms
        return Mask(terms, bias, *reduced)

    def read_flags(self, expr: Expr, term: Term) -> KeyPadding | None:
        if None in [self._get_leaf_model(leaf) for leaf in find_leaves(expr)]:
            return None
        reduced = self._tabulate_terms([(term, Call("Cast", (expr,), BOOL))])
        return reduced[1] if reduced and reduced[0] == Band() else None

    def _split_term(self, term: Term, depth: int) -> list[tuple[Term, Expr | None]]:
        """Pair `term` with its expression if that is supported. Otherwise split it, if any addend is supported."""
        expr = self._get_term_element(term)
        if expr is not None and None not in [self._get_leaf_model(leaf) for leaf in find_leaves(expr)]:
            return [(term, expr)]
        node = get_producer(term.value, "Add", "Where") if depth and term.keep_if is None else None
        subterms: list[Term] = []
        if node is not None and node.op_type == "Add":
            subterms = [replace(term, value=addend) for addend in get_inputs(node)]
        elif node is not None and (selected := split_selection(node, term.stage)):
            fill = selected[1].weight * term.weight
            if fill <= self.absorbing_fill:
                subterms = [replace(term, value=selected[0]), replace(selected[1], weight=fill)]
        parts = [part for subterm in subterms for part in self._split_term(subterm, depth - 1)]
        return parts if any(expr is not None for _, expr in parts) else [(term, None)]

    def _get_term_element(self, term: Term) -> Expr | None:
        stage = term.stage
        if stage[1:] == self.grid[1:]:
            return self.elements.get_broadcast_element(term.value, self.index, self.grid)
        index = self.elements.reshape_index(self.index, self.grid, stage)
        return None if index is None else self.elements.get_broadcast_element(term.value, index, stage)

    def _get_leaf_model(self, leaf: Expr) -> _LeafModel | None:
        if isinstance(leaf, int | np.generic):
            return _LeafModel(lambda points: np.asarray(leaf))
        if leaf not in self.leaf_models:
            if isinstance(leaf, NotNegative):
                self.leaf_models[leaf] = self._read_comparison(leaf.dim)
            elif isinstance(leaf, LessThan):
                self.leaf_models[leaf] = self._read_lengths(leaf)
            elif isinstance(leaf, Load):
                table = get_constant(leaf.value)
                self.leaf_models[leaf] = (
                    self._read_padding(leaf) if table is None else self._read_table(table, leaf.index)
                )
        return self.leaf_models.get(leaf)

    def _read_comparison(self, dim: Dim) -> _LeafModel | None:
        """Model `dim >= 0`, where `dim` is the signed distance plus a constant and an optional size of known sign."""
        shape_env = self.inference.shape_env
        self.elements.assume_not_broadcast(dim)  # a mask that compares positions has a row and a column for each
        shape_env.assume_equal_cache_lengths([dim, self.distance])
        for sign in (1, -1):
            offset = get_terms(dim - sign * self.distance).get((), 0)
            remainder = shape_env.resolve(dim - sign * self.distance)
            size_sign = int(shape_env.is_at_most(offset, remainder)) - int(shape_env.is_at_most(remainder, offset))
            if size_sign or remainder == offset:
                break
        else:
            return None
        return _LeafModel(
            lambda points: sign * points.distances + offset + size_sign * points.size_extremes >= 0,
            [-sign * offset],
            bool(size_sign),
        )

    def _read_lengths(self, comparison: LessThan) -> _LeafModel | None:
        batch, _, _, key = self.index
        rows = [self.elements.get_unbroadcast_index(index) for index in comparison.limit.index]
        self.elements.assume_not_broadcast(comparison.index)
        if (
            self.elements.get_unbroadcast_index(comparison.index) != key
            or rows[:1] not in ([batch], [0])
            or any(i != 0 for i in rows[1:])
        ):
            return None
        return _LeafModel(
            lambda points: points.padding_values.astype(bool),
            padding=KeyPadding(comparison.limit.value, 0, None, extents=self._get_extents(comparison.limit)),
        )

    def _read_table(self, table: Array, index: Shape) -> _LeafModel | None:
        """Model a constant `table`, if it is constant along its diagonals."""
        variable_positions = [position for position in index if isinstance(position, Polynomial)]
        offset = (
            self.inference.shape_env.resolve(variable_positions[1] - variable_positions[0] - self.distance)
            if len(variable_positions) == 2
            else None
        )
        if not isinstance(offset, int):
            return None
        plane = table[tuple(position if isinstance(position, int) else slice(None) for position in index)]
        if not np.array_equal(plane[1:, 1:], plane[:-1, :-1]):
            return None
        diagonals, main_diagonal = np.concatenate([plane[:0:-1, 0], plane[0]]), len(plane) - 1 + offset
        edges = np.flatnonzero(diagonals[1:] != diagonals[:-1]) - main_diagonal
        if len(edges) > MAX_TABLE_STEPS:
            return None
        return _LeafModel(lambda points: diagonals.take(points.distances + main_diagonal, mode="clip"), edges.tolist())

    def _read_padding(self, load: Load) -> _LeafModel | None:
        batch, _, query, key = self.index
        dtype, shape = self.inference.get_dtype(load.value), self.inference.get_shape(load.value)
        index_by_axis = {
            axis: self.elements.get_unbroadcast_index(i) for axis, i in enumerate(load.index) if shape[axis] != 1
        }
        is_query_mask = (
            list(index_by_axis.values()) == [batch, query] and load.value.is_graph_input() and dtype not in FLOAT_DTYPES
        )
        if self.for_real_queries and is_query_mask and self.grid[2] == self.grid[3]:
            return _LeafModel(lambda points: np.ones((), dtype.numpy()), query_mask=load.value)
        if dtype in FLOAT_DTYPES or key == 0 or list(index_by_axis.values()) not in ([key], [batch, key]):
            return None
        *batch_axis, key_axis = index_by_axis
        padding = KeyPadding(
            load.value, batch_axis[0] if batch_axis else None, key_axis, extents=self._get_extents(load)
        )
        return _LeafModel(lambda points: points.padding_values.astype(dtype.numpy()), padding=padding)

    def _get_extents(self, load: Load) -> Shape:
        return tuple(map(self.elements.get_extent, load.index))

    def _tabulate_terms(self, supported_terms: Sequence[tuple[Term, Expr]]) -> tuple[Band, KeyPadding | None] | None:
        """Evaluate the terms at every relevant distance and padding value, and return the band and the padding."""
        all_leaves = [leaf for _, expr in supported_terms for leaf in find_leaves(expr)]
        leaf_models = [leaf_model for leaf in all_leaves if (leaf_model := self._get_leaf_model(leaf))]
        paddings = {
            (leaf_model.padding, leaf_model.padding.extents) for leaf_model in leaf_models if leaf_model.padding
        }
        if len(paddings) > 1 or len({id(leaf_model) for leaf_model in leaf_models if leaf_model.depends_on_size}) > 1:
            return None
        padding = next((padding for padding, _ in paddings), None)
        distances = np.array(
            sorted(
                {edge + step for leaf_model in leaf_models for edge in leaf_model.edges for step in (-1, 0, 1, 2)} | {0}
            )
        )
        padding_values = np.array(self._list_padding_values(padding, [expr for _, expr in supported_terms]))
        points = _EvaluationPoints(np.array([0, 2**40])[:, None, None], distances[:, None], padding_values)
        total = np.zeros((2, len(distances), len(padding_values)))
        with np.errstate(all="ignore"):
            for term, expr in supported_terms:
                values = self._evaluate_expr(expr, points, {})
                if term.keep_if is None:
                    total += values.astype(np.float64) * term.weight
                elif term.weight <= MASKING_FILL:
                    total = np.where(values == term.keep_if, total, min(term.weight, self.replacing_fill))
                else:
                    return None
        is_size_independent = np.array_equal(total[0], total[1], equal_nan=True)
        reduced = self._interpret_table(total[0], distances, padding_values, padding) if is_size_independent else None
        for source in filter(None, (leaf_model.query_mask for leaf_model in leaf_models)):
            key_padding = reduced and reduced[1]
            if (
                not key_padding
                or key_padding.source is not source
                or (key_padding.marker, key_padding.keep_marked) not in ((0, False), (1, True))
            ):
                return None
        return reduced

    def _list_padding_values(self, padding: KeyPadding | None, exprs: Sequence[Expr]) -> list[int]:
        """Return the relevant values of the padding tensor: 0 and 1, then those near the constants compared with it."""
        if padding is None or padding.key_axis is None or self.inference.get_dtype(padding.source) == BOOL:
            return [0, 1]
        compared = (x for expr in exprs for call in iter_calls(expr) if call.op in _COMPARISONS for x in call.operands)
        constants = {float(np.asarray(x)) for x in compared if isinstance(x, int | np.generic)} - {0}
        neighbors = sorted(int(n) + step for n in constants if abs(n) < 2**62 for step in (-1, 0, 1) if not 0 < n < 1)
        negative = [] if padding.source.is_graph_input() else [-1]
        return list(dict.fromkeys([0, 1, 2, *neighbors, *negative]))

    def _evaluate_expr(self, expr: Expr, points: _EvaluationPoints, cache: dict[Call, Array]) -> Array:
        if not isinstance(expr, Call):
            leaf_model = self._get_leaf_model(expr)
            assert leaf_model is not None
            return leaf_model.evaluate(points)
        if expr not in cache:
            operands = [self._evaluate_expr(operand, points, cache) for operand in expr.operands]
            cache[expr] = evaluate_call(expr.op, operands, expr.dtype)
        return cache[expr]

    def _interpret_table(
        self, total: Array, distances: Array, padding_values: Array, padding: KeyPadding | None
    ) -> tuple[Band, KeyPadding | None] | None:
        is_visible = (total == 0).any(axis=0) & (total <= 0).all(axis=0)
        if not is_visible.any():
            return None
        band_indices = np.flatnonzero(total[:, is_visible.argmax()] == 0)
        first, last = band_indices[0], band_indices[-1]
        inside_band, outside_band = total[first : last + 1], np.delete(total, slice(first, last + 1), axis=0)
        band = Band(int(-distances[first]) if first else None, int(distances[last]) if last + 1 < len(total) else None)
        # Arithmetic such as (1 - mask) * fill is valid only for 0 and 1, so the mask is assumed to be binary.
        is_valid = np.asarray((total <= 0).all(axis=0))
        is_binary = not is_valid.all()
        if not is_valid[:2].all() or (is_binary and not (padding and padding.source.is_graph_input())):
            return None
        if is_binary:
            is_valid, is_visible = (
                is_valid & np.isin(padding_values, (0, 1)),
                is_visible & np.isin(padding_values, (0, 1)),
            )
        if (inside_band[:, is_visible] != 0).any() or (outside_band[:, is_valid] > self.absorbing_fill).any():
            return None
        if padding is None:
            return band, None
        fills, masked_values = inside_band[:, is_valid & ~is_visible], padding_values[is_valid & ~is_visible]
        if not fills.size or (fills.max() > self.absorbing_fill and fills.min() != fills.max()):
            return None
        if len(masked_values) > 1 and is_visible.sum() > 1:
            return None
        marker, keep_marked = (
            (masked_values[0], False) if len(masked_values) == 1 else (padding_values[is_visible][0], True)
        )
        if self.inference.get_dtype(padding.source) == BOOL or padding.key_axis is None or is_binary:
            marker, keep_marked = 0, bool(is_visible[0])  # the canonical form of a binary mask
        return band, replace(
            padding, marker=int(marker), keep_marked=keep_marked, fill=float(fills.max()), assumes_binary=is_binary
        )

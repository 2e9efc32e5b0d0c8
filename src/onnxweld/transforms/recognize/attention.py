"""Recognizes attention, starting from its Softmax."""

import math
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxweld.algebra.dims import Dim, Shape, divide_exactly, multiply_dims
from onnxweld.algebra.layout import Layout, merge_factors
from onnxweld.analysis.inference import Inference
from onnxweld.analysis.views import View, trace_view
from onnxweld.graph.nodes import get_attribute, get_input, get_inputs, get_producer, get_sole_consumer
from onnxweld.graph.refusal import RefusalError
from onnxweld.transforms.recognize.mask import Mask, reduce_mask
from onnxweld.transforms.recognize.scores import MASKING_FILL, Scores, Term, read_scores, read_weighting

MIN_SCALE = 1e-30  # the kernels read a scale that rounds to 0 as "use the default"


@dataclass(frozen=True)
class Cache:
    """`present` is `past` followed by `new`."""

    past: ir.Value
    new: View
    present: ir.Value


@dataclass(frozen=True)
class Attention:
    """Queries, keys and values are [batch, heads, tokens, size], the last two with `kv_heads` heads."""

    softmax: ir.Node
    result: ir.Value  # the values' weighted sum, in the order [batch, heads, queries, size]
    transposed: bool  # the last two axes of `result` are swapped
    dtype: ir.DataType
    grid: Shape  # [batch, heads, queries, keys]
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    query: View
    key: View
    value: View
    caches: tuple[Cache, Cache] | None
    scale: float
    gain: Term | None
    softcap: float
    mask: Mask
    sinks: View | None  # [heads]
    clamps_scores: bool  # -inf is made finite
    zeroes_masked_rows: bool  # the result is 0 for a row whose scores are all -inf


def recognize_attention(softmax: ir.Node, inference: Inference) -> Attention:
    """Recognize the attention around `softmax`. Repeat while doing so proves or assumes new size equalities."""
    while True:
        generation = inference.shape_env.generation
        try:
            attention = _read_attention(softmax, inference)
            if inference.shape_env.generation == generation:
                return attention
        except RefusalError:
            if inference.shape_env.generation == generation:
                raise
        inference.clear_cache()


def _read_attention(softmax: ir.Node, inference: Inference) -> Attention:
    logits_shape = inference.get_shape(get_input(softmax))
    axis = get_attribute(softmax, "axis", -1 if inference.opset >= 13 else 1) % len(logits_shape)
    if axis != len(logits_shape) - 1:
        raise RefusalError(softmax, "a Softmax over the keys, on the last axis", f"axis {axis} of {len(logits_shape)}")
    scores = read_scores(get_input(softmax), inference)
    if scores.sinks:
        logits_shape = (*logits_shape[:-1], logits_shape[-1] - 1)
    if not get_sole_consumer(get_input(softmax)):
        raise RefusalError(get_input(softmax), "scores that only attention reads", "another consumer")
    if small_fill_term := next(
        (term for term in scores.terms if term.keep_if is not None and term.weight > MASKING_FILL), None
    ):
        raise RefusalError(
            small_fill_term.value, f"masked scores filled with {MASKING_FILL:g} or less", f"{small_fill_term.weight:g}"
        )
    weighting = read_weighting(softmax, scores, inference)

    query, key = (_trace_operand(scores.product, side, inference, include_scales=True) for side in (0, 1))
    query, key = (key.swap_last_axes(), query) if scores.transposed else (query, key.swap_last_axes())
    value = _trace_operand(weighting.product, int(not weighting.transposed), inference, include_scales=False)
    value = value.swap_last_axes() if weighting.transposed else value

    *leading, queries, head_size = query.shape
    keys, value_size = value.shape[-2:]
    if key.shape[-2] == 1 != keys:
        raise RefusalError(scores.product, "a key for each value", "one key for all values")
    inference.shape_env.require_equal(key.shape[-2], keys)
    heads = _count_heads(query, scores)
    batch = divide_exactly(multiply_dims(leading), heads)
    if batch is None or not isinstance(head_size, int) or not isinstance(value_size, int):
        raise RefusalError(scores.product, "heads of a fixed size", inference.describe_shape(get_input(scores.product)))
    # A mask or values whose batch axis is not proved equal to that of the queries may widen the batch.
    has_head_axis = all(stage[1:] == (heads, queries, keys) for stage in (*scores.stages, logits_shape))
    if not has_head_axis:
        inference.shape_env.assume_not_broadcast(batch, logits_shape[0])
    result = weighting.product.outputs[0]
    result_shape, rows = inference.get_shape(result), logits_shape[0] if has_head_axis else batch
    if multiply_dims(logits_shape) != rows * heads * queries * keys:
        raise RefusalError(
            softmax, "scores with a constant element count", inference.describe_shape(get_input(softmax))
        )
    result_has_head_axis = has_head_axis and result_shape[1:-2] == (heads,)
    grid = (result_shape[0] if result_has_head_axis else rows, heads, queries, keys)
    if multiply_dims(result_shape) != multiply_dims(grid[:3]) * value_size:
        raise RefusalError(weighting.product, "one result for each query", inference.describe_shape(result))

    def reshape_to_heads(view: View, rows: Dim) -> View:
        if has_head_axis and view.shape[1:-2] == (heads,):
            return view  # the lowering broadcasts its batch axis
        if multiply_dims(view.shape[:-2]) != rows * heads:
            raise RefusalError(view.source, "keys and values for each head", inference.describe_shape(view.source))
        return view.reshape([rows, heads, *view.shape[-2:]])

    query, key, value = reshape_to_heads(query, batch), reshape_to_heads(key, batch), reshape_to_heads(value, grid[0])

    dtype, scale = inference.get_dtype(get_input(scores.product)), scores.scale * query.scale * key.scale
    if not MIN_SCALE < abs(scale) < 1 / MIN_SCALE:
        raise RefusalError(scores.product, "a finite scale other than 0", f"{scale:g}")
    terms = tuple(
        replace(term, weight=-math.inf) if term.value is weighting.zeroed_where else term for term in scores.terms
    )
    mask = reduce_mask(terms, grid, dtype, inference)

    group_size = math.gcd(_count_head_repeats(key), _count_head_repeats(value))
    key, value = _remove_head_repeats(key, group_size), _remove_head_repeats(value, group_size)
    return Attention(
        softmax=softmax,
        result=result,
        transposed=weighting.transposed,
        dtype=dtype,
        grid=grid,
        heads=heads,
        kv_heads=heads // group_size,
        head_size=head_size,
        value_size=value_size,
        query=query,
        key=key,
        value=value,
        caches=_read_caches(key, value, grid, softmax, inference),
        scale=scale,
        gain=scores.gain,
        softcap=scores.softcap,
        mask=mask,
        sinks=_read_sinks(scores.sinks, grid, inference) if scores.sinks else None,
        clamps_scores=scores.clamped,
        zeroes_masked_rows=weighting.zeroed_where is not None or (weighting.zeroes_nan and not scores.clamped),
    )


def _trace_operand(matmul: ir.Node, operand_index: int, inference: Inference, *, include_scales: bool) -> View:
    """Return the input `operand_index` of `matmul`, expanded to the leading axes of the result."""
    value, leading_shape = get_input(matmul, operand_index), inference.get_shape(matmul.outputs[0])[:-2]
    if inference.get_rank(value) < 2:
        raise RefusalError(matmul, "a product of matrices", inference.describe_shape(value))
    view = trace_view(value, inference, include_scales=include_scales)
    # An axis that may be 1 or full is left for the lowering to broadcast.
    padded_shape = (1,) * (len(leading_shape) + 2 - len(view.shape)) + view.shape
    return view.expand(
        [
            *(full_size if size == 1 else size for size, full_size in zip(padded_shape, leading_shape, strict=False)),
            *padded_shape[-2:],
        ]
    )


def _read_sinks(column: ir.Value, grid: Shape, inference: Inference) -> View:
    sink_view = trace_view(column, inference)
    if expand := get_producer(sink_view.source, "Expand"):  # its sizes need not be known
        sink_view = trace_view(get_input(expand), inference)
    axes = ((), (), (), (), *sink_view.layout.axes)[-4:]
    are_other_axes_broadcast = all(factor.stride == 0 for axis in (0, 2, 3) for factor in axes[axis])
    if inference.get_shape(column)[1:2] != grid[1:2] or inference.get_rank(column) != 4 or not are_other_axes_broadcast:
        raise RefusalError(column, "one sink for each head", inference.describe_shape(sink_view.source))
    return replace(sink_view, layout=replace(sink_view.layout, axes=(axes[1],))).expand([grid[1]])


def _count_heads(query: View, scores: Scores) -> int:
    """Return the head count among the leading axes. Any divisor is correct; the model's head count is the fastest."""
    for shape in (query.shape, *(stage for stage in scores.stages if stage[-2] == query.shape[-2])):
        if len(shape) > 3:
            static_sizes = [size for size in shape[1:-2] if isinstance(size, int)]
            return math.prod(static_sizes) if len(static_sizes) == len(shape) - 3 else 1
    # The heads are folded into the batch. They are the factors that lie inside a token's row.
    *leading, tokens, _ = query.layout.axes
    heads = 1
    for factor in reversed([factor for axis in leading for factor in axis]):
        if not tokens or not isinstance(factor.size, int) or divide_exactly(tokens[-1].stride, factor.stride) is None:
            break
        heads *= factor.size
    return heads


def _count_head_repeats(view: View) -> int:
    """Return the number of adjacent heads of `view` that share their data."""
    factors = merge_factors(view.layout.axes[1])
    return factors[-1].size if factors and factors[-1].stride == 0 and isinstance(factors[-1].size, int) else 1


def _remove_head_repeats(view: View, group_size: int) -> View:
    batch, heads, *trailing_shape = view.shape
    assert isinstance(heads, int)
    axes = view.reshape([batch, heads // group_size, group_size, *trailing_shape]).layout.axes
    return replace(view, layout=replace(view.layout, axes=axes[:2] + axes[3:]))


def _read_caches(
    key: View, value: View, grid: Shape, softmax: ir.Node, inference: Inference
) -> tuple[Cache, Cache] | None:
    key_cache, value_cache = (_read_cache(view, softmax, inference) for view in (key, value))
    if (
        key_cache is None or value_cache is None or key.shape[1:] != value.shape[1:]
    ):  # no kernel extends heads of two sizes
        return None
    # Assume that the key and value caches have one shape, and that it determines the batch size.
    for key_size, value_size in zip(
        inference.get_shape(key_cache.past), inference.get_shape(value_cache.past), strict=True
    ):
        if not isinstance(key_size, int) and not isinstance(value_size, int):
            inference.shape_env.assume_equal(key_size, value_size)
    inference.shape_env.assume_not_broadcast(value.shape[0], grid[0])
    has_key_per_query = all(
        (cache.new.shape[0], cache.new.shape[2]) == (grid[0], grid[2]) for cache in (key_cache, value_cache)
    )
    return (key_cache, value_cache) if has_key_per_query else None


def _read_cache(view: View, softmax: ir.Node, inference: Inference) -> Cache | None:
    present = view.source
    concat = get_producer(present, "Concat")
    if (
        concat is None
        or concat.graph is not softmax.graph
        or view.layout != Layout.from_shape(inference.get_shape(present))
    ):
        return None
    if len(get_inputs(concat)) != 2 or get_attribute(concat, "axis") not in (2, -2):
        return None
    return Cache(get_input(concat), trace_view(get_input(concat, 1), inference), present)

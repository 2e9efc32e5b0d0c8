"""Builds small graphs, and compares them by running them. Shares no code with onnxweld's verifier.

graph = Graph()
hidden = graph.input("hidden", ["batch", 8])
result = optimize_and_compare(graph.model(graph.Relu(hidden * 1.0)), batch=3)
assert result.ops == {"Relu": 1}
"""

from collections import Counter
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

import onnxweld

EXPORTS = Path(__file__).with_name("exports")
SLICE_END = np.iinfo(np.int64).max
LOWEST = float(np.finfo(np.float32).min)
ort.set_default_logger_severity(4)


def get_onnx_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Value(str):
    """The name of a value. Arithmetic on it adds nodes to its graph."""

    __array_ufunc__ = None

    def __new__(cls, name, graph):
        value = super().__new__(cls, name)
        value.graph = graph
        return value

    def __neg__(self):
        return self.graph.Neg(self)

    def reshape(self, *shape):
        return self.graph.Reshape(self, self.graph.sizes(*shape))

    def expand(self, *shape):
        return self.graph.Expand(self, self.graph.sizes(*shape))

    def transpose(self, *order):
        return self.graph.Transpose(self, perm=order)

    def unsqueeze(self, *axes):
        return self.graph.Unsqueeze(self, axes=axes)

    def cast(self, dtype):
        return self.graph.Cast(self, to=get_onnx_type(dtype))

    def slice(self, axis, start, stop=SLICE_END, step=1):
        return self.graph.Slice(self, self.graph.sizes(start), self.graph.sizes(stop), [axis], [step])

    def size(self, axis):
        """Return the size of `axis` as a scalar value."""
        return self.graph.Gather(self.graph.Shape(self), axis)

    def mean(self, axis=-1, keepdims=1):
        return self.graph.ReduceMean(self, axes=[axis], keepdims=keepdims)


for _method, _op in {"add": "Add", "sub": "Sub", "mul": "Mul", "truediv": "Div", "matmul": "MatMul"}.items():
    setattr(Value, f"__{_method}__", lambda self, other, op=_op: self.graph.op(op, self, other))
    setattr(Value, f"__r{_method}__", lambda self, other, op=_op: self.graph.op(op, other, self))


class Graph:
    """`graph.Add(value, 1.0)` adds a node. Python floats become constants of `dtype`, and integers of int64."""

    def __init__(self, opset=18, dtype=np.float32, seed=0):
        self.opset, self.dtype, self.rng = opset, dtype, np.random.default_rng(seed)
        self.nodes, self.inputs, self.initializers, self.domains = [], [], [], set()
        self._serial = count()

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)
        return lambda *operands, **attributes: self.op(op, *operands, **attributes)

    def input(self, name, shape, dtype=None, default=None):
        self.inputs.append(helper.make_tensor_value_info(name, get_onnx_type(dtype or self.dtype), shape))
        if default is not None:
            self.initializers.append(numpy_helper.from_array(np.asarray(default, dtype or self.dtype), name))
        return Value(name, self)

    def constant(self, data):
        array = np.asarray(data)
        if array.dtype == np.float64 and not isinstance(data, np.ndarray | np.generic):
            array = array.astype(self.dtype)
        self.initializers.append(numpy_helper.from_array(array, f"c{next(self._serial)}"))
        return Value(self.initializers[-1].name, self)

    def weight(self, *shape):
        """Add a random constant. A matrix is scaled so that a MatMul with it preserves the input's magnitude."""
        return self.constant(
            (self.rng.normal(size=shape) / (shape[0] ** 0.5 if len(shape) == 2 else 1)).astype(self.dtype)
        )

    def sizes(self, *sizes):
        """Return an int64 vector of `sizes`, which are integers or scalar values."""
        if not any(isinstance(size, Value) for size in sizes):
            return self.constant(np.array(sizes, np.int64))
        return self.Concat(*(s.unsqueeze(0) if isinstance(s, Value) else [s] for s in sizes), axis=0)

    def op(self, op, *operands, outputs=None, domain="", **attributes):
        """Add a node with `outputs` outputs. An attribute that is an input in this opset, such as `axes`, is moved."""
        operands = list(operands)
        if not domain and onnx.defs.has(op):
            schema = onnx.defs.get_schema(op, self.opset)
            for slot, formal in enumerate(schema.inputs):
                if formal.name in attributes:
                    operands += [None] * (slot - len(operands)) + [list(attributes.pop(formal.name))]
        names = ["" if x is None else x if isinstance(x, str) else self.constant(x) for x in operands]
        results = [Value(f"v{next(self._serial)}", self) for _ in range(outputs or 1)]
        self.nodes.append(helper.make_node(op, names, results, f"{op}:{results[0]}", domain=domain, **attributes))
        self.domains.add(domain)
        return results if outputs else results[0]

    def body(self, build, *inputs):
        """Return the subgraph whose outputs `build` returns. Each of `inputs` is a shape and a type."""
        outer = self.nodes, self.inputs
        self.nodes, self.inputs = [], []
        results = build(*(self.input(f"i{next(self._serial)}", *declared) for declared in inputs))
        results = [self.Identity(value) for value in ([results] if isinstance(results, str) else results)]
        graph = helper.make_graph(self.nodes, "body", self.inputs, [onnx.ValueInfoProto(name=name) for name in results])
        self.nodes, self.inputs = outer
        return graph

    def model(self, *outputs, **named_outputs):
        """Return the model with `outputs`. Each of `named_outputs` is renamed to its keyword."""
        for name, value in named_outputs.items():
            self.nodes.append(helper.make_node("Identity", [value], [name]))
        declared = [onnx.ValueInfoProto(name=name) for name in (*outputs, *named_outputs)]
        graph = helper.make_graph(self.nodes, "graph", self.inputs, declared, self.initializers)
        imports = [helper.make_opsetid(domain, 1 if domain else self.opset) for domain in sorted({"", *self.domains})]
        model = helper.make_model(graph, opset_imports=imports, ir_version=10)
        for output, inferred in zip(model.graph.output, onnx.shape_inference.infer_shapes(model).graph.output):  # noqa: B905
            output.type.tensor_type.elem_type = inferred.type.tensor_type.elem_type or get_onnx_type(self.dtype)
        return model


# Running


def create_session(model, optimize=False):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def run_model(model, feed):
    return create_session(model).run(None, feed)


def make_random_feed(model, seed=0, **overrides):
    """Return random inputs. `overrides` has the sizes of named axes (3 by default) and any fixed arrays."""
    rng, feed = np.random.default_rng(seed), {}
    defaults = {tensor.name for tensor in model.graph.initializer}
    for value in model.graph.input:
        declared = value.type.tensor_type
        dtype = helper.tensor_dtype_to_np_dtype(declared.elem_type)
        shape = [d.dim_value if d.HasField("dim_value") else overrides.get(d.dim_param, 3) for d in declared.shape.dim]
        if value.name in overrides:
            feed[value.name] = np.asarray(overrides[value.name], dtype)
        elif value.name not in defaults:
            feed[value.name] = np.asarray(
                rng.normal(size=shape) if dtype.kind == "f" else rng.integers(2, size=shape), dtype
            )
    return feed


def count_ops(model):
    def iter_nodes(graph):
        for node in graph.node:
            yield node
            for attribute in node.attribute:
                yield from iter_nodes(attribute.g)

    return Counter(node.op_type for node in iter_nodes(model.graph))


def assert_close(expected, actual, name="output", where=None):
    """Assert agreement to 1e-4 of the largest magnitude (1e-2 in float16), at the index `where`."""
    assert (expected.dtype, expected.shape) == (actual.dtype, actual.shape), name
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, name)
        return
    assert np.isfinite(actual).all() or not np.isfinite(expected).all(), f"{name} is not finite"
    expected, actual = (expected, actual) if where is None else (expected[where], actual[where])
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    tolerance = {2: 1e-2, 4: 1e-4, 8: 1e-9}[expected.itemsize] * scale
    np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), 0, tolerance, err_msg=name)


def assert_equivalent(original, rewritten, feeds, where=lambda name, feed: None, levels=(False, True)):
    """Assert equal interfaces and outputs, with the runtime's optimizations off and on.

    `where` returns the index of the elements to compare in an output.
    """
    for field in ("input", "output"):
        assert list(getattr(original.graph, field)) == list(getattr(rewritten.graph, field))
    reference, candidates = create_session(original), [create_session(rewritten, optimize) for optimize in levels]
    for feed in feeds:
        expected_outputs = reference.run(None, feed)
        for candidate in candidates:
            for output, expected, actual in zip(
                original.graph.output, expected_outputs, candidate.run(None, feed), strict=True
            ):
                assert_close(expected, actual, output.name, where(output.name, feed))


@dataclass
class OptimizationResult:
    """An optimized model, its report and its operator counts."""

    model: onnx.ModelProto
    report: object
    ops: Counter


def optimize_and_compare(model, feeds=None, *, where=lambda name, feed: None, options=None, **overrides):
    """Optimize with the verifier off, so that it cannot hide a wrong rule, and assert that the result is equal.

    `feeds` defaults to one random feed with `overrides`.
    """
    result = onnxweld.optimize(model, verify=False, **(options or {}))
    assert not result.report.rejections, result.report.rejections
    assert_equivalent(model, result.model, feeds or [make_random_feed(model, **overrides)], where)
    return OptimizationResult(result.model, result.report, count_ops(result.model))


def assert_idempotent(model, **options):
    """Assert that optimizing the already optimized `model` changes nothing."""
    result = onnxweld.optimize(model, verify=False, **options)
    assert not result.report.rewrites, result.report.rewrites
    for field in ("node", "initializer", "input", "output"):
        assert list(getattr(result.model.graph, field)) == list(getattr(model.graph, field)), field


# Transformers. Hidden states are [batch, tokens, width], and heads are [batch, heads, tokens, size].

WIDTH, HEADS, VOCABULARY_SIZE, MAX_POSITIONS = 32, 4, 50, 64


def add_linear(graph, hidden, depth, width, bias=True):
    projected = hidden @ graph.weight(depth, width)
    return projected + graph.weight(width) if bias else projected


def add_layer_norm(graph, hidden, width=WIDTH):
    centered = hidden - hidden.mean()
    return centered / graph.Sqrt(graph.Pow(centered, 2.0).mean() + 1e-5) * graph.weight(width) + graph.weight(width)


def add_rms_norm(graph, hidden, width=WIDTH):
    return graph.weight(width) * (hidden * graph.Reciprocal(graph.Sqrt(graph.Pow(hidden, 2.0).mean() + 1e-6)))


def add_gelu(graph, hidden):
    return hidden * (graph.Erf(hidden / 2**0.5) + 1.0) * 0.5


def add_head_projection(graph, hidden, heads, size, depth=WIDTH, bias=True):
    return add_linear(graph, hidden, depth, heads * size, bias).reshape(0, 0, heads, size).transpose(0, 2, 1, 3)


def repeat_heads(tensor, heads, repeats, size):
    batch, tokens = tensor.size(0), tensor.size(2)
    return tensor.unsqueeze(2).expand(batch, heads, repeats, tokens, size).reshape(batch, heads * repeats, tokens, size)


def add_rotary_tables(graph, positions, size):
    """Return the cosines and sines, with shape [batch, 1, tokens, size]."""
    angles = positions.cast(graph.dtype).unsqueeze(2) * (100.0 ** -np.linspace(0, 1, size // 2)).astype(graph.dtype)
    angles = graph.Concat(angles, angles, axis=-1)
    return graph.Cos(angles).unsqueeze(1), graph.Sin(angles).unsqueeze(1)


def apply_rotary(graph, tensor, cos, sin, size):
    return tensor * cos + graph.Concat(-tensor.slice(3, size // 2), tensor.slice(3, 0, size // 2), axis=-1) * sin


def add_padding_bias(graph, mask):
    return (1.0 - mask.unsqueeze(1, 2).cast(graph.dtype)) * float(np.finfo(graph.dtype).min)


def add_causal_bias(graph, mask, queries, window=None):
    """Return the causal and padding bias for the last `queries` tokens of `mask`."""
    keys = mask.size(1)
    distance = graph.Range(keys - queries, keys, 1).unsqueeze(1) - graph.Range(0, keys, 1)
    is_visible = graph.Not(graph.Less(distance, 0))
    is_visible = graph.And(is_visible, graph.Less(distance, window)) if window else is_visible
    return graph.Where(graph.And(is_visible, mask.cast(bool).unsqueeze(1, 2)), 0.0, float(np.finfo(graph.dtype).min))


def add_attention(graph, query, key, value, scale, bias=None):
    """Compute attention on rank-4 heads, and return rank-3 hidden states."""
    scores = query @ key.transpose(0, 1, 3, 2) * scale
    return (
        (graph.Softmax(scores if bias is None else scores + bias, axis=-1) @ value)
        .transpose(0, 2, 1, 3)
        .reshape(0, 0, -1)
    )


def add_self_attention(graph, hidden, bias=None, heads=HEADS, size=WIDTH // HEADS):
    query, key, value = (add_head_projection(graph, hidden, heads, size) for _ in range(3))
    return add_linear(graph, add_attention(graph, query, key, value, size**-0.5, bias), heads * size, WIDTH)


def add_encoder_layers(graph, layers=2):
    """Add the inputs "input_ids" and "attention_mask", and return the last hidden states and the mask."""
    ids, mask = (graph.input(name, ["batch", "sequence"], np.int64) for name in ("input_ids", "attention_mask"))
    positions = graph.Range(0, ids.size(1), 1).unsqueeze(0)
    hidden = add_layer_norm(
        graph,
        graph.Gather(graph.weight(VOCABULARY_SIZE, WIDTH), ids)
        + graph.Gather(graph.weight(MAX_POSITIONS, WIDTH), positions),
    )
    bias = add_padding_bias(graph, mask)
    for _ in range(layers):
        hidden = add_layer_norm(graph, add_self_attention(graph, hidden, bias) + hidden)
        hidden = add_layer_norm(
            graph,
            add_linear(graph, add_gelu(graph, add_linear(graph, hidden, WIDTH, 2 * WIDTH)), 2 * WIDTH, WIDTH) + hidden,
        )
    return hidden, mask


def build_encoder(layers=2, **graph_options):
    graph = Graph(**graph_options)
    return graph.model(last_hidden_state=add_encoder_layers(graph, layers)[0])


def build_decoder(
    layers=2, heads=HEADS, kv_heads=2, size=16, window=None, width=WIDTH, graph_class=Graph, **graph_options
):
    """Build a decoder with rotary embedding and a KV cache, with Optimum's input and output names."""
    builder = graph_class(**graph_options)
    ids = builder.input("input_ids", ["batch", "sequence"], np.int64)
    mask = builder.input("attention_mask", ["batch", "total"], np.int64)
    tables = add_rotary_tables(builder, builder.input("position_ids", ["batch", "sequence"], np.int64), size)
    hidden, bias, presents = (
        builder.Gather(builder.weight(VOCABULARY_SIZE, width), ids),
        add_causal_bias(builder, mask, ids.size(1), window),
        {},
    )
    for layer in range(layers):
        normed = add_rms_norm(builder, hidden, width)
        query, key, value = (
            add_head_projection(builder, normed, head_count, size, width, bias=False)
            for head_count in (heads, kv_heads, kv_heads)
        )
        repeated = []
        for part, new in (("key", apply_rotary(builder, key, *tables, size)), ("value", value)):
            past = builder.input(f"past_key_values.{layer}.{part}", ["batch", kv_heads, "past", size])
            present = presents[f"present.{layer}.{part}"] = builder.Concat(past, new, axis=2)
            repeated.append(repeat_heads(present, kv_heads, heads // kv_heads, size))
        context = add_attention(builder, apply_rotary(builder, query, *tables, size), *repeated, size**-0.5, bias)
        hidden = hidden + add_linear(builder, context, heads * size, width, bias=False)
        normed = add_rms_norm(builder, hidden, width)
        gate, up = (add_linear(builder, normed, width, 2 * width, bias=False) for _ in range(2))
        hidden = hidden + add_linear(builder, gate * builder.Sigmoid(gate) * up, 2 * width, width, bias=False)
    return builder.model(
        logits=add_linear(builder, add_rms_norm(builder, hidden, width), width, VOCABULARY_SIZE, bias=False), **presents
    )


def make_padding_mask(batch, width, padding, rng):
    """Return a mask whose first row is full and no row empty. `padding` is "none", "left", "right" or "holes"."""
    mask = np.ones((batch, width), np.int64)
    for row in mask[1:] if padding != "none" and width > 1 else ():
        row[rng.integers(1, width) :] = 0
        row[:] = {"left": row[::-1].copy(), "right": row, "holes": rng.permutation(row)}[padding]
    return mask


def make_token_feed(model, batch=3, tokens=7, past=0, padding="right", seed=0):
    """Return inputs for a model with the input names of `build_encoder` or `build_decoder`."""
    rng, overrides = np.random.default_rng(seed), {}
    mask = make_padding_mask(batch, past + tokens, padding, rng)
    for value in model.graph.input:
        if value.name.startswith("past"):
            _, heads, _, size = (dim.dim_value for dim in value.type.tensor_type.shape.dim)
            overrides[value.name] = rng.normal(size=(batch, heads, past, size))
    overrides |= {
        "input_ids": rng.integers(VOCABULARY_SIZE, size=(batch, tokens)),
        "token_type_ids": rng.integers(2, size=(batch, tokens)),
        "attention_mask": mask,
        "position_ids": np.maximum(mask.cumsum(1) - 1, 0)[:, past:],
    }
    return make_random_feed(model, seed, batch=batch, **overrides)


def make_token_feeds(model):
    """Return one feed per kind of padding; with a cache, also decode steps and multi-token chunks."""
    has_cache = any(value.name.startswith("past") for value in model.graph.input)
    shapes = [(1, 1, 0, "none"), (3, 13, 0, "right"), (2, 12, 0, "left"), (3, 9, 0, "holes")]
    shapes += [(3, 1, 11, "left"), (2, 5, 9, "holes"), (1, 4, 3, "none")] if has_cache else []
    return [make_token_feed(model, *shape, seed=seed) for seed, shape in enumerate(shapes)]


def select_unpadded_tokens(name, feed):
    """Return the index of the unpadded tokens in output `name`. Padded tokens may be fully masked."""
    is_unpadded = feed["attention_mask"] != 0
    if name.startswith("present"):
        rows, tokens = np.nonzero(is_unpadded)
        return rows, slice(None), tokens
    return is_unpadded[:, -feed["input_ids"].shape[1] :]


def build_long_encoder(mask="padding", before=9, after=9, layers=2):
    """Build an encoder without a position embedding, which accepts any sequence length."""
    graph = Graph()
    ids, attention_mask = (
        graph.input(name, ["batch", "sequence"], np.int64) for name in ("input_ids", "attention_mask")
    )
    hidden, positions = graph.Gather(graph.weight(VOCABULARY_SIZE, WIDTH), ids), graph.Range(0, ids.size(1), 1)
    distance, bias = positions - positions.unsqueeze(1), add_padding_bias(graph, attention_mask)
    if mask == "band":
        in_band = graph.And(graph.LessOrEqual(distance, after), graph.GreaterOrEqual(distance, -before))
        bias = graph.Where(graph.And(in_band, attention_mask.cast(bool).unsqueeze(1, 2)), 0.0, LOWEST)
    elif mask == "bias":
        bias = graph.Gather(graph.weight(HEADS, 17), graph.Clip(distance, -8, 8) + 8, axis=1).unsqueeze(0) + bias
    for _ in range(layers):
        if mask == "causal":
            query, key, value = (add_head_projection(graph, hidden, heads, 8) for heads in (4, 2, 2))
            repeated = (repeat_heads(tensor, 2, 2, 8) for tensor in (key, value))
            hidden = add_layer_norm(
                graph,
                hidden
                + add_linear(
                    graph,
                    add_attention(graph, query, *repeated, 0.3, add_causal_bias(graph, attention_mask, ids.size(1))),
                    WIDTH,
                    WIDTH,
                ),
            )
        else:
            hidden = add_layer_norm(graph, hidden + add_self_attention(graph, hidden, bias))
    return graph.model(last_hidden_state=hidden)

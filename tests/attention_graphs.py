"""A generator of attention layers in many idioms. `Layer.from_seed(seed)` draws a random combination."""

import random
from dataclasses import dataclass, fields

import numpy as np
from graphs import Graph, make_padding_mask, optimize_and_compare, repeat_heads

WIDTH, TABLE_SIZE = 12, 24
CHOICES = {  # the first value is the default; repeating a value raises its probability
    "opset": [18, 11, 12, 13, 14, 17, 21, 23, 24],
    "dtype": [np.float32] * 7 + [np.float16],
    "axis_names": ["shared", "shared", "absent", "distinct", "conflicting", "static"],
    "heads": [(4, 4), (4, 2), (4, 1), (1, 1), (8, 8), (3, 3)],
    "head_size": [8, 4, 16],
    "key_source": ["self", "self", "cache", "cache", "cross", "stacked cache", "transposed cache"],
    "packing": ["separate", "separate", "gemm", "split", "stacked", "interleaved"],
    "product_form": ["matmul", "matmul", "folded", "einsum", "transposed", "broadcast"],
    "grouping": ["repeat", "repeat", "tile"],
    "scaling": ["scores", "queries", "both", "divide", "after mask", "none", "negative", "per head"],
    "rotary": ["none", "none", "none", "halves", "interleaved", "pairs", "partial", "table", "unpaired"],
    "band": ["none", "none", "causal", "causal", "window", "two-sided", "lookahead", "top left", "chunks"],
    "band_source": ["ranges", "trilu", "table", "uint8 table", "mask width"],
    "padding": ["none", "arithmetic", "where", "equal", "float", "full"],
    "masking": ["add", "fill", "merged", "subtract"],
    "fill": ["lowest", "lowest", -np.inf, -1e9, -1e4, -3.0],
    "bias": ["none", "none", "none", "table", "input", "slopes"],
    "softcap": [0.0] * 5 + [1.5],
    "softmax_guard": ["none", "none", "nan", "subtract max", "clamp", "cast"],
    "near_miss": ["none"] * 12 + ["axis", "probabilities", "scores", "dropout", "tanh after max", "zero scale"],
    "positions": ["input", "range"],
}


@dataclass(frozen=True)
class Layer:
    """The parameters of a generated attention layer. `CHOICES` lists the values of each field."""

    seed: int = 0
    opset: int = 18
    dtype: type = np.float32
    axis_names: str = "shared"  # how the dynamic axes are named
    heads: tuple = (4, 4)  # the query head count and the KV head count
    head_size: int = 8
    key_source: str = "self"
    packing: str = "separate"
    product_form: str = "matmul"
    grouping: str = "repeat"
    scaling: str = "scores"
    rotary: str = "none"
    band: str = "none"
    band_source: str = "ranges"
    padding: str = "none"
    masking: str = "add"
    fill: object = "lowest"
    bias: str = "none"
    softcap: float = 0.0
    softmax_guard: str = "none"
    positions: str = "input"
    near_miss: str = "none"  # a modification that no kernel supports

    @staticmethod
    def from_seed(seed):
        rng = random.Random(seed)
        return Layer(seed, **{name: rng.choice(options) for name, options in CHOICES.items()})

    def __repr__(self):
        overrides = (f"{f.name}={getattr(self, f.name)!r}" for f in fields(self) if getattr(self, f.name) != f.default)
        return f"Layer({', '.join(overrides)})"

    @property
    def has_cache(self):
        return self.key_source.endswith("cache")

    @property
    def must_fuse(self):
        """Whether fusion is required, which excludes what no kernel expresses and the known misses."""
        has_mask = self.band != "none" or self.padding != "none"
        small_fill = self.fill == -3.0 or (
            self.scaling == "after mask" and (self.fill == -1e4 or self.dtype == np.float16)
        )
        if self.product_form == "folded" and self.axis_names in ("absent", "distinct"):
            return False  # the head count is then a quotient of sizes that are not known to be equal
        if self.rotary != "none" and self.positions == "input" and self.key_source != "cross":
            # The positions may be broadcast, and sizes that were computed from that are not inferred again.
            is_folded_under_bias = self.product_form == "folded" and self.has_cache and self.bias == "input"
            if is_folded_under_bias or (self.rotary == "unpaired" and self.band != "none"):
                return False
        return (
            self.near_miss == "none" and not self.softcap and not (has_mask and self.masking == "fill" and small_fill)
        )

    def build_model(self):
        return _LayerBuilder(self).model

    def make_feeds(self):
        """Return feeds that vary the batch size, the query count, the cache or memory length, and the padding."""
        cases = [(2, 5, 3, "right"), (2, 5, 3, "left"), (2, 5, 3, "holes")]
        if self.axis_names != "static":
            cases += [(1, 1, 0, "none"), (3, 1, 9, "left"), (3, 9, 0, "holes"), (4, 8, 4, "left")]
        return [self._make_feed(*case) for case in cases]

    def _make_feed(self, batch, queries, context_length, padding):
        rng = np.random.default_rng([self.seed, batch, queries])
        keys = {"self": queries, "cross": context_length + 1}.get(self.key_source, context_length + queries)
        mask, past = (
            make_padding_mask(batch, keys, padding, rng),
            (batch, self.heads[1], context_length, self.head_size),
        )
        float_shapes = {
            "x": (batch, queries, WIDTH),
            "memory": (batch, keys, WIDTH),
            "past_key": past,
            "past_value": past,
            "past": (2, *past),
            "bias": (1, self.heads[0], queries, keys),
        }
        return {name: rng.normal(size=shape).astype(self.dtype) for name, shape in float_shapes.items()} | {
            "positions": rng.integers(TABLE_SIZE, size=(batch, queries)),
            "mask": mask,
            "float_mask": mask.astype(self.dtype),
            "full_mask": mask[:, None] * rng.integers(2, size=(batch, queries, keys)),
        }


class _LayerBuilder:
    """Builds the model of a `Layer`. Its output "y" is zero for a fully masked query."""

    def __init__(self, layer):
        self.layer, self.rng, self.outputs = layer, random.Random(layer.seed), {}
        graph = self.graph = Graph(layer.opset, layer.dtype, layer.seed)
        lowest = float(np.finfo(layer.dtype).min)
        self.fill = (
            lowest if layer.fill == "lowest" else layer.fill if np.isinf(layer.fill) else max(layer.fill, lowest)
        )
        x = self.add_input("x", ["batch", "queries", WIDTH])
        self.batch, self.queries = x.size(0), x.size(1)
        query, key, value = self.project_heads(x)
        if layer.rotary != "none" and layer.key_source != "cross":
            query, key = self.apply_rotary(query, key)
        key, value = self.extend_cache(key, value)
        self.keys = key.size(2)
        self.is_visible = graph.constant(True)
        scores = self.mask_scores(self.compute_scores(query, key))
        y = self.weight_values(self.apply_softmax(scores), value).reshape(0, 0, -1)
        has_unmasked_key = graph.ReduceMax(self.is_visible.cast(np.float32).expand(1, 1, 1, 1), axes=[1, 3], keepdims=0)
        self.model = graph.model(y=graph.Where(has_unmasked_key.cast(bool).unsqueeze(2), y, 0.0), **self.outputs)

    def add_input(self, name, axes, dtype=None):
        layer = self.layer
        static_sizes = {"batch": 2, "queries": 5, "past": 3, "keys": {"self": 5, "cross": 4}.get(layer.key_source, 8)}

        def get_axis_name(axis):
            if isinstance(axis, int):
                return axis
            return {
                "shared": "queries" if (axis, layer.key_source) == ("keys", "self") else axis,
                "absent": None,
                "distinct": f"{name}_{axis}",
                "conflicting": axis if axis in ("batch", "past") or layer.key_source == "cross" else "sequence",
                "static": static_sizes[axis],
            }[layer.axis_names]

        return self.graph.input(name, [get_axis_name(axis) for axis in axes], dtype)

    def emit_commuted(self, op, a, b):
        return self.graph.op(op, *self.rng.sample([a, b], 2))

    def emit_linear(self, x, width):
        graph = self.graph
        if self.layer.packing == "gemm":
            flat = graph.Gemm(x.reshape(-1, WIDTH), graph.weight(width, WIDTH) * 0.5, graph.weight(width), transB=1)
            return flat.reshape(x.size(0), x.size(1), width)
        return self.emit_commuted("Add", x @ graph.weight(WIDTH, width), graph.weight(width))

    def project_heads(self, x):
        graph, layer, size = self.graph, self.layer, self.layer.head_size
        counts = [*layer.heads, layer.heads[1]]
        packing = "separate" if layer.key_source == "cross" else layer.packing
        if packing in ("stacked", "interleaved") and len(set(counts)) == 1:
            packed = self.emit_linear(x, 3 * counts[0] * size)
            if packing == "stacked":
                packed = packed.reshape(0, 0, 3, counts[0], size).transpose(2, 0, 3, 1, 4)
                return [graph.Gather(packed, index) for index in (0, 1, -1)]
            packed = packed.reshape(0, 0, counts[0], 3 * size).transpose(0, 2, 1, 3)
            return [packed.slice(3, index * size, (index + 1) * size) for index in range(3)]
        if packing in ("separate", "gemm"):
            memory = self.add_input("memory", ["batch", "keys", WIDTH]) if layer.key_source == "cross" else x
            parts = [self.emit_linear(source, n * size) for source, n in zip((x, memory, memory), counts, strict=True)]
        else:
            parts = graph.Split(
                self.emit_linear(x, sum(counts) * size), axis=2, split=[n * size for n in counts], outputs=3
            )
        return [
            part.reshape(*self.rng.choice([(0, 0, n), (self.batch, -1, n), (0, part.size(1), -1)]), size).transpose(
                0, 2, 1, 3
            )
            for part, n in zip(parts, counts, strict=True)
        ]

    def apply_rotary(self, *operands):
        graph, form, size = self.graph, self.layer.rotary, self.layer.head_size
        width = size // 2 if form == "partial" else size
        if self.layer.positions == "input":
            positions = self.add_input("positions", ["batch", "queries"], np.int64)
        else:
            positions = graph.Range(2, self.queries + 2, 1).unsqueeze(0)
        frequencies = 10.0 ** -np.linspace(0, 1, width // 2)
        frequencies_by_form = {
            "interleaved": np.repeat(frequencies, 2),
            "pairs": frequencies,
            "unpaired": np.repeat(frequencies, 2),
        }
        frequencies = frequencies_by_form.get(form, np.tile(frequencies, 2)).astype(graph.dtype)
        if form == "table":
            angles = np.arange(TABLE_SIZE, dtype=graph.dtype)[:, None] * frequencies
            cos, sin = (graph.Gather(f(angles), positions).unsqueeze(1) for f in (np.cos, np.sin))
        else:
            angles = positions.cast(graph.dtype).unsqueeze(2) * frequencies
            cos, sin = (f(angles).unsqueeze(1) for f in (graph.Cos, graph.Sin))

        def interleave_lanes(even, odd):
            return graph.Concat(even.unsqueeze(4), odd.unsqueeze(4), axis=4).reshape(0, 0, 0, -1)

        def rotate_lanes(x):
            if form == "pairs":
                a, b = (graph.Gather(x.reshape(0, 0, 0, -1, 2), index, axis=4) for index in (0, 1))
                return interleave_lanes(a * cos - b * sin, self.emit_commuted("Add", b * cos, a * sin))
            if form == "interleaved":
                swapped = interleave_lanes(-x.slice(3, 1, step=2), x.slice(3, 0, step=2))
            else:
                swapped = graph.Concat(-x.slice(3, width // 2), x.slice(3, 0, width // 2), axis=-1)
            return self.emit_commuted("Add", self.emit_commuted("Mul", x, cos), self.emit_commuted("Mul", swapped, sin))

        if form == "partial":
            return [graph.Concat(rotate_lanes(x.slice(3, 0, width)), x.slice(3, width), axis=3) for x in operands]
        return [rotate_lanes(x) for x in operands]

    def extend_cache(self, key, value):
        graph, layer = self.graph, self.layer
        if not layer.has_cache:
            return key, value
        axes = ["batch", layer.heads[1], "past", layer.head_size]
        if layer.key_source == "stacked cache":
            past = self.add_input("past", [2, *axes])
            key, value = (
                graph.Concat(graph.Gather(past, index), new, axis=-2) for index, new in enumerate((key, value))
            )
            self.outputs["present"] = graph.Concat(key.unsqueeze(0), value.unsqueeze(0), axis=0)
            return key, value
        past_key, past_value = self.add_input("past_key", axes), self.add_input("past_value", axes)
        if layer.key_source == "transposed cache":
            key = graph.Concat(past_key.transpose(0, 1, 3, 2), key.transpose(0, 1, 3, 2), axis=3).transpose(0, 1, 3, 2)
        else:
            key = graph.Concat(past_key, key, axis=2)
        self.outputs |= {"present_key": key, "present_value": (value := graph.Concat(past_value, value, axis=2))}
        return key, value

    def repeat_kv_heads(self, x):
        (heads, kv_head_count), layer = self.layer.heads, self.layer
        if heads == kv_head_count or (kv_head_count == 1 and layer.product_form == "broadcast"):
            return x
        if layer.grouping == "tile":
            return self.graph.Tile(x, [1, heads // kv_head_count, 1, 1])
        return repeat_heads(x, kv_head_count, heads // kv_head_count, layer.head_size)

    def fold_heads(self, x):
        return x.reshape(self.batch * self.layer.heads[0], x.size(2), x.size(3))

    def compute_scores(self, query, key):
        graph, layer, key = self.graph, self.layer, self.repeat_kv_heads(key)
        scale = 0.0 if layer.near_miss == "zero scale" else layer.head_size**-0.5
        if layer.scaling == "both":
            query, key = self.emit_commuted("Mul", query, scale**0.5), key * scale**0.5
        elif layer.scaling == "queries" or not scale:
            query = query * scale
        if layer.product_form == "folded":
            scores = (self.fold_heads(query) @ self.fold_heads(key).transpose(0, 2, 1)).reshape(
                self.batch, -1, self.queries, self.keys
            )
        elif layer.product_form == "einsum" and graph.opset > 11:
            scores = graph.Einsum(query.transpose(0, 2, 1, 3), key, equation="bqnh,bnkh->bnqk")
        elif layer.product_form == "transposed":
            scores = (key @ query.transpose(0, 1, 3, 2)).transpose(0, 1, 3, 2)
        else:
            scores = query @ key.transpose(0, 1, 3, 2)
        if layer.scaling == "per head":
            return self.emit_commuted("Mul", scores, graph.weight(layer.heads[0], 1, 1))
        if layer.scaling in ("scores", "negative"):
            return self.emit_commuted("Mul", scores, 0.3 if layer.scaling == "scores" else -0.3)
        return scores / 2.5 if layer.scaling == "divide" else scores

    def emit_band_mask(self, mask):
        """Emit a boolean mask that is true where a query attends to a key."""
        graph, layer, keys = self.graph, self.layer, self.keys
        before, after = {"window": (2, 0), "two-sided": (2, 1), "lookahead": (None, 1)}.get(layer.band, (None, 0))
        keys = mask.size(-1) if layer.band_source == "mask width" and mask else keys
        start = graph.constant(0) if layer.band == "top left" or layer.key_source == "cross" else keys - self.queries
        stop = start + self.queries
        if layer.band_source.endswith("table"):
            row, column = np.indices((TABLE_SIZE, TABLE_SIZE))
            table = (column <= row + after) & (column >= row - (before or TABLE_SIZE))
            table &= (row // 3 == column // 3) | (layer.band != "chunks")
            table = graph.constant(table[None, None].astype(np.uint8 if layer.band_source == "uint8 table" else bool))
            return table.slice(2, start, stop).slice(3, 0, keys).cast(bool)
        if layer.band_source == "trilu" and graph.opset >= 14:
            ones = graph.Trilu(graph.constant(1).expand(self.queries, keys), start + after, upper=0)
            return (ones if before is None else graph.Trilu(ones, start - before)).cast(bool)
        row, column = graph.Range(start, stop, 1).unsqueeze(1), graph.Range(0, keys, 1)
        is_visible = graph.Not(graph.Greater(column, row + after))
        if layer.band == "chunks":
            return graph.And(is_visible, graph.Equal(row / 3, column / 3))
        return (
            is_visible
            if before is None
            else self.emit_commuted("And", is_visible, graph.Less(row - column, before + 1))
        )

    def mask_scores(self, scores):
        graph, layer, fill = self.graph, self.layer, self.fill
        if layer.near_miss == "tanh after max":
            scores = graph.Tanh(scores - graph.ReduceMax(scores, axes=[-1]))
        if layer.softcap:
            scores = graph.Tanh(scores / layer.softcap) * layer.softcap
        if layer.bias == "table":
            scores = scores + graph.weight(layer.heads[0], TABLE_SIZE, TABLE_SIZE).slice(1, 0, self.queries).slice(
                2, 0, self.keys
            )
        elif layer.bias == "input":
            scores = self.emit_commuted("Add", scores, self.add_input("bias", [1, layer.heads[0], "queries", "keys"]))
        elif layer.bias == "slopes":
            scores = scores + graph.Range(0, self.keys, 1).cast(graph.dtype) * (
                graph.weight(layer.heads[0], 1, 1) * 0.1
            )
        mask, conditions = None, []
        if layer.padding == "full":
            conditions.append(
                self.add_input("full_mask", ["batch", "queries", "keys"], np.int64).unsqueeze(1).cast(bool)
            )
        elif layer.padding != "none":
            name, dtype = ("float_mask", None) if layer.padding == "float" else ("mask", np.int64)
            mask = self.add_input(name, ["batch", "keys"], dtype).unsqueeze(1, 2)
            conditions.append(graph.Not(graph.Equal(mask, 0)) if layer.padding == "equal" else mask.cast(bool))
        conditions += [self.emit_band_mask(mask)] if layer.band != "none" else []
        for condition in conditions:
            self.is_visible = graph.And(self.is_visible, condition)
        for is_visible in (
            [self.is_visible]
            if layer.masking == "merged" and conditions
            else self.rng.sample(conditions, len(conditions))
        ):
            if layer.masking == "fill":
                scores = (
                    graph.Where(is_visible, scores, fill)
                    if self.rng.random() < 0.5
                    else graph.Where(graph.Not(is_visible), fill, scores)
                )
            elif layer.masking == "subtract":
                scores = scores - graph.Where(is_visible, 0.0, -fill)
            elif layer.padding in ("arithmetic", "float") and np.isfinite(fill):
                ones = mask if mask and is_visible is conditions[0] else is_visible
                scores = self.emit_commuted("Add", scores, (1.0 - ones.cast(graph.dtype)) * fill)
            else:
                scores = self.emit_commuted("Add", scores, graph.Where(is_visible, 0.0, fill))
        return scores * 0.4 if layer.scaling == "after mask" else scores

    def apply_softmax(self, scores):
        graph, layer = self.graph, self.layer
        if layer.near_miss == "scores":
            self.outputs["scores"] = scores
        if layer.softmax_guard == "subtract max":
            scores = scores - graph.ReduceMax(scores, axes=[3])
        elif layer.softmax_guard == "clamp":
            scores = graph.Max(scores, float(np.finfo(graph.dtype).min))
        axis = 2 if layer.near_miss == "axis" else self.rng.choice([-1, 3])
        weights = graph.Softmax(scores.cast(np.float32) if layer.softmax_guard == "cast" else scores, axis=axis).cast(
            graph.dtype
        )
        if layer.softmax_guard == "nan":
            weights = graph.Where(graph.IsNaN(weights), 0.0, weights)
        if layer.near_miss == "probabilities":
            self.outputs["probabilities"] = weights
        return weights * graph.weight(TABLE_SIZE).slice(0, 0, self.keys) if layer.near_miss == "dropout" else weights

    def weight_values(self, weights, value):
        """Emit the weighted values as [batch, queries, heads, size]."""
        layer, value = self.layer, self.repeat_kv_heads(value)
        if layer.product_form == "einsum" and self.graph.opset > 11:
            return self.graph.Einsum(value, weights, equation="...nkh,...nqk->...qnh")
        if layer.product_form == "folded":
            folded = self.fold_heads(weights) @ self.fold_heads(value)
            return folded.reshape(-1, layer.heads[0], self.queries, layer.head_size).transpose(0, 2, 1, 3)
        if layer.product_form == "transposed":
            return (value.transpose(0, 1, 3, 2) @ weights.transpose(0, 1, 3, 2)).transpose(0, 3, 1, 2)
        return (weights @ value).transpose(0, 2, 1, 3)


def optimize_and_compare_layer(layer, **options):
    model = layer.build_model()
    feeds = [{value.name: feed[value.name] for value in model.graph.input} for feed in layer.make_feeds()]
    return optimize_and_compare(model, feeds, options=options)

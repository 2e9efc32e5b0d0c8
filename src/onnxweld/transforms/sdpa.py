"""The target-neutral attention operator, which is in the graph from recognition until kernel selection.

Pruning and quantization work on this operator, so neither depends on a kernel.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxweld.algebra.dims import Shape
from onnxweld.analysis.inference import Inference
from onnxweld.analysis.views import HEADS_FIRST, View
from onnxweld.graph.nodes import F32, get_attribute
from onnxweld.ops import SDPA, get_definition_by_name, get_operands
from onnxweld.rewrite.builder import Builder
from onnxweld.transforms.recognize.mask import Band

ALL_KEYS = Band()
CAUSAL = Band(after=0)


@dataclass(frozen=True, kw_only=True)
class Sdpa:
    """Softmax(softcap(scale * query @ key.T) + masks) @ value for each head.

    The result is [batch, queries, heads * value_size].
    """

    query: ir.Value  # [batch, queries, heads * head_size]
    key: ir.Value  # [batch, new keys, kv_heads * head_size]
    value: ir.Value  # [batch, new keys, kv_heads * value_size]
    key_mask: ir.Value | None = None  # boolean [batch, keys]; where it is false, `fill` is added
    attention_bias: ir.Value | None = None  # of rank 4, and broadcast to the grid
    past_key: ir.Value | None = None  # [batch, kv_heads, cached, head_size]; the presents are two more results
    past_value: ir.Value | None = None
    right_padded_mask: ir.Value | None = None  # the input behind `key_mask`, under `--padding right`

    head_sink: ir.Value | None = None  # [heads]: one more logit in each softmax, which has no value

    # The source graph computes `where(source_gate, scores, 0) + source_bias`. The operands above are equivalent
    # except for fully masked queries. These two are set only between lifting and the rule `finalize_masks`.
    source_bias: ir.Value | None = None
    source_gate: ir.Value | None = None

    origin: str  # the name of the Softmax or the kernel that it was lifted from
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    scale: float
    softcap: float = 0.0
    band: Band = ALL_KEYS
    fill: float = -np.inf
    one_key_per_query: bool = False  # there are as many new keys as queries
    zeroes_masked_rows: bool = False  # the result of a query is 0 if the band and -inf mask all of its keys
    may_mask_queries: bool = False  # a query may be fully masked in a row that has real tokens
    bias_may_mask_keys: bool = False  # `attention_bias` may be large enough to mask a key
    replacement_fill: float = -np.inf  # the largest value that the source graph substitutes for masked scores
    softmax_dtype: ir.DataType = F32
    has_short_rows: bool = False  # a hint for the choice of kernel

    # Derived from the operands.
    dtype: ir.DataType
    grid: Shape  # [batch, heads, queries, keys]

    @property
    def has_cache(self) -> bool:
        return self.past_key is not None

    @property
    def pasts(self) -> dict[str, ir.Value | None]:
        return {"past_key": self.past_key, "past_value": self.past_value}

    @property
    def qkv(self) -> tuple[ir.Value, ir.Value, ir.Value]:
        return self.query, self.key, self.value

    @property
    def is_causal(self) -> bool:
        """Whether the mask is causal. A single query aligns with the last key, so it needs no causal mask."""
        return self.band.is_causal or (self.grid[2] == 1 and self.band.after is None)

    @property
    def is_position_independent(self) -> bool:
        """Whether the mask of a query is independent of its position."""
        return self.band == Band() and self.attention_bias is None

    def emit(self, builder: Builder) -> Sequence[ir.Value]:
        operand_values = {name: getattr(self, name) for name in get_definition_by_name(SDPA).operands}
        settings = {name: getattr(self, name) for name in _SETTINGS}
        settings = {name: int(value) if isinstance(value, int) else value for name, value in settings.items()}
        if self.attention_bias and builder.inference.shape_env.is_equal(
            builder.inference.get_shape(self.attention_bias)[3], self.grid[3]
        ):
            settings["bias_spans_keys"] = 1  # preserves the equal key counts of layers that share the bias
        outputs = 3 if self.has_cache else 1
        return builder.emit_kernel(
            SDPA, operand_values, outputs, before=self.band.before, after=self.band.after, **settings
        )

    @staticmethod
    def from_node(node: ir.Node, inference: Inference) -> Sdpa:
        operand_values, settings = get_operands(node), {name: get_attribute(node, name) for name in _SETTINGS}
        batch, queries, _ = inference.get_shape(operand_values["query"])
        keys = inference.get_shape(operand_values["key"])[1] + (
            inference.get_shape(operand_values["past_key"])[2] if "past_key" in operand_values else 0
        )
        field_values: dict[str, Any] = (
            operand_values | settings | {"softmax_dtype": ir.DataType(settings["softmax_dtype"])}
        )
        return Sdpa(
            **field_values,
            band=Band(get_attribute(node, "before"), get_attribute(node, "after")),
            dtype=inference.get_dtype(operand_values["query"]),
            grid=(batch, settings["heads"], queries, keys),
        )


_SETTINGS = [
    f.name for f in fields(Sdpa) if f.name not in (*get_definition_by_name(SDPA).operands, "band", "dtype", "grid")
]


def split_heads(x: ir.Value, heads: int, builder: Builder) -> ir.Value:
    """Convert `x` from [batch, tokens, heads * size] to [batch, heads, tokens, size]."""
    batch, tokens, _ = builder.inference.get_shape(x)
    return builder.transpose(
        builder.reshape(x, [batch, tokens, heads, builder.inference.get_static_size(x, 2) // heads]), HEADS_FIRST
    )


def merge_heads(view: View) -> View:
    """Convert `view` from [batch, heads, tokens, size] to [batch, tokens, heads * size]."""
    batch, heads, tokens, size = view.shape
    return view.transpose(*HEADS_FIRST).reshape([batch, tokens, heads * size])


def repeat_heads(view: View, heads: int) -> View:
    """Repeat each KV head of `view` for the query heads of its group, to a total of `heads`."""
    batch, kv_heads, *trailing_shape = view.shape
    assert isinstance(kv_heads, int)
    repeated = view.reshape([batch, kv_heads, 1, *trailing_shape]).expand(
        [batch, kv_heads, heads // kv_heads, *trailing_shape]
    )
    return repeated.reshape([batch, heads, *trailing_shape])

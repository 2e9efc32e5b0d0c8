"""Makes a model for CUDA runnable on the CPU, by defining its only operator without a CPU kernel as a function."""

import onnx

_PACKED_ATTENTION = "PackedMultiHeadAttention"
_DOMAIN = "onnxweld"
_MIN_IR_VERSION_FOR_FUNCTIONS = 8
# Follows the schema: scatter the tokens into a padded batch, attend within each row's length, and repack them.
_PACKED_ATTENTION_FUNCTION = """
<domain: "onnxweld", opset_import: ["" : %d, "com.microsoft" : 1]>
PackedMultiHeadAttention <num_heads, scale> (query, key, value, bias, token_offset, starts) => (context) {
    zero = Constant <value_ints = [0]> ()
    one = Constant <value_ints = [1]> ()
    last = Constant <value_ints = [-1]> ()
    end = Constant <value_ints = [9223372036854775807]> ()
    query_shape = Shape (query)
    count = Slice (query_shape, zero, one)
    cells = Reshape (token_offset, last)
    cell_count = Shape (cells)
    sorted, tokens = TopK <largest = 0> (cells, cell_count)
    last_token = Sub (count, one)
    real_tokens = Min (tokens, last_token)
    grid_shape = Shape (token_offset)
    grid = Reshape (real_tokens, grid_shape)
    q = Gather (query, grid)
    k = Gather (key, grid)
    v = Gather (value, grid)
    row_starts = Slice (starts, zero, last)
    row_ends = Slice (starts, one, end)
    lengths = Sub (row_ends, row_starts)
    padded = com.microsoft.MultiHeadAttention
        <num_heads: int = @num_heads, scale: float = @scale, mask_filter_value = -1.0e30> (q, k, v, bias, lengths)
    rows = Flatten <axis = 2> (padded)
    real_cells = Slice (cells, zero, count)
    context = Gather (rows, real_cells)
}
"""


def define_cuda_operators(model: onnx.ModelProto) -> None:
    """Replace each PackedMultiHeadAttention in `model` by a call to an equivalent function, in place."""
    nodes = [node for node in model.graph.node if (node.domain, node.op_type) == ("com.microsoft", _PACKED_ATTENTION)]
    if not nodes:
        return
    for node in nodes:
        node.domain = _DOMAIN
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    model.functions.append(onnx.parser.parse_function(_PACKED_ATTENTION_FUNCTION % opset))
    model.opset_import.append(onnx.helper.make_opsetid(_DOMAIN, 1))
    model.ir_version = max(model.ir_version, _MIN_IR_VERSION_FOR_FUNCTIONS)

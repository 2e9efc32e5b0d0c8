import numpy as np
import pytest
from graphs import (
    WIDTH,
    Graph,
    add_linear,
    add_rms_norm,
    add_self_attention,
    assert_idempotent,
    make_random_feed,
    optimize_and_compare,
)
from onnx import TensorProto
from shape_checks import assert_inference_matches_runtime


def read_chunks(graph, x, positions, split=None, **attributes):
    sequence = graph.SplitToSequence(x, split, **attributes)
    return [graph.SequenceAt(sequence, position) for position in positions]


def edit_sequence(graph, x):
    sequence = graph.SequenceInsert(graph.SequenceEmpty(dtype=TensorProto.FLOAT), x)
    sequence = graph.SequenceInsert(graph.SequenceInsert(sequence, graph.Sin(x), 0), graph.Cos(x), -1)
    sequence = graph.SequenceErase(graph.SequenceInsert(graph.SequenceErase(sequence, 0), -x, 1))
    return [graph.ConcatFromSequence(sequence, axis=1), graph.SequenceAt(sequence, 0), graph.SequenceLength(sequence)]


# The input has shape [batch, tokens, 8].
STATIC_READS = {
    "equal chunks": lambda graph, x: read_chunks(graph, x, [0, 1], 4, axis=-1),
    "short last chunk": lambda graph, x: read_chunks(graph, x, [-1, 1], np.int32(3), axis=2),
    "size vector": lambda graph, x: read_chunks(graph, x, [2, -3, 1], [1, 0, 7], axis=2),
    "size vector ignores keepdims": lambda graph, x: read_chunks(graph, x, [0], [1, 7], axis=2, keepdims=0),
    "unbind": lambda graph, x: read_chunks(graph, x, [3, -1], axis=2, keepdims=0),
    "unbind with scalar split": lambda graph, x: read_chunks(graph, x, [3], 1, axis=2, keepdims=0),
    "unbind on dynamic axis": lambda graph, x: read_chunks(graph, x, [1, -1], axis=1, keepdims=0),
    "chunks of dynamic axis": lambda graph, x: read_chunks(graph, x, [0, 1, -1, -2], 2, axis=1),
    "dynamic chunk size": lambda graph, x: read_chunks(graph, x, [0, 1], (x.size(1) + 1) / 2, axis=1),
    "dynamic length": lambda graph, x: [graph.SequenceLength(graph.SplitToSequence(x, 2, axis=1))],
    "construct": lambda graph, x: [graph.SequenceAt(graph.SequenceConstruct(x, graph.Sin(x)), -1)],
    "stack": lambda graph, x: [graph.ConcatFromSequence(graph.SequenceConstruct(x, graph.Sin(x)), axis=-1, new_axis=1)],
    "concatenated chunks": lambda graph, x: [graph.ConcatFromSequence(graph.SplitToSequence(x, 4, axis=2), axis=1)],
    "insert and erase": edit_sequence,
}
DYNAMIC_READS = {
    "dynamic position": lambda graph, x: read_chunks(graph, x, [graph.Mod(x.size(1), 3)], 3, axis=2),
    "dynamic chunk count": lambda graph, x: [graph.ConcatFromSequence(graph.SplitToSequence(x, axis=1), axis=2)],
}


def build_model(build_outputs, opset=18):
    graph = Graph(opset)
    model = graph.model(*map(graph.Neg, build_outputs(graph, graph.input("x", ["batch", "tokens", 8]))))
    return model, [make_random_feed(model, tokens=token_count) for token_count in (3, 4, 8)]


def has_sequence_ops(op_counts):
    return any("Sequence" in op_type for op_type in op_counts)


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("name", STATIC_READS)
def test_static_sequence_reads_become_tensor_operators(name, opset):
    model, feeds = build_model(STATIC_READS[name], opset)
    assert_inference_matches_runtime(model, feeds)
    result = optimize_and_compare(model, feeds)
    assert not has_sequence_ops(result.ops)
    assert_idempotent(result.model)


def test_dynamic_size_vector_becomes_split_operand():
    model, feeds = build_model(lambda graph, x: read_chunks(graph, x, [0, 1], graph.sizes(1, x.size(1) - 1), axis=1))
    assert assert_inference_matches_runtime(model, feeds) == 1
    result = optimize_and_compare(model, feeds)
    assert result.ops["Split"] == 1 and not has_sequence_ops(result.ops)


@pytest.mark.parametrize("name", DYNAMIC_READS)
def test_dynamic_sequence_reads_are_not_rewritten(name):
    model, feeds = build_model(DYNAMIC_READS[name])
    assert_inference_matches_runtime(model, feeds)
    assert optimize_and_compare(model, feeds).ops["SplitToSequence"] == 1


def test_out_of_range_position_is_not_rewritten():
    graph = Graph()
    x, flag = graph.input("x", [4]), graph.input("flag", [], bool)
    failing_branch = graph.body(lambda: read_chunks(graph, x, [2], 2))
    model = graph.model(graph.If(flag, then_branch=failing_branch, else_branch=graph.body(lambda: -x)))
    assert optimize_and_compare(model, flag=False).ops["SequenceAt"] == 1


@pytest.mark.parametrize("disabled_rules", [[], ["split"]])
def test_layers_after_split_to_sequence_are_fused(disabled_rules):
    graph = Graph()
    x = graph.input("x", ["batch", "tokens", WIDTH])
    gate, up = read_chunks(graph, add_linear(graph, x, WIDTH, 2 * WIDTH), [0, 1], WIDTH, axis=-1)
    result = optimize_and_compare(
        graph.model(add_self_attention(graph, add_rms_norm(graph, gate * up))), options={"disable": disabled_rules}
    )
    assert not {"Softmax", "ReduceMean"} & set(result.ops)
    assert has_sequence_ops(result.ops) == bool(disabled_rules)

"""Inlines the taken branch of an If with a constant condition."""

import onnx_ir as ir

from onnxweld.graph.nodes import get_attribute, get_input, get_scalar, iter_subgraphs
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.rule import Patch, rule


@rule("constant-folding", "If")
def inline_constant_branch(node: ir.Node, builder: Builder) -> Patch | None:
    condition = get_scalar(get_input(node))
    if condition is None:
        return None
    branch: ir.Graph = get_attribute(node, "then_branch" if condition else "else_branch")
    # The patch may be rejected, so the branch is cloned rather than moved. Nested branches are inlined first.
    if branch.initializers or any(True for inner_node in branch for _ in iter_subgraphs(inner_node)):
        return None
    branch_copy = branch.clone(allow_outer_scope_values=True)
    results = list(branch_copy.outputs)
    branch_copy.outputs.clear()
    for inner_node in list(branch_copy):
        branch_copy.remove(inner_node)
        inner_node.name = builder.make_unique_name(inner_node.op_type)
        for value in inner_node.outputs:
            value.name = builder.make_unique_name(inner_node.op_type)
        builder.insert_node(inner_node)
    return Patch(dict(zip(node.outputs, results, strict=True)))

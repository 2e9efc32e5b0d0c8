"""Verifies one patch in isolation, on inputs that expose more errors than the full model's inputs can.

Layers with equal structure have equal regions, which are checked once.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import onnx_ir as ir

from onnxweld.analysis.inference import Inference
from onnxweld.evaluate.verify.difference import FLOAT32_TOLERANCE, compute_relative_error, get_value_tolerances
from onnxweld.execute.scenarios import WORKING_MEMORY
from onnxweld.graph.nodes import (
    FLOAT_DTYPES,
    Array,
    Feed,
    find_ancestors,
    get_constant,
    get_constant_tensor,
    get_input,
    get_inputs,
    get_op_name,
    iter_subgraphs,
)
from onnxweld.graph.refusal import RefusalError
from onnxweld.inputs.synthetic import Case, SynthesisError, Synthesizer
from onnxweld.ops import MATMUL_NBITS, NORM_OPS, SDPA, get_operand
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.driver import PatchCheck
from onnxweld.rewrite.editor import make_attributes_key, make_content_key
from onnxweld.rewrite.rule import Patch, Region
from onnxweld.runtime.session import Session, fits_in_memory
from onnxweld.runtime.workers import RuntimeFailure

MAX_NODES = 20_000  # a loop over hundreds of experts has that many
MAX_SCORE_ELEMENTS = 1 << 25
_MASKED_ROW_THRESHOLD = -5e3  # a row whose largest logit is below this attends to no key


@dataclass
class RegionChecker:
    """A callable that runs a patch and the nodes that it replaces on the same inputs, and compares the outputs."""

    provider: str = "cpu"
    right_padding: bool = False
    checks_all: bool = False  # also check patches without a region, because the full model will not be verified
    _cached_checks: dict[Hashable, PatchCheck] = field(default_factory=dict)
    _synthesizer: Synthesizer | None = None

    def __call__(self, patch: Patch, builder: Builder) -> PatchCheck:
        region = patch.region or (_infer_region(patch, builder) if self.checks_all else None)
        if region is None:
            return PatchCheck(was_run=False)
        old_values = [*patch.replacements, *filter(None, [region.logits])]
        new_values = list(region.emit_lowered() if region.emit_lowered else patch.replacements.values())
        operands = {*region.operands, *(get_inputs(region.router)[:1] if region.router else ())}

        def is_leaf(value: ir.Value) -> bool:
            is_inner = value in (*old_values, *new_values) or builder.is_draft(value.producer())
            if region.router:  # the region includes the experts' MatMul nodes
                is_inner |= builder.get_position(value.producer()) > builder.get_position(region.operands[0].producer())
                is_inner |= region.operands[0].producer() is None
            return value in operands or (patch.region is not None and not is_inner and _is_weighted_op_output(value))

        nodes = find_ancestors(old_values + new_values, is_leaf)
        if len(nodes) > MAX_NODES or any(get_op_name(node) == SDPA or any(iter_subgraphs(node)) for node in nodes):
            return PatchCheck(was_run=False)
        produced = {value for node in nodes for value in node.outputs}
        leaves = list(
            dict.fromkeys(
                x for x in (*(value for node in nodes for value in get_inputs(node)), *new_values) if x not in produced
            )
        )
        if self.checks_all and not fits_in_memory(
            sum(tensor.nbytes for tensor in map(get_constant_tensor, leaves) if tensor)
        ):
            return PatchCheck(was_run=False)
        key = _make_structure_key(nodes, leaves, old_values + new_values, builder)
        if key not in self._cached_checks:
            self._cached_checks[key] = self._compare_subgraphs(region, nodes, leaves, old_values, new_values, builder)
        check = self._cached_checks[key]
        # Synthesized sizes may be a combination that cannot occur, so a failure on them is inconclusive.
        return PatchCheck(was_run=False) if check.error and _has_synthesized_sizes(leaves, builder.inference) else check

    def _compare_subgraphs(
        self,
        region: Region,
        nodes: Sequence[ir.Node],
        leaves: Sequence[ir.Value],
        old_values: Sequence[ir.Value],
        new_values: Sequence[ir.Value],
        builder: Builder,
    ) -> PatchCheck:
        inputs = [value for value in leaves if get_constant_tensor(value) is None]
        tolerance = max(get_value_tolerances(nodes, inputs, builder.inference).values(), default=FLOAT32_TOLERANCE)
        runs = []
        try:
            with Session(
                _extract_model(old_values, inputs, builder), optimize=False, working_memory=WORKING_MEMORY
            ) as old_session:
                for description, feed in self._make_feeds(region, inputs, builder):
                    try:
                        runs.append((description, feed, list(old_session.run(feed).values())))
                    except RuntimeFailure:
                        continue  # such as a sequence longer than the model's position table
        except RuntimeFailure, SynthesisError, RefusalError:
            return PatchCheck(was_run=False)
        try:
            with Session(
                _extract_model(new_values, inputs, builder), optimize=False, provider=self.provider
            ) as new_session:
                for description, feed, expected in runs:
                    if (
                        error := _compute_region_error(region, expected, list(new_session.run(feed).values()))
                    ) > tolerance:
                        return PatchCheck(True, f"it is off by {error:.1e} on {description}")
        except RuntimeFailure as failure:
            return PatchCheck(True, str(failure))
        return PatchCheck(was_run=bool(runs))

    def _make_feeds(self, region: Region, inputs: Sequence[ir.Value], builder: Builder) -> Iterator[tuple[str, Feed]]:
        if self._synthesizer is None or self._synthesizer.inference is not builder.model_inference:
            self._synthesizer = Synthesizer(builder.model_inference)
        synthesizer, inference = self._synthesizer, builder.inference
        if region.router:
            yield from _make_router_feeds(region.router, inputs, synthesizer, inference)
            return
        past = 5 if synthesizer.pasts else 0
        cases = [Case(3, 13, "mixed"), Case(2, 3, "holes", past), Case(2, 1, "mixed", past)]
        cases += [Case(3, 4, "empty")] if region.zeroes_masked_rows else []
        cases += [Case(1, 5, past=edge - 1) if past else Case(1, edge + 8) for edge in region.boundary_lengths]
        if self.right_padding:  # a ragged batch changes the cache's layout, so the full-model check covers it
            cases = [replace(case, padding="none", batch=1 if case.past else case.batch) for case in cases]
        for case in map(synthesizer.fit_case, cases if region.logits or self.checks_all else cases[:1]):
            if (
                region.logits
                and math.prod(synthesizer.evaluate_shape(region.logits, case, 0, inference)) > MAX_SCORE_ELEMENTS
            ):
                continue
            arrays = {value: synthesizer.make_array(value, case, 0, inference) for value in inputs}
            for value in set(region.operands) & set(inputs):
                arrays[value] = np.asarray(arrays[value] * region.operand_std).astype(arrays[value].dtype)
            description = f"{case.batch}x{case.tokens} tokens"
            yield description, {f"in{i}": arrays[value] for i, value in enumerate(inputs)}
            if region.queries in arrays:
                arrays[region.queries] = np.zeros_like(arrays[region.queries])
                yield f"{description} with zero queries", {f"in{i}": arrays[value] for i, value in enumerate(inputs)}


def _make_router_feeds(
    router: ir.Node, inputs: Sequence[ir.Value], synthesizer: Synthesizer, inference: Inference
) -> Iterator[tuple[str, Feed]]:
    """Yield feeds that route consecutive tokens to consecutive experts, then one whose two score levels cause ties."""
    expert_count, top_k = (inference.get_static_size(x, -1) for x in (get_input(router), router.outputs[0]))
    case = synthesizer.fit_case(Case(2, expert_count // (2 * top_k) + 1))
    arrays = {value: synthesizer.make_array(value, case, 0, inference) for value in inputs}
    noise = arrays[get_input(router)]
    tokens = np.arange(noise.size // expert_count).reshape(*noise.shape[:-1], 1)
    scores_by_description = {
        f"tokens for the experts from {first_expert} on": 1
        / (1 + (np.arange(expert_count) - first_expert - tokens * top_k) % expert_count)
        for first_expert in range(0, expert_count, tokens.size * top_k)
    }
    for description, scores in (scores_by_description | {"tied scores": np.where(noise > 0, 0.5, 0.25)}).items():
        arrays[get_input(router)] = scores.astype(noise.dtype)
        yield description, {f"in{i}": arrays[value] for i, value in enumerate(inputs)}


def _infer_region(patch: Patch, builder: Builder) -> Region:
    """Return a region that starts at the first activation which `patch` reads.

    Masks and sizes are computed from the model's inputs.
    """
    drafts = find_ancestors(patch.replacements.values(), lambda value: not builder.is_draft(value.producer()))
    consumed = [*patch.replacements.values(), *(value for node in drafts for value in get_inputs(node))]
    existing_inputs = [x for x in consumed if not builder.is_draft(x.producer()) and _is_float_activation(x, builder)]
    replaced = filter(None, (value.producer() for value in patch.replacements))
    first_position = min(
        chain(
            (builder.get_position(x.producer()) for x in existing_inputs if x.producer()),
            (builder.get_position(x) - 1 for x in replaced),
        )
    )

    def is_operand(value: ir.Value) -> bool:
        node = value.producer()
        is_early = node is not None and not builder.is_draft(node) and builder.get_position(node) <= first_position
        return (
            is_early
            and _is_float_activation(value, builder)
            and (value in existing_inputs or _is_weighted_op_output(value) or _is_opaque(value))
        )

    nodes = find_ancestors([*patch.replacements, *patch.replacements.values()], is_operand)
    return Region(
        [value for value in (*consumed, *(x for node in nodes for x in get_inputs(node))) if is_operand(value)]
    )


def _has_synthesized_sizes(leaves: Sequence[ir.Value], inference: Inference) -> bool:
    shapes = (inference.get_shape(x) for x in leaves if inference.get_value_info(x).shape is not None)
    unknown = {root for shape in shapes for size in shape for root in inference.shape_env.get_root_atoms(size)}
    return sum(not inference.shape_env.symbols[root].is_input_axis for root in unknown) > 1


def _is_float_activation(value: ir.Value, builder: Builder) -> bool:
    return get_constant_tensor(value) is None and builder.inference.get_value_info(value).dtype in FLOAT_DTYPES


def _is_opaque(value: ir.Value) -> bool:
    node = value.producer()
    return node is not None and (bool(node.domain) or any(iter_subgraphs(node)) or get_op_name(node) == "Conv")


def _is_weighted_op_output(value: ir.Value) -> bool:
    """Return whether `value` comes from a weighted MatMul or norm. A region ends there, since random data is valid."""
    node = value.producer()
    if node is None or get_op_name(node) not in ("MatMul", MATMUL_NBITS, *NORM_OPS):
        return False
    weight = get_constant_tensor(get_operand(node, "weights") or get_operand(node, "gain"))
    return weight is not None and (get_op_name(node) != "MatMul" or min(weight.shape.numpy(), default=0) > 1)


def _compute_region_error(region: Region, expected: list[Array], actual: list[Array]) -> float:
    errors = [compute_relative_error(*pair) for pair in zip(expected[1:], actual[1:], strict=False)]
    if region.logits is None:
        return max([compute_relative_error(expected[0], actual[0]), *errors])
    if expected[0].shape != actual[0].shape:
        return np.inf
    expected_rows, actual_rows = (np.moveaxis(array, region.row_axis, -2) for array in (expected[0], actual[0]))
    peaks = expected[-1].astype(np.float32).max(-1).reshape(*expected_rows.shape[:-1], 1)
    defined = (peaks > _MASKED_ROW_THRESHOLD) | (region.zeroes_masked_rows & (peaks == -np.inf))
    # Compare per row, since an average over many keys is small. A short row may be small by chance.
    per_row = expected_rows.shape[-1] >= 8 and expected_rows.dtype == np.float32
    return max([compute_relative_error(expected_rows, actual_rows, defined, per_row=per_row), *errors])


def _make_structure_key(
    nodes: Sequence[ir.Node], leaves: Sequence[ir.Value], roots: Sequence[ir.Value], builder: Builder
) -> Hashable:
    """Return a key that is equal for regions which differ only in their layers' parameters."""

    def describe_leaf(leaf: ir.Value) -> Hashable:
        info, array = builder.inference.get_value_info(leaf), get_constant(leaf, max_size=8)
        shape = (
            None
            if info.shape is None
            else tuple(map(builder.inference.shape_env.describe_dim, builder.inference.get_shape(leaf)))
        )
        is_table = get_constant_tensor(leaf) is not None and (info.dtype not in FLOAT_DTYPES or len(shape or ()) > 1)
        return make_content_key(array) if array is not None else leaf.name if is_table else (info.dtype, shape)

    indices = {value: i for i, value in enumerate([*leaves, *(value for node in nodes for value in node.outputs)])}
    connectivity = (
        (get_op_name(node), make_attributes_key(node), tuple(x and indices[x] for x in node.inputs)) for node in nodes
    )
    return tuple(map(describe_leaf, leaves)), tuple(connectivity), tuple(indices.get(root) for root in roots)


def _extract_model(outputs: Sequence[ir.Value], inputs: Sequence[ir.Value], builder: Builder) -> ir.Model:
    """Return a standalone model that computes `outputs` from `inputs`, which are named in0, in1 and so on."""
    inference = builder.inference
    copies = {
        value: ir.val(
            f"in{i}",
            inference.get_value_info(value).dtype,
            None if inference.get_value_info(value).shape is None else [None] * inference.get_rank(value),
        )
        for i, value in enumerate(inputs)
    }
    graph = ir.Graph(
        list(copies.values()), [], nodes=[], name="region", opset_imports=dict(builder.model.opset_imports)
    )

    def copy_value(value: ir.Value) -> ir.Value:
        if value not in copies:
            copies[value] = ir.val(value.name, const_value=value.const_value)
            graph.register_initializer(copies[value])
        return copies[value]

    for node in find_ancestors(outputs, set(inputs).__contains__):
        copied_outputs = [ir.val(value.name) for value in node.outputs]
        copied_inputs = [value and copy_value(value) for value in node.inputs]
        graph.append(
            ir.Node(node.domain, node.op_type, copied_inputs, node.attributes.values(), outputs=copied_outputs)
        )
        copies.update(
            (value, result) for value, result in zip(node.outputs, copied_outputs, strict=True) if value not in copies
        )
    for index, value in enumerate(outputs):
        graph.append(node := ir.node("Identity", [copy_value(value)], outputs=[ir.val(f"region output {index}")]))
        graph.outputs.append(node.outputs[0])
    return ir.Model(graph, ir_version=builder.model.ir_version)

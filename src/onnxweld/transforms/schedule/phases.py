"""The ordered phases of the graph rewrite.

    RECOGNITION -> SPECIALIZATION -> int8 or int4, if requested -> LOWERING -> fp16, if requested

Between "lift attention" and "select attention kernels", each attention is one SDPA node.
"""

from onnxweld.rewrite.driver import Driver
from onnxweld.rewrite.events import collect_assumptions
from onnxweld.transforms import canonicalize, guards
from onnxweld.transforms.canonicalize import declarations, movement, prepare
from onnxweld.transforms.convolution import affine, instance_norm, rows, transposed
from onnxweld.transforms.decompose import kernels, standard_attention, weights
from onnxweld.transforms.legalize import norms, operators
from onnxweld.transforms.lift.attention import canonicalize_attention, lift_attention
from onnxweld.transforms.lift.finalize import finalize_masks
from onnxweld.transforms.lift.kernels import lift_multi_head
from onnxweld.transforms.lift.multiplicative_mask import convert_multiplicative_mask
from onnxweld.transforms.lower import (
    activation,
    attention,
    biases,
    capture,
    experts,
    long_inputs,
    norm,
    projections,
    rope,
    static_cache,
)
from onnxweld.transforms.lower.multi_head import MASK_FORM_RULE
from onnxweld.transforms.lower.windows import WINDOWS_RULE
from onnxweld.transforms.prune import rules as pruning
from onnxweld.transforms.schedule import opsets
from onnxweld.transforms.schedule.phase import (
    Phase,
    make_fixpoint_phase,
    make_graph_phase,
    make_step_phase,
    make_sweep_phase,
)

_CLEAN_UP = (*canonicalize.RULES, norm.move_norm_before_transpose)


def _guard_assumptions(driver: Driver) -> None:
    guards.guard_assumptions(collect_assumptions(driver.events), driver.builder)


def _check_capturable(driver: Driver) -> None:
    if driver.builder.spec.target.graph_capture and driver.max_rewrites is None:  # bisection stops at partial results
        capture.check_capturable(driver.builder)


RECOGNITION = (
    make_step_phase("share constants", prepare.deduplicate_constants),
    make_step_phase("raise the opset to the target's", operators.require_supported_opset),
    make_fixpoint_phase("decompose unsupported operators", *operators.RULES),
    make_fixpoint_phase("fold constants for an older opset", *_CLEAN_UP).with_condition(operators.needs_older_opset),
    make_step_phase("lower the opset to the target's", operators.finish_legalizing),
    make_sweep_phase(
        "decompose kernels that block other rewrites",
        kernels.decompose_slow_skip_norm,
        *weights.WEIGHT_EXPOSING_RULES,
    ),
    make_fixpoint_phase("canonicalize", *_CLEAN_UP, standard_attention.decompose_standard_attention),
    make_sweep_phase(
        "fuse norms and activations", norm.fuse_norm, norm.preserve_fp64_epsilon, activation.fuse_activation
    ),
    make_sweep_phase("fuse instance norms", instance_norm.fuse_instance_norm),
    make_sweep_phase("fuse rotary embedding", rope.fuse_rope, backwards=True),
    make_fixpoint_phase("clean up", *_CLEAN_UP),
    make_sweep_phase("fuse experts", experts.fuse_experts, backwards=True),
    make_step_phase("raise the opset for softcaps", opsets.raise_opset_for_softcaps),
    make_sweep_phase("write into fixed caches in place", static_cache.scatter_in_place),
    make_sweep_phase("convert multiplicative masks", convert_multiplicative_mask),
    make_sweep_phase("lift attention", lift_attention, canonicalize_attention, lift_multi_head),
    make_sweep_phase("finalize masks", finalize_masks),
    make_sweep_phase("fuse rotary embedding with the sizes inferred from attention", rope.fuse_rope, backwards=True),
    make_fixpoint_phase("clean up", *_CLEAN_UP),
)
SPECIALIZATION = (
    make_sweep_phase(
        "arrange projections",
        projections.pack_projections,
        projections.split_projections,
        projections.pack_gated_projections,
    ),
    make_sweep_phase("convert transposed convolutions to MatMul", transposed.convert_conv_transpose_to_matmul),
    make_sweep_phase(
        "expose weights", projections.drop_key_bias, weights.decompose_gemm, affine.fold_affine
    ).with_condition(lambda builder: builder.spec.precision.quantizes_weights),
    make_step_phase("raise the opset for quantizing", opsets.raise_opset_for_quantization),
    make_step_phase("raise the opset for convolutions", opsets.raise_opset_for_convolutions),
    make_step_phase("raise the opset for skipping padding", opsets.raise_opset_for_skip_padding),
    make_fixpoint_phase("slice tokens first", pruning.slice_tokens_first).with_condition(
        lambda builder: builder.spec.interface.speculate
    ),
    make_graph_phase("drop unread positions", pruning.drop_unread_positions),
    make_graph_phase("skip padding", pruning.skip_padding),
)
LOWERING = (
    make_step_phase("share constants", prepare.deduplicate_small_constants),
    make_sweep_phase("fuse biases into integer MatMul", biases.fuse_matmul_bias),
    make_sweep_phase("convolve in rows", rows.convolve_in_rows, backwards=True),
    make_sweep_phase(
        "add branches for long sequences",
        long_inputs.add_blocked_attention_branch,
        long_inputs.add_unmasked_attention_branch,
    ),
    make_sweep_phase("select attention kernels", *attention.RULES),
    make_sweep_phase("normalize heads in place", norm.normalize_heads_in_place),
    make_sweep_phase(
        "fuse sums into norms and activations",
        norm.fuse_embedding,
        norm.fuse_skip_norm,
        activation.fuse_activation_bias,
    ),
    make_step_phase("raise the opset for norms", opsets.raise_opset_for_norms),
    make_fixpoint_phase(
        "clean up",
        *_CLEAN_UP,
        movement.merge_selections_into_split,
        capture.remove_matmul_expand,
        capture.count_tokens_on_device,
    ),
    make_sweep_phase("make norms valid ONNX", norms.legalize_norm),
    make_sweep_phase("guard right padding", guards.guard_right_padding),
    Phase("guard assumptions", _guard_assumptions),
    make_step_phase("declare shapes", declarations.drop_stale_annotations),
    Phase("check that no neutral operator remains", attention.check_fully_lowered),
    Phase("check for graph capture", _check_capturable),
)


def list_rule_names() -> list[str]:
    """Return the rule names that `--disable` accepts."""
    rules = (rule for phase in (*RECOGNITION, *SPECIALIZATION, *LOWERING) for rule in phase.rules)
    return [
        *dict.fromkeys(rule.name for rule in rules if not rule.is_required or rule.name == MASK_FORM_RULE),
        WINDOWS_RULE,
    ]

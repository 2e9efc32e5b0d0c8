"""Canonicalization rules, which reduce the number of equivalent forms that the recognizers must match."""

from onnxweld.transforms.canonicalize import (
    constants,
    contractions,
    control_flow,
    movement,
    reductions,
    redundancy,
    sequences,
)
from onnxweld.transforms.canonicalize import idioms as spellings

RULES = (
    constants.fold_shape_arithmetic,
    constants.transpose_shared_weight,
    constants.fold_constants,
    redundancy.drop_no_op,
    redundancy.drop_empty_concat_inputs,
    redundancy.simplify_casts,
    sequences.inline_sequence_element,
    sequences.convert_sequence_concat,
    sequences.fold_sequence_length,
    movement.collapse_movement,
    movement.cancel_transposes_around,
    movement.fold_reshape_target,
    movement.concatenate_before_transposing,
    reductions.convert_to_reduce_mean,
    reductions.keep_reduced_axis,
    reductions.drop_broadcast,
    movement.rotate_before_transposing,
    movement.expand_before_projecting,
    contractions.convert_einsum_to_matmul,
    contractions.convert_gemm_to_matmul,
    spellings.convert_blend_to_where,
    spellings.move_softmax_to_last_axis,
    spellings.project_before_flattening,
    spellings.add_bias_before_splitting,
    spellings.convert_scatters_to_concat,
    spellings.group_rotated_halves,
    spellings.convert_to_batched_gather,
    control_flow.inline_constant_branch,
    redundancy.merge_duplicate,
)

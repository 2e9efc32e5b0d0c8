"""Applies the options that change a model's outputs.

Each is appended to the graph as ordinary operators. Pruning then removes the computation that they leave unused.
"""

from itertools import islice

import onnx_ir as ir

from onnxweld.analysis.signature import MASKING_BIAS, Ids, Lengths, Output, OutputRole, PaddingMask, Past, State
from onnxweld.config.embedding import NormalizeStep
from onnxweld.config.specs import MAX_DRAFT_TOKENS
from onnxweld.errors import NoPaddingToSkipError, OnnxweldError
from onnxweld.graph.nodes import BOOL, FLOAT_DTYPES, INT32, INT64
from onnxweld.graph.refusal import RefusalError
from onnxweld.rewrite.builder import SLICE_END, Builder
from onnxweld.transforms.lift.masks import emit_key_mask
from onnxweld.transforms.opset import raise_opset
from onnxweld.transforms.outputs.embedding import emit_embedding_steps
from onnxweld.transforms.recognize.mask import KeyPadding

EMBEDDING_OUTPUT = "sentence_embedding"  # as sentence-transformers names it
_BATCH_DIMS_OPSET = 13  # an opset in which GatherND has `batch_dims`


def transform_outputs(builder: Builder) -> None:
    """Append the pooling, token selection, normalization and padding mask that `builder.spec.interface` requests."""
    try:
        _apply_interface(builder)
    except RefusalError as refusal:
        flags = " and ".join(builder.spec.interface.get_value_flags())
        raise OnnxweldError(
            f"{flags} needs {refusal.expected}, and {refusal.location_label} has {refusal.actual}"
        ) from None


def _apply_interface(builder: Builder) -> None:
    spec, signature = builder.spec, builder.signature
    if signature.carried and (spec.interface.skip_padding or spec.interface.pool):
        error_class = OnnxweldError if spec.interface.pool else NoPaddingToSkipError
        raise error_class("--skip-padding and --pool are for models without a cache, and this one has one")
    raise_opset(builder, _BATCH_DIMS_OPSET)
    builder.snapshot_nodes()
    builder.set_insertion_point(None)
    unchanged_outputs = _find_token_outputs(builder)
    if spec.interface.skip_padding and not any(sequence.padding for sequence in signature.sequences):
        raise NoPaddingToSkipError(
            "--skip-padding needs a padding mask, lengths or a pad id among the inputs, and found none"
        )
    if spec.interface.pool:
        unchanged_outputs.remove(hidden_states := _find_hidden_states(builder))
        _pool_tokens(hidden_states, builder)
    elif spec.interface.last_logits:
        for logits in _find_logits(builder):
            unchanged_outputs.remove(logits)
            _replace_output(
                builder,
                logits,
                _select_last_token(
                    _transpose_to_batch_major(logits, builder),
                    _emit_token_mask(logits, "--last-logits", builder),
                    builder,
                ),
            )
    elif spec.interface.speculate:
        for logits in _find_logits(builder):
            _retain_draft_logits(logits, builder)
    if spec.interface.normalize:
        _normalize_embedding(builder)
    for value in unchanged_outputs if spec.interface.skip_padding else ():
        _zero_padding(value, builder)
    builder.sort_and_remove_dead_values()


def _get_output_info(value: ir.Value, builder: Builder) -> Output:
    return builder.signature.outputs[str(value.name)]


def _find_token_outputs(builder: Builder) -> list[ir.Value]:
    """Return the outputs that have a scalar or a vector for each token."""

    def is_per_token(output: Output) -> bool:
        return {output.batch_axis, output.token_axis} == {0, 1} and output.rank in (2, 3)

    return [value for value in builder.graph.outputs if is_per_token(_get_output_info(value, builder))]


def _find_vector_outputs(flag: str, builder: Builder) -> list[ir.Value]:
    vector_outputs = [
        x for x in _find_token_outputs(builder) if _get_output_info(x, builder).rank == 3 and x.dtype in FLOAT_DTYPES
    ]
    if not vector_outputs:
        raise OnnxweldError(f"{flag} needs an output of shape [batch, tokens, width]")
    return vector_outputs


def _find_hidden_states(builder: Builder) -> ir.Value:
    return min(
        _find_vector_outputs("--pool", builder), key=lambda x: _get_output_info(x, builder).role is OutputRole.LOGITS
    )


def _find_logits(builder: Builder) -> list[ir.Value]:
    candidates = _find_vector_outputs("--last-logits", builder)
    if logits := [value for value in candidates if _get_output_info(value, builder).role is OutputRole.LOGITS]:
        return logits
    heads = [
        value for value in candidates if _get_output_info(value, builder).role is not OutputRole.EMBEDDINGS
    ] or candidates
    if len(heads) > 1:
        names = " and ".join(repr(value.name) for value in heads)
        raise OnnxweldError(f"--last-logits cannot determine which of {names} holds the logits")
    return heads


def _find_padding_input(value: ir.Value, flag: str, builder: Builder) -> str | None:
    """Return the name of the input that marks the padding of `value`, or None if no input can."""
    signature, sequence = builder.signature, _get_output_info(value, builder).sequence
    if sequence and sequence.padding:
        return sequence.padding
    for name, role in signature.inputs.items():
        if role is None or (isinstance(role, PaddingMask | Lengths) and signature.find_sequence(name) is None):
            raise OnnxweldError(
                f"{flag} requires the padding positions of {value.name!r}, "
                f"but cannot determine whether or how input {name!r} marks them"
            )
    return None


def _emit_token_mask(value: ir.Value, flag: str, builder: Builder) -> ir.Value | None:
    """Emit a boolean [batch, tokens] mask for `value`. If the cache may be a buffer, it has the input mask's width."""
    name = _find_padding_input(value, flag, builder)
    if name is None:
        return None
    inference, signature, output = builder.inference, builder.signature, _get_output_info(value, builder)
    assert output.sequence and output.batch_axis is not None and output.token_axis is not None
    batch, tokens = (inference.get_shape(value)[axis] for axis in (output.batch_axis, output.token_axis))
    source, role = _get_input(name, builder), signature.inputs[name]
    if isinstance(role, Ids):
        assert role.pad_id is not None
        return emit_key_mask(
            KeyPadding(source, output.sequence.batch_axis, output.sequence.token_axis, role.pad_id),
            batch,
            tokens,
            builder,
        )
    if isinstance(role, Lengths):
        return emit_key_mask(KeyPadding(source, 0, None), batch, tokens, builder)
    assert isinstance(role, PaddingMask)
    token_mask, pasts = _emit_boolean_mask(source, role, builder), signature.get_inputs_by_role(Past)
    if pasts and builder.spec.interface.padding == "right":
        return token_mask
    for past_name, past in islice(pasts.items(), 1):
        token_mask = builder.slice(token_mask, 1, inference.get_shape(_get_input(past_name, builder))[past.axis])
    return emit_key_mask(KeyPadding(token_mask, 0, 1), batch, tokens, builder)


def _get_input(name: str, builder: Builder) -> ir.Value:
    return next(value for value in builder.graph.inputs if value.name == name)


def _emit_boolean_mask(mask: ir.Value, role: PaddingMask, builder: Builder) -> ir.Value:
    """Convert `mask` to a boolean tensor of shape [batch, keys]."""
    inference = builder.inference
    if role.is_additive:
        is_real = builder.op("Greater", mask, builder.emit_typed_constant(MASKING_BIAS, inference.get_dtype(mask)))
    else:
        is_real = builder.cast(mask, BOOL) if role.real else builder.op("Not", builder.cast(mask, BOOL))
    inner_axes = range(1, inference.get_rank(mask) - 1)
    if any(inference.get_shape(mask)[axis] != 1 for axis in inner_axes):
        return builder.cast(builder.reduce("ReduceMax", builder.cast(is_real, INT32), *inner_axes), BOOL)
    if inner_axes:
        return builder.squeeze(is_real, *inner_axes)
    return builder.transpose(is_real, [1, 0]) if role.token_axis == 0 else is_real


def _transpose_to_batch_major(value: ir.Value, builder: Builder) -> ir.Value:
    """Transpose `value` to [batch, tokens, width]."""
    return builder.transpose(value, [1, 0, 2]) if _get_output_info(value, builder).batch_axis else value


def _replace_output(builder: Builder, old_output: ir.Value, new_output: ir.Value, name: str | None = None) -> None:
    """Replace `old_output` with a value of shape [batch, width] or [batch, 1, width], preserving the axis names."""
    declared_shape = list(old_output.shape or [None] * builder.inference.get_rank(old_output))
    output = builder.signature.outputs.get(str(old_output.name))
    batch = (
        declared_shape[output.batch_axis or 0] if output and output.rank == len(declared_shape) else declared_shape[0]
    )
    token_dims = [1] if builder.inference.get_rank(new_output) == 3 else []
    width = builder.inference.get_shape(new_output)[-1]
    _set_output(
        builder,
        old_output,
        new_output,
        ir.Shape([batch, *token_dims, width if isinstance(width, int) else declared_shape[-1]]),
        name,
    )


def _set_output(
    builder: Builder, old_output: ir.Value, new_output: ir.Value, shape: ir.Shape | None, name: str | None = None
) -> None:
    new_output.type, new_output.shape = old_output.type, shape
    builder.graph.outputs[builder.graph.outputs.index(old_output)] = new_output
    name, old_output.name = name or old_output.name, builder.make_unique_name("all_tokens")
    new_output.name = name


def _zero_padding(value: ir.Value, builder: Builder) -> None:
    token_mask, output = _emit_token_mask(value, "--skip-padding", builder), _get_output_info(value, builder)
    if token_mask is None:
        return
    permutation = [1, 0, 2][: output.rank] if output.batch_axis else [0, 1, 2][: output.rank]
    batch_major, token_mask = (
        builder.transpose(value, permutation),
        builder.unsqueeze(token_mask, 2) if output.rank == 3 else token_mask,
    )
    zero = builder.emit_typed_constant(0, builder.inference.get_dtype(value))
    zeroed = (
        builder.op("And", token_mask, batch_major)
        if value.dtype == BOOL
        else builder.op("Where", token_mask, batch_major, zero)
    )
    _set_output(builder, value, builder.transpose(zeroed, permutation), value.shape)


def _pool_tokens(hidden_states: ir.Value, builder: Builder) -> None:
    interface, states = builder.spec.interface, _transpose_to_batch_major(hidden_states, builder)
    pool = interface.pool
    token_mask = (
        None
        if pool == "cls" and interface.padding == "right"
        else _emit_token_mask(hidden_states, f"--pool {pool}", builder)
    )
    if pool == "cls" and token_mask is None:
        pooled = builder.op("Gather", states, 0, axis=1)
    elif pool == "cls" and token_mask is not None:  # ArgMax returns the first maximum
        first_index = builder.op("ArgMax", builder.cast(token_mask, INT32), axis=1, keepdims=0)
        pooled = builder.squeeze(_gather_tokens(states, first_index, builder), 1)
    elif pool == "last":
        pooled = builder.squeeze(_select_last_token(states, token_mask, builder), 1)
    elif token_mask is None:
        pooled = builder.reduce("ReduceMean", states, 1)
    else:
        dtype = builder.inference.get_dtype(states)
        weights = builder.unsqueeze(builder.cast(token_mask, dtype), 2)
        token_count = builder.op("Max", builder.reduce("ReduceSum", weights, 1), builder.emit_typed_constant(1, dtype))
        pooled = builder.op("Div", builder.reduce("ReduceSum", builder.op("Mul", states, weights), 1), token_count)
    for previous_embedding in [
        value for value in builder.graph.outputs if value.name == EMBEDDING_OUTPUT and value is not hidden_states
    ]:
        builder.graph.outputs.remove(previous_embedding)
        previous_embedding.name = builder.make_unique_name(EMBEDDING_OUTPUT)
    _replace_output(
        builder, hidden_states, emit_embedding_steps(pooled, interface.embedding_steps, builder), EMBEDDING_OUTPUT
    )


def _select_last_token(states: ir.Value, token_mask: ir.Value | None, builder: Builder) -> ir.Value:
    """Select the last real token of each row of `states`. The result is [batch, 1, width]."""
    if token_mask is None:
        return builder.op("Gather", states, [-1], axis=1)
    op, token_count, integer_mask = builder.op, builder.inference.get_shape(states)[1], builder.cast(token_mask, INT32)
    if builder.spec.target.graph_capture:  # graph capture supports only operators that need no CPU fallback
        last_index = op(
            "Sub",
            op(
                "Min", builder.cast(builder.reduce("ReduceSum", integer_mask, 1), INT64), builder.emit_size(token_count)
            ),
            1,
        )
    else:  # the running count first reaches its total at the last real token
        last_index = op("ArgMax", op("CumSum", integer_mask, 1), axis=1, keepdims=0)
        if builder.inference.get_shape(token_mask)[1] != token_count:  # the mask includes a cache; new tokens are real
            last_index = op("Min", last_index, builder.emit_size(token_count - 1))
    return _gather_tokens(states, last_index, builder)


def _gather_tokens(states: ir.Value, indices: ir.Value, builder: Builder) -> ir.Value:
    """Select one token of each row, in the form that pruning recognizes. The result is [batch, 1, width]."""
    indices = builder.expand_to(indices, builder.inference.get_shape(states)[:1])
    return builder.op("GatherND", states, builder.unsqueeze(indices, 1, 2), batch_dims=1)


def _retain_draft_logits(logits: ir.Value, builder: Builder) -> None:
    """Retain the last `MAX_DRAFT_TOKENS + 1` logits of every row, and replace earlier logits with zeros."""
    if builder.signature.get_inputs_by_role(State):
        raise OnnxweldError("--speculate must roll back rejected drafts, which a recurrent state does not allow")
    op, token_mask = builder.op, _emit_token_mask(logits, "--speculate", builder)
    length = builder.emit_shape([builder.inference.get_shape(logits)[1]])
    if token_mask is not None:
        length = op(
            "Min", length, builder.reduce("ReduceMin", builder.reduce("ReduceSum", builder.cast(token_mask, INT64), 1))
        )
    start = op("Max", op("Sub", length, MAX_DRAFT_TOKENS + 1), 0)
    draft_logits = op("Slice", logits, start, [SLICE_END], [1])
    padded = op("Pad", draft_logits, op("Mul", start, [0, 1, 0, 0, 0, 0]))
    _set_output(builder, logits, padded, logits.shape)


def _normalize_embedding(builder: Builder) -> None:
    def is_embedding(value: ir.Value) -> bool:
        output = builder.signature.outputs.get(str(value.name))
        return value.name == EMBEDDING_OUTPUT or bool(
            output and output.rank == 2 and output.token_axis is None and value.dtype in FLOAT_DTYPES
        )

    candidates = list(filter(is_embedding, builder.graph.outputs))
    if not candidates:
        raise OnnxweldError("--normalize needs one embedding per row; pass --pool to compute it")
    embedding = next((value for value in candidates if value.name == EMBEDDING_OUTPUT), candidates[0])
    _set_output(builder, embedding, emit_embedding_steps(embedding, [NormalizeStep()], builder), embedding.shape)

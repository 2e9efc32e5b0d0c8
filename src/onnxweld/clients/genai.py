"""Builds the files that onnxruntime-genai needs to run a decoder-only language model."""

import json
import re
from collections.abc import Mapping

import onnx_ir as ir

from onnxweld.assets.model_assets import ModelAssets, Settings, get_context_length
from onnxweld.clients.errors import NotServableError
from onnxweld.clients.genai_graph import (
    ROPE_LENGTH_INPUT,
    add_rope_length_input,
    get_longrope_threshold,
    remove_genai_adaptations,
    suppress_logits,
)
from onnxweld.clients.genai_search import (
    SearchConfig,
    build_search_config,
    check_search_settings,
    get_suppressed_token_ids,
)
from onnxweld.clients.genai_tokenizer import build_tokenizer_files, resolve_special_token_ids
from onnxweld.config.specs import RewriteSpec
from onnxweld.graph.nodes import get_attribute, get_op_name, iter_subgraphs
from onnxweld.ops import GQA, get_definition, get_operand_name, require_operand
from onnxweld.transforms.lower.windows import WINDOW_SLACK

_TOKEN_INPUTS = ("input_ids", "attention_mask", "position_ids")
_NON_CACHE_INPUTS = (*_TOKEN_INPUTS, ROPE_LENGTH_INPUT)
_STATE_SUFFIXES = ("conv", "recurrent")  # of the names of fixed-size states
_PROMPT_LOOKUP = {"ngram_size": 4, "max_draft_tokens": 10}
_PROMPT_CHUNK_SIZE = 256  # with prompt lookup the logits have a row per token, which is 0.8 GB for 4,000 tokens
_SEQUENCE_AXIS = 2  # of a KV cache with the shape [batch, heads, sequence, head size]
_INDEX_PATTERN = re.compile(r"\d+")
_DEFAULT_CONTEXT_LENGTH = 2048  # a model without position embeddings has no limit, but the cache buffer needs a size


def check_servable(assets: ModelAssets, model: ir.Model | None = None, *, spec: RewriteSpec | None = None) -> None:
    """Raise `NotServableError` for the problems that optimization cannot fix.

    `model` is the unoptimized graph, if it exists yet. With `spec`, conflicts with its options are checked too.
    """
    if model is not None:
        _check_interface(model.graph)
    _check_longrope(_get_text_config(assets), spec)
    build_tokenizer_files(assets)
    resolve_special_token_ids(assets)
    check_search_settings(assets, spec)


def prepare_genai_files(models: Mapping[str, ir.Model], assets: ModelAssets, spec: RewriteSpec) -> dict[str, bytes]:
    """Adapt the decoder in `models` in place, and return the other files of the directory by name.

    The returned files replace the source's files of the same name.
    """
    [(filename, model)] = models.items()
    config = build_genai_config(model, assets, filename, spec)
    remove_genai_adaptations(model)
    if threshold := get_longrope_threshold(_get_text_config(assets)):
        add_rope_length_input(model, threshold)
    suppress_logits(model, config["model"]["vocab_size"], get_suppressed_token_ids(assets))
    return encode_json_files({"genai_config.json": config} | build_tokenizer_files(assets))


def list_genai_notes(models: Mapping[str, ir.Model], assets: ModelAssets, spec: RewriteSpec) -> tuple[str, ...]:
    """Return the report's notes on how the directory from `prepare_genai_files` differs from transformers."""
    [model] = models.values()
    notes = list(_build_search_config(model.graph, assets, spec).notes)
    if assets.generation_config.get("begin_suppress_tokens"):
        notes.append(
            "the generation setting begin_suppress_tokens is not applied: onnxruntime-genai has no such option"
        )
    if token_ids := get_suppressed_token_ids(assets):
        notes.append(f"the logits of {len(token_ids)} suppressed tokens are set to the lowest float in the graph")
    if threshold := get_longrope_threshold(_get_text_config(assets)):
        notes.append(
            f"LongRoPE: the model has the additional input {ROPE_LENGTH_INPUT}, with which onnxruntime-genai "
            f"recomputes the KV cache after {threshold} tokens; this requires batch_size=1"
        )
    return tuple(notes)


def build_genai_config(model: ir.Model, assets: ModelAssets, filename: str, spec: RewriteSpec) -> Settings:
    """Build genai_config.json for `model`, a decoder narrowed to right padding that is saved as `filename`."""
    graph, config = model.graph, _get_text_config(assets)
    _check_interface(graph)
    _check_longrope(config, spec)
    layers = _find_cache_layers(graph)
    pasts, presents = _collect_cache_values(graph, layers)
    layer_count = len({_get_layer_index(value) for values in pasts.values() for value in values})
    is_convolutional = "conv" in pasts and "recurrent" not in pasts
    cache_shapes = {(node.attributes.get_int("kv_num_heads"), _get_head_size(node, config)) for node in layers}
    if len(cache_shapes) > 1:
        raise NotServableError("the KV caches of its layers differ in head count or head size")
    [(kv_head_count, head_size)] = cache_shapes
    vocabulary_size = _get_vocabulary_size(graph, config)
    return {
        "model": {
            "type": "lfm2" if is_convolutional else "decoder",
            "context_length": get_context_length(config) or _DEFAULT_CONTEXT_LENGTH,
            "vocab_size": vocabulary_size,
            **resolve_special_token_ids(assets, vocabulary_size),
            "decoder": {
                "filename": filename,
                "session_options": build_session_options(spec),
                "num_hidden_layers": layer_count,
                **(_build_convolution_settings(pasts["conv"], layer_count) if is_convolutional else {}),
                "num_attention_heads": layers[0].attributes.get_int("num_heads"),
                "num_key_value_heads": kv_head_count,
                "head_size": head_size,
                **_build_window_settings(layers),
                "inputs": {
                    **{value.name: value.name for value in graph.inputs if value.name in _TOKEN_INPUTS},
                    **{f"past_{component}_names": _infer_name_pattern(values) for component, values in pasts.items()},
                },
                "outputs": {
                    "logits": "logits",
                    **{
                        f"present_{component}_names": _infer_name_pattern(values)
                        for component, values in presents.items()
                    },
                },
            },
        },
        **({"speculative": _PROMPT_LOOKUP} if spec.interface.speculate else {}),
        "search": {
            "past_present_share_buffer": True,
            **({"chunk_size": _PROMPT_CHUNK_SIZE} if spec.interface.speculate else {}),
            **_build_search_config(graph, assets, spec).options,
        },
    }


def encode_json_files(files: Mapping[str, Settings]) -> dict[str, bytes]:
    return {name: json.dumps(settings, indent=2, ensure_ascii=False).encode() for name, settings in files.items()}


def build_session_options(spec: RewriteSpec) -> Settings:
    """Build the `session_options` for `spec.target`. An empty provider list selects the CPU."""
    provider_options = {"enableGraphCapture": "1"} if spec.target.graph_capture else {}
    return {
        "provider_options": [] if spec.target.name == "cpu" else [{spec.target.name: provider_options}],
        "intra_op_num_threads": 0,  # the physical cores, whereas GenAI defaults to half of the logical cores
    }


def _check_interface(graph: ir.Graph) -> None:
    inputs = {str(value.name): value for value in graph.inputs if not value.is_initializer()}
    inputs = {name: value for name, value in inputs.items() if not name.endswith(_STATE_SUFFIXES)}
    cache_names = [name for name, value in inputs.items() if "past" in name and value.shape and value.shape.rank() == 4]
    if not cache_names:
        raise NotServableError("it has no KV cache, and only causal language models with one are supported")
    if unknown_names := [name for name in inputs if name not in (*_NON_CACHE_INPUTS, *cache_names)]:
        raise NotServableError(f"it requires the input {unknown_names[0]!r}, which onnxruntime-genai does not feed")
    if "input_ids" not in inputs or all(value.name != "logits" for value in graph.outputs):
        raise NotServableError("it lacks the input 'input_ids' or the output 'logits'")
    if len({inputs[name].dtype for name in ("attention_mask", "position_ids") if name in inputs}) > 1:
        raise NotServableError("attention_mask and position_ids differ in type")


def _check_longrope(config: Settings, spec: RewriteSpec | None) -> None:
    if spec and spec.interface.speculate and get_longrope_threshold(config):
        raise NotServableError("--speculate cannot be combined with LongRoPE; use --genai")


def _build_search_config(graph: ir.Graph, assets: ModelAssets, spec: RewriteSpec) -> SearchConfig:
    config, layers = _get_text_config(assets), _find_cache_layers(graph)
    # Beam search reorders a floating-point KV cache, in buffers that grow at every step.
    beam_conflicts = {
        "LongRoPE": get_longrope_threshold(config),
        "a convolution or recurrent state": any(str(value.name).endswith(_STATE_SUFFIXES) for value in graph.inputs),
        "a sliding-window cache": any(get_attribute(node, "sliding_window_cache") for node in layers),
        "a quantized KV cache": any(get_attribute(node, "kv_cache_bit_width") for node in layers),
        "graph capture": spec.target.graph_capture,
    }
    return build_search_config(
        assets,
        spec,
        context_length=get_context_length(config) or _DEFAULT_CONTEXT_LENGTH,
        vocabulary_size=_get_vocabulary_size(graph, config),
        beam_conflict=next((feature for feature, is_used in beam_conflicts.items() if is_used), None),
    )


def _find_cache_layers(graph: ir.Graph) -> list[ir.Node]:
    """Return the GroupQueryAttention nodes that update the KV cache, in layer order.

    A shared buffer always has the maximum sequence length, so no other node may read the cache or its length.
    """
    layers: set[ir.Node] = set()
    for past in graph.inputs:
        if past.name in _NON_CACHE_INPUTS or str(past.name).endswith(_STATE_SUFFIXES) or past.is_initializer():
            continue
        match _get_cache_uses(past):
            case [(node, index)] if get_op_name(node) == GQA and (
                state := get_definition(node).state.get(get_operand_name(node, index) or "")
            ):
                present = _get_top_level_node(node).outputs[get_definition(node).results.index(state)]
                if present.uses() or not present.is_graph_output():
                    raise NotServableError(f"the updated {past.name!r} must be a graph output with no other consumer")
                layers.add(node)
            case uses:
                consumer = next((node.op_type for node, _ in uses if get_op_name(node) != GQA), None)
                problem = f"is read by {consumer}" if consumer else f"has {len(uses)} consumers"
                raise NotServableError(
                    f"{past.name!r} {problem}, and a shared cache buffer requires one GroupQueryAttention as its "
                    "only consumer"
                )
    return [node for node in graph.all_nodes() if node in layers]


def _collect_cache_values(
    graph: ir.Graph, layers: list[ir.Node]
) -> tuple[dict[str, list[ir.Value]], dict[str, list[ir.Value]]]:
    """Return the past inputs and the present outputs by cache component: key, value, conv or recurrent."""
    pasts = {
        component: [require_operand(node, f"past_{component}") for node in layers] for component in ("key", "value")
    }
    presents = {
        component: [_get_top_level_node(node).outputs[index] for node in layers]
        for index, component in enumerate(pasts, 1)
    }
    for suffix in _STATE_SUFFIXES:
        if states := [value for value in graph.inputs if str(value.name).endswith(f".{suffix}")]:
            pasts[suffix] = states
            presents[suffix] = [value for value in graph.outputs if str(value.name).endswith(f".{suffix}")]
    indices = sorted({_get_layer_index(value) for values in pasts.values() for value in values})
    pairs = [(pasts["key"], pasts["value"]), *((pasts[component], presents[component]) for component in pasts)]
    if indices != list(range(len(indices))) or any(_get_layer_indices(a) != _get_layer_indices(b) for a, b in pairs):
        raise _make_numbering_error(pasts["key"][0])
    return pasts, presents


def _get_cache_uses(past: ir.Value) -> list[tuple[ir.Node, int]]:
    """Return the uses of `past` that depend on its sequence axis.

    An int8 cache is read in an If, whose other branch also respects its valid length.
    """
    uses = [(node, index) for node, index in past.uses() if not _reads_only_fixed_axes(node)]
    return [(node, index) for node, index in uses if get_attribute(node, "kv_cache_bit_width")] or uses


def _reads_only_fixed_axes(node: ir.Node) -> bool:
    """Return whether `node` is a Shape of a KV cache that omits the sequence axis, as in a guard on the batch size."""
    return (
        get_op_name(node) == "Shape"
        and _SEQUENCE_AXIS not in range(4)[get_attribute(node, "start") : get_attribute(node, "end")]
    )


def _get_top_level_node(layer: ir.Node) -> ir.Node:
    """Return the If node that contains `layer` and forwards its outputs, or `layer` if it is in the main graph."""
    main_graph = require_operand(layer, "past_key").graph
    assert main_graph is not None
    return next((node for node in main_graph if any(body is layer.graph for body in iter_subgraphs(node))), layer)


def _get_head_size(layer: ir.Node, config: Settings) -> int:
    configured_size = config.get("head_dim") or config.get("hidden_size", 0) // layer.attributes["num_heads"].as_int()
    return _get_last_dimension(require_operand(layer, "past_key"), configured_size)


def _get_vocabulary_size(graph: ir.Graph, config: Settings) -> int:
    logits = next(value for value in graph.outputs if value.name == "logits")
    return _get_last_dimension(logits, config.get("vocab_size"))


def _get_last_dimension(value: ir.Value, configured_size: int | None) -> int:
    """Return the size of the last axis of `value`, or `configured_size` if that axis is dynamic."""
    size = value.shape[-1] if value.shape else None
    if isinstance(size, int):
        return size
    if not configured_size:
        raise NotServableError(f"neither the graph nor config.json declares the last axis of {value.name!r}")
    return configured_size


def _get_layer_index(value: ir.Value) -> int:
    match = _INDEX_PATTERN.search(str(value.name))
    return int(match[0]) if match else -1


def _get_layer_indices(values: list[ir.Value]) -> list[int]:
    return list(map(_get_layer_index, values))


def _infer_name_pattern(values: list[ir.Value]) -> str:
    """Return the printf format that maps a layer index to the name of its entry in `values`."""
    patterns = {_INDEX_PATTERN.sub("%d", str(value.name), count=1) for value in values}
    indices = _get_layer_indices(values)
    if len(patterns) != 1 or (pattern := patterns.pop()).count("%") != 1 or indices != sorted(indices):
        raise _make_numbering_error(values[0])
    return pattern


def _make_numbering_error(value: ir.Value) -> NotServableError:
    return NotServableError(f"its cache tensors, starting at {value.name!r}, are not numbered by layer")


def _build_window_settings(layers: list[ir.Node]) -> Settings:
    windowed_layers = [node for node in layers if get_attribute(node, "sliding_window_cache")]
    if not windowed_layers:
        return {}
    return {
        "sliding_window": {
            "window_size": get_attribute(windowed_layers[0], "local_window_size"),
            "layers": [_get_layer_index(require_operand(node, "past_key")) for node in windowed_layers],
            "cache_slack": WINDOW_SLACK,
            "slide_key_value_cache": False,
            "slide_inputs": False,
        }
    }


def _build_convolution_settings(states: list[ir.Value], layer_count: int) -> Settings:
    """Declare the convolution `states`, which GenAI detects automatically only together with recurrent states."""
    indices, shape = set(_get_layer_indices(states)), states[0].shape
    assert shape is not None
    layer_types = ["conv" if index in indices else "full_attention" for index in range(layer_count)]
    return {"layer_types": layer_types, "hidden_size": shape[1], "conv_cache_size": shape[2]}


def _get_text_config(assets: ModelAssets) -> Settings:
    config = assets.read_json("config.json", required=True)
    return config | (config.get("text_config") or {})

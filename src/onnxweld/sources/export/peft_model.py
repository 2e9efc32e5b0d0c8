"""Loads a PEFT adapter twice over shared weights: unmerged as the reference, and merged for tracing."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any
from unittest import mock

import peft
import safetensors
import torch
import transformers
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper

from onnxweld.assets.model_assets import ModelAssets
from onnxweld.errors import OnnxweldError
from onnxweld.sources.export.adapter import Adapter
from onnxweld.sources.export.diagnostics import suppress_logging, wrap_errors
from onnxweld.sources.export.loading import (
    EAGER_IMPLEMENTATIONS,
    LoadedModel,
    explain_remote_code,
    load_pretrained,
    set_missing_pad_token,
)
from onnxweld.sources.export.notes import format_names
from onnxweld.sources.export.offload import OffloadedWeights, is_large_checkpoint
from onnxweld.sources.export.tasks import ExportTask
from onnxweld.sources.selection import ADAPTER_CONFIG, ADAPTER_WEIGHTS

_OPTIONAL_INPUTS = ("token_type_ids", "position_ids")
_LABEL_KEYS = ("id2label", "label2id", "problem_type")


def build_adapted_config(adapter: Adapter, assets: ModelAssets, trust_remote_code: bool) -> Any:
    """Return the base model's configuration with the class, sizes and pad token of the adapted model.

    `assets` holds the adapted model's tokenizer. PEFT does not store the sizes, so they are read from the shapes of
    the tensors that the adapter replaces.
    """
    with suppress_logging(), wrap_errors("the adapter does not load"), explain_remote_code():
        model_class = _get_model_class(adapter)
        config = _load_config(model_class, adapter.base_assets, trust_remote_code)
        build_model = partial(_build_meta_model, model_class, trust_remote_code=trust_remote_code)
        base_model, adapter_shapes = build_model(config), _read_adapter_shapes(adapter)

        larger_config = copy.deepcopy(config)
        larger_config.num_labels += 1
        added_label_count = _infer_size_change(base_model, build_model(larger_config), adapter_shapes)

        text_config = config.get_text_config()
        if getattr(text_config, "vocab_size", None):
            larger_config = copy.deepcopy(config)
            larger_config.get_text_config().vocab_size += 1
            text_config.vocab_size += _infer_size_change(base_model, build_model(larger_config), adapter_shapes)
            # With trainable tokens, PEFT can omit the resized embeddings, since it stores the added rows.
            if adapter.assets.read_json(ADAPTER_CONFIG).get("trainable_token_indices") and assets.tokenizer:
                text_config.vocab_size = max(text_config.vocab_size, assets.tokenizer.get_vocab_size())

        config.num_labels += added_label_count
        saved_config = adapter.assets.config  # present if the user saved it beside the adapter
        if len(saved_config.get("id2label", ())) == config.num_labels:
            config.update({key: saved_config[key] for key in _LABEL_KEYS if key in saved_config})
        if adapter.task.name == "text-classification":
            set_missing_pad_token(config, assets)
        config.architectures = [type(base_model).__name__]
        return config


def load_adapted_model(adapter: Adapter, assets: ModelAssets, task: ExportTask, trust_remote_code: bool) -> LoadedModel:
    """Load the base model with `adapter`, for `task`. `assets` holds the result of `build_adapted_config`."""
    peft_config = peft.PeftConfig.from_pretrained(adapter.assets.directory)
    if peft_config.is_prompt_learning or peft_config.is_adaption_prompt:
        raise OnnxweldError(f"a {peft_config.peft_type.value} adapter cannot be merged into its base model's weights")
    base_model, missing_weights = _load_base_model(adapter, assets, trust_remote_code)
    with wrap_errors("the adapter does not fit its base model"):
        unmerged = peft.get_peft_model(base_model, peft_config)
        _load_adapter_weights(unmerged, adapter)
    unmerged.requires_grad_(False).eval()
    weights, is_large = OffloadedWeights(), is_large_checkpoint(adapter.base_assets)
    with wrap_errors("the adapter does not merge into its base model"):
        merged = _merge_into_copy(unmerged, weights if is_large else None)
    reference = unmerged.get_base_model()
    if is_large:
        weights.offload_model(torch.nn.ModuleList([merged, reference]), adapter.base_assets, is_modified=True)
    adapter_shapes = _read_adapter_shapes(adapter)
    missing_weights = tuple(name for name in missing_weights if name not in adapter_shapes)
    if task.auto_class_name == "AutoModel" and adapter.task.auto_class_name != "AutoModel":
        merged, reference = merged.base_model, reference.base_model
    return LoadedModel(merged, reference, weights, missing_weights, _find_ignored_inputs(unmerged))


def _load_adapter_weights(unmerged: Any, adapter: Adapter) -> None:
    """Load the weights as `PeftModel.from_pretrained` does, and raise OnnxweldError if any key does not match."""
    result = unmerged.load_adapter(
        adapter.assets.directory,
        unmerged.active_adapter,
        torch_device="cpu",
        key_mapping=getattr(unmerged.get_base_model(), "_checkpoint_conversion_mapping", {}),
        strict_adapter_check="ignore",
    )
    # PEFT saves resized embeddings that are in `modules_to_save` twice, and loads only one of the two keys.
    duplicate_keys = {
        f"{name}.modules_to_save.{key}"
        for name, module in unmerged.named_modules()
        if isinstance(module, ModulesToSaveWrapper)
        for key in module.original_module.state_dict()
    }
    keys_by_problem = {
        "missing": result.missing_keys,
        "unexpected": [key for key in result.unexpected_keys if key not in duplicate_keys],
    }
    if problems := [f"{name} adapter keys {format_names(keys)}" for name, keys in keys_by_problem.items() if keys]:
        raise OnnxweldError(
            f"the adapter does not fit {type(unmerged.get_base_model()).__name__}: {'; '.join(problems)}"
        )


def _find_ignored_inputs(unmerged: Any) -> tuple[str, ...]:
    """Return the optional inputs that PEFT's wrapper drops, as its question answering wrapper does.

    The adapter was trained without them, so the graph must not read them either.
    """
    if type(unmerged) is peft.PeftModel:  # without a task type, it passes on every argument
        return ()
    with mock.patch.object(unmerged.base_model, "forward") as tuner_forward:
        unmerged(**dict.fromkeys(_OPTIONAL_INPUTS))
    return tuple(name for name in _OPTIONAL_INPUTS if name not in tuner_forward.call_args.kwargs)


def _get_model_class(adapter: Adapter) -> Any:
    """Return the declared class if transformers defines it. The name never selects another module to import."""
    model_class = getattr(transformers, adapter.class_name or "", None)
    if isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel):
        return model_class
    return getattr(transformers, adapter.task.auto_class_name)


def _load_config(model_class: Any, assets: ModelAssets, trust_remote_code: bool) -> Any:
    config_class = getattr(model_class, "config_class", transformers.AutoConfig)
    return config_class.from_pretrained(assets.directory, trust_remote_code=trust_remote_code, local_files_only=True)


def _build_meta_model(model_class: Any, config: Any, trust_remote_code: bool) -> Any:
    """Instantiate `model_class` without allocating its weights."""
    config = copy.deepcopy(config)
    with torch.device("meta"):
        if issubclass(model_class, transformers.PreTrainedModel):
            return model_class._from_config(config, **EAGER_IMPLEMENTATIONS)
        return model_class.from_config(config, trust_remote_code=trust_remote_code, **EAGER_IMPLEMENTATIONS)


def _read_adapter_shapes(adapter: Adapter) -> dict[str, Sequence[int]]:
    """Return the shape of each adapter tensor, under the name that it would have in the base model."""
    assert adapter.assets.directory is not None
    with safetensors.safe_open(adapter.assets.directory / ADAPTER_WEIGHTS, "pt") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    wrapper_names = ("base_layer", "token_adapter", "original_module", "modules_to_save")
    return {
        ".".join(part for part in name.removeprefix("base_model.model.").split(".") if part not in wrapper_names): shape
        for name, shape in shapes.items()
    }


def _infer_size_change(base_model: Any, larger_model: Any, adapter_shapes: Mapping[str, Sequence[int]]) -> int:
    """Return how much larger a size was in training than in `base_model`. In `larger_model` it is larger by one."""
    larger_weights = dict(larger_model.named_parameters(remove_duplicate=False))
    for name, weight in base_model.named_parameters(remove_duplicate=False):
        dims = zip(weight.shape, larger_weights[name].shape, adapter_shapes.get(name, ()), strict=False)
        for base_dim, larger_dim, adapter_dim in dims:
            if larger_dim == base_dim + 1:
                return int(adapter_dim - base_dim)
    return 0


def _load_base_model(adapter: Adapter, assets: ModelAssets, trust_remote_code: bool) -> tuple[Any, tuple[str, ...]]:
    """Load the base model with the head, vocabulary size and pad token that `assets` declares."""
    model_class = _get_model_class(adapter)
    config = _load_config(model_class, assets, trust_remote_code)
    head_options = {}
    if config.num_labels != _load_config(model_class, adapter.base_assets, trust_remote_code).num_labels:
        head_options = {"num_labels": config.num_labels, "ignore_mismatched_sizes": True}
    model, missing_weights = load_pretrained(model_class, adapter.base_assets, trust_remote_code, **head_options)
    vocab_size = getattr(config.get_text_config(), "vocab_size", None)
    if vocab_size and vocab_size != getattr(model.config.get_text_config(), "vocab_size", vocab_size):
        model.resize_token_embeddings(vocab_size)
    if adapter.task.name == "text-classification":
        set_missing_pad_token(model.config, assets)
    return model, missing_weights


def _merge_into_copy(unmerged: Any, offloaded_weights: OffloadedWeights | None) -> Any:
    """Return a merged copy of `unmerged` that shares every weight that the adapter does not change.

    Each adapted layer first gets its own fp32 weights. Merging in place would also change a weight that is tied to
    it, and would round the update to the checkpoint's type.
    """
    copied = copy.deepcopy(unmerged, {id(weight): weight for weight in unmerged.parameters()})
    for layer in copied.modules():
        if not isinstance(layer, BaseTunerLayer):
            continue
        base_layer = layer.get_base_layer()
        if not layer.merged:
            if any(getattr(layer, "lora_bias", {}).values()) and getattr(base_layer, "bias", True) is None:
                base_layer.bias = torch.nn.Parameter(torch.zeros(layer.out_features))  # the target of the merge
            for name, weight in list(base_layer.named_parameters(recurse=False)):
                setattr(base_layer, name, torch.nn.Parameter(weight.to(torch.float32, copy=True), requires_grad=False))
            layer.merge()
        # Layers that adapt several parameters of one module are nested, and the innermost is merged last.
        if offloaded_weights and layer.base_layer is base_layer:
            for weight in base_layer.parameters(recurse=False):
                offloaded_weights.offload_to_temporary_file(weight)
    return copied.merge_and_unload()

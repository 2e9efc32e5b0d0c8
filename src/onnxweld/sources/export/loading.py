"""Loads a transformers model, and records what its checkpoint lacks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from onnxweld.assets.model_assets import ModelAssets
from onnxweld.errors import OnnxweldError
from onnxweld.sources.export.offload import OffloadedWeights, get_file_dtype, is_large_checkpoint
from onnxweld.sources.export.tasks import ExportTask

# Setting these also prevents config.json from selecting a kernel on the Hub, which is remote code.
EAGER_IMPLEMENTATIONS = {"attn_implementation": "eager", "experts_implementation": "eager"}


@dataclass(frozen=True)
class LoadedModel:
    """The module that is traced, and the module whose outputs the graph must reproduce.

    The two differ only for an adapter, which is merged in `traced` and unmerged in `reference`.
    """

    traced: transformers.PreTrainedModel
    reference: transformers.PreTrainedModel
    weights: OffloadedWeights
    missing_weights: tuple[str, ...]
    ignored_inputs: tuple[str, ...] = ()  # the modules accept them, but the user's model does not pass them on

    @property
    def active_model(self) -> transformers.PreTrainedModel:
        """`traced` while an exporter runs, and `reference` at all other times."""
        return self.traced if self.weights.is_tracing else self.reference


def load_checkpoint(assets: ModelAssets, task: ExportTask, trust_remote_code: bool) -> LoadedModel:
    model, missing_weights = load_pretrained(getattr(transformers, task.auto_class_name), assets, trust_remote_code)
    if task.name == "text-classification":
        set_missing_pad_token(model.config, assets)
    weights = OffloadedWeights()
    if is_large_checkpoint(assets):
        weights.offload_model(model, assets)
    return LoadedModel(model, model, weights, missing_weights)


def load_pretrained(
    model_class: Any, assets: ModelAssets, trust_remote_code: bool, **options: Any
) -> tuple[transformers.PreTrainedModel, tuple[str, ...]]:
    """Return the model, in fp32 or, if it is large, in the type of its files, and the names of its missing weights."""
    with explain_remote_code():
        model, loading_info = model_class.from_pretrained(
            assets.directory,
            dtype=get_file_dtype(assets) if is_large_checkpoint(assets) else torch.float32,
            output_loading_info=True,
            return_dict=True,
            trust_remote_code=trust_remote_code,
            local_files_only=True,
            **EAGER_IMPLEMENTATIONS,
            **options,
        )
    model.requires_grad_(False)
    missing_weights = {*loading_info["missing_keys"], *(name for name, *_ in loading_info["mismatched_keys"])}
    # transformers initializes missing weights at random. As NaN, they show in exactly the outputs that depend on them.
    for name, weight in model.named_parameters():
        if name in missing_weights:
            weight.fill_(torch.nan)
    return model.eval(), tuple(sorted(missing_weights))


def set_missing_pad_token(config: transformers.PreTrainedConfig, assets: ModelAssets) -> None:
    """Take `pad_token_id` from the tokenizer if `config` has none. A decoder classifier needs it to pool."""
    text_config = config.get_text_config()
    if getattr(text_config, "pad_token_id", None) is not None:
        return
    pad_token = assets.tokenizer_config.get("pad_token") or assets.read_json("special_tokens_map.json").get("pad_token")
    if pad_token and assets.tokenizer:
        content = pad_token["content"] if isinstance(pad_token, dict) else pad_token
        text_config.pad_token_id = assets.tokenizer.token_to_id(content)


@contextmanager
def explain_remote_code() -> Iterator[None]:
    """Convert transformers' refusal to run a checkpoint's Python code into an error that names the flag."""
    try:
        yield
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise OnnxweldError(
                "the checkpoint needs custom Python code: review it, then pass --trust-remote-code"
            ) from error
        raise

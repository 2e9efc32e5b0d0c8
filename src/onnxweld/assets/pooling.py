"""Reads how a sentence-transformers model computes one embedding from its token states."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import ml_dtypes  # noqa: F401  (registers bfloat16 with NumPy, for safetensors)
import numpy as np
import safetensors.numpy

from onnxweld.assets.model_assets import ModelAssets, Settings
from onnxweld.assets.modules import MODULES_FILE, ModuleEntry, read_modules
from onnxweld.config.embedding import (
    DenseActivation,
    DenseStep,
    EmbeddingStep,
    LayerNormStep,
    NormalizeStep,
    TruncateStep,
    Weight,
)
from onnxweld.config.specs import InterfaceSpec, Pool
from onnxweld.errors import OnnxweldError, format_error

_POOL_BY_MODE: dict[str, Pool] = {
    "mean_tokens": "mean",
    "mean": "mean",
    "cls_token": "cls",
    "cls": "cls",
    "lasttoken": "last",
}
_STEP_CLASSES = ("Dense", "LayerNorm", "Normalize")
_EMBEDDING_FEATURE = "sentence_embedding"


@dataclass(frozen=True)
class Pooling:
    """A declared embedding: `pool`, then `steps`, then L2 normalization if `normalize` is set."""

    pool: Pool
    normalize: bool
    steps: tuple[EmbeddingStep, ...] = ()


def read_pooling(assets: ModelAssets) -> Pooling:
    """Return the pooling that `assets` declares. Raise OnnxweldError if there is none, or it is unsupported."""
    if not assets.has_file(MODULES_FILE):
        raise OnnxweldError("there is no sentence-transformers modules.json beside the model; use --pool mean or cls")
    modules = read_modules(assets)
    steps, normalize = _read_steps(assets, modules)
    pooling_module = next((module for module in modules if module.class_name == "Pooling"), None)
    if pooling_module is None:
        raise OnnxweldError(f"{MODULES_FILE} in {assets.directory} does not list a Pooling module")
    pool = _parse_pooling_config(assets.read_json(f"{pooling_module.directory_name}/config.json", required=True))
    return Pooling(pool, normalize, steps)


def resolve_pooling(interface: InterfaceSpec, assets: ModelAssets) -> InterfaceSpec:
    """Return `interface` with the embedding steps that `assets` declares, and a concrete mode for `pool="auto"`.

    An explicit mode replaces only the Pooling module. If Normalize is the only module after that one, an explicit
    mode leaves it to `interface.normalize`, since it does not change an embedding's direction.
    """
    if interface.pool is None:
        return interface
    if interface.pool == "auto":
        pooling = read_pooling(assets)
    else:
        steps, normalize = _read_steps(assets, read_modules(assets))
        pooling = Pooling(interface.pool, normalize and bool(steps), steps)
    normalize = interface.normalize or pooling.normalize
    return replace(interface, pool=pooling.pool, embedding_steps=pooling.steps, normalize=normalize)


def _parse_pooling_config(config: Settings) -> Pool:
    legacy_modes = [
        key.removeprefix("pooling_mode_")
        for key, is_set in config.items()
        if key.startswith("pooling_mode_") and is_set
    ]
    declared_modes = config.get("pooling_mode") or legacy_modes or "mean"
    modes = list(map(str, declared_modes)) if isinstance(declared_modes, list) else [str(declared_modes)]
    if len(modes) != 1 or modes[0] not in _POOL_BY_MODE:
        raise OnnxweldError(f"the model's Pooling module uses {' and '.join(modes)}, which --pool does not support")
    pool = _POOL_BY_MODE[modes[0]]
    if not config.get("include_prompt", True) and pool != "last":
        raise OnnxweldError(
            "the model pools without its prompt (include_prompt is false), and the graph has no input for the "
            "prompt length; use --skip-padding"
        )
    return pool


def _read_steps(assets: ModelAssets, modules: Sequence[ModuleEntry]) -> tuple[tuple[EmbeddingStep, ...], bool]:
    """Return the steps after pooling without a final Normalize, and whether there is a final Normalize."""
    steps: list[EmbeddingStep] = []
    is_pooled = False
    for module in modules:
        if module.class_name == "Pooling" and not is_pooled:
            is_pooled = True
        elif module.class_name in _STEP_CLASSES and is_pooled:
            steps.append(_read_step(assets, module))
        elif module.class_name not in ("Transformer", "MLMTransformer", "Dropout"):
            position = " on token states" if module.class_name in _STEP_CLASSES else ""
            raise OnnxweldError(
                f"the model's embedding uses {module.class_name}{position}, which --pool does not support; "
                "omit --pool to output the token states"
            )
    truncated_width = assets.read_json("config_sentence_transformers.json").get("truncate_dim")
    if isinstance(truncated_width, int):
        steps.append(TruncateStep(truncated_width))
    if steps and isinstance(steps[-1], NormalizeStep):
        return tuple(steps[:-1]), True
    return tuple(steps), False


def _read_step(assets: ModelAssets, module: ModuleEntry) -> EmbeddingStep:
    config = assets.read_json(f"{module.directory_name}/config.json", required=module.class_name == "Dense")
    for key in ("module_input_name", "module_output_name"):
        if config.get(key) not in (None, _EMBEDDING_FEATURE):
            raise OnnxweldError(f"{module.directory_name} has {key}={config[key]!r}, which --pool does not support")
    if module.class_name == "Normalize":
        return NormalizeStep()
    name = f"{module.directory_name}/model.safetensors"
    if assets.directory is None or not assets.has_file(name):
        raise OnnxweldError(
            f"--pool needs the weights of the model's {module.class_name} module, and {name} is missing "
            f"from {assets.directory}"
        )
    try:
        tensors = safetensors.numpy.load_file(assets.directory / name)
        weights = {key: tensor.astype(np.float32) for key, tensor in tensors.items()}
        if module.class_name == "LayerNorm":
            return LayerNormStep(weights["norm.weight"], weights["norm.bias"])
        return _build_dense_step(config, weights)
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise OnnxweldError(f"cannot read {assets.directory / name}: {format_error(error)}") from error


def _build_dense_step(config: Settings, weights: Mapping[str, Weight]) -> DenseStep:
    class_path = str(config.get("activation_function", "torch.nn.Tanh"))
    activations: dict[str, DenseActivation] = {name: name for name in get_args(DenseActivation.__value__)}
    activation = activations.get(class_path.rpartition(".")[2])
    if activation is None or not class_path.startswith("torch.nn."):
        raise OnnxweldError(f"the model's Dense module uses the activation {class_path}, which --pool does not support")
    weight, residual_weight = weights["linear.weight"], None
    out_features, in_features = weight.shape
    if config.get("use_residual"):
        is_square = out_features == in_features
        residual_weight = np.eye(in_features, dtype=np.float32) if is_square else weights["residual.weight"]
    return DenseStep(weight, weights["linear.bias"] if config.get("bias", True) else None, activation, residual_weight)

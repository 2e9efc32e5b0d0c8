"""Reads the task that a model's configuration files declare."""

from contextlib import suppress

from onnxweld.assets.model_assets import ModelAssets
from onnxweld.assets.modules import read_modules
from onnxweld.errors import OnnxweldError

# transformers names a model's class after its head.
_TASK_BY_CLASS_SUFFIX = {
    "ForMaskedLM": "fill-mask",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
    "ForImageClassification": "image-classification",
    "ForObjectDetection": "object-detection",
    "ForAudioClassification": "audio-classification",
    "ForCTC": "automatic-speech-recognition",
    "EncoderModel": "feature-extraction",
}


def get_declared_task(assets: ModelAssets) -> str | None:
    """Return the name of the task that config.json and modules.json declare, or None if they declare none."""
    class_name = get_declared_class_name(assets)
    # An embedding model keeps the class name of the model that it was fine-tuned from.
    if _get_head_task(class_name) in (None, "fill-mask", "text-generation"):
        with suppress(OnnxweldError):  # only --pool depends on a valid modules.json, and it reports a malformed one
            module_classes = {module.class_name for module in read_modules(assets)}
            if "SpladePooling" in module_classes:  # it pools the logits of the masked-LM head
                return "fill-mask"
            if "Pooling" in module_classes:
                return "feature-extraction"
    return get_class_task(class_name, assets)


def get_declared_class_name(assets: ModelAssets) -> str:
    """Return the transformers class that config.json names, or an empty string."""
    class_names = assets.config.get("architectures")
    return str(class_names[0]) if isinstance(class_names, list) and class_names else ""


def get_class_task(class_name: str, assets: ModelAssets) -> str | None:
    """Return the task of the transformers class `class_name`, for the input modality that `assets` declares."""
    config, task = assets.config, _get_head_task(class_name)
    if task == "text-classification" and assets.audio_config:
        return "audio-classification"
    if task is None and config.get("is_encoder_decoder"):
        if assets.audio_config:
            return "automatic-speech-recognition"
        return "image-to-text" if assets.image_config else "text2text-generation"
    if task is None and class_name.endswith("Model"):
        if "vision_config" in config:
            return "zero-shot-image-classification"
        return "image-feature-extraction" if "num_channels" in config else "feature-extraction"
    return task


def _get_head_task(class_name: str) -> str | None:
    return next((task for suffix, task in _TASK_BY_CLASS_SUFFIX.items() if class_name.endswith(suffix)), None)

"""The tasks that a checkpoint can be exported for."""

from dataclasses import dataclass
from typing import Literal

from onnxweld.assets.declared_task import get_declared_task
from onnxweld.assets.model_assets import ModelAssets
from onnxweld.errors import OnnxweldError


@dataclass(frozen=True)
class ExportTask:
    name: str
    auto_class_name: str
    input_kind: Literal["text", "cached text", "images", "audio", "text and images"]
    output_names: tuple[str, ...] = ("logits",)
    has_decoder: bool = False
    """Whether the export is an encoder-decoder. `input_kind` and `output_names` then describe the encoder."""
    has_dynamic_image_size: bool = False


_HIDDEN_STATE_OUTPUTS = ("last_hidden_state",)
_TASKS = (
    ExportTask("feature-extraction", "AutoModel", "text", _HIDDEN_STATE_OUTPUTS),
    ExportTask("fill-mask", "AutoModelForMaskedLM", "text"),
    ExportTask("text-classification", "AutoModelForSequenceClassification", "text"),
    ExportTask("token-classification", "AutoModelForTokenClassification", "text"),
    ExportTask("question-answering", "AutoModelForQuestionAnswering", "text", ("start_logits", "end_logits")),
    ExportTask("text-generation", "AutoModelForCausalLM", "cached text"),
    ExportTask("text2text-generation", "AutoModelForSeq2SeqLM", "text", _HIDDEN_STATE_OUTPUTS, has_decoder=True),
    ExportTask("image-feature-extraction", "AutoModel", "images", _HIDDEN_STATE_OUTPUTS),
    ExportTask("image-classification", "AutoModelForImageClassification", "images"),
    ExportTask(
        "object-detection",
        "AutoModelForObjectDetection",
        "images",
        ("logits", "pred_boxes"),
        has_dynamic_image_size=True,
    ),
    ExportTask(
        "zero-shot-image-classification",
        "AutoModelForZeroShotImageClassification",
        "text and images",
        ("logits_per_image", "logits_per_text", "text_embeds", "image_embeds"),
    ),
    ExportTask("image-to-text", "AutoModelForImageTextToText", "images", _HIDDEN_STATE_OUTPUTS, has_decoder=True),
    ExportTask("audio-classification", "AutoModelForAudioClassification", "audio"),
    ExportTask(
        "automatic-speech-recognition", "AutoModelForSpeechSeq2Seq", "audio", _HIDDEN_STATE_OUTPUTS, has_decoder=True
    ),
)
TASKS = {task.name: task for task in _TASKS}
_ENCODER_ONLY_TASKS = {
    "automatic-speech-recognition": ExportTask("automatic-speech-recognition", "AutoModelForCTC", "audio")
}


def select_export_task(assets: ModelAssets, name: str | None) -> ExportTask:
    """Return the task `name`, or else the declared task. Raise OnnxweldError if it cannot be exported."""
    config = assets.read_json("config.json", required=True)
    if config.get("quantization_config"):
        raise OnnxweldError("the checkpoint is quantized: start from the unquantized one, and pass --precision")
    name = name or get_declared_task(assets)
    if name not in TASKS:
        problem = f"there is no task {name!r}" if name else "config.json does not declare a task"
        raise OnnxweldError(f"{problem}: pass --task with one of {', '.join(TASKS)}")
    if not TASKS[name].has_decoder or config.get("is_encoder_decoder"):
        return TASKS[name]
    if name not in _ENCODER_ONLY_TASKS:
        raise OnnxweldError(f"{name} needs an encoder with a decoder, and config.json does not set is_encoder_decoder")
    return _ENCODER_ONLY_TASKS[name]

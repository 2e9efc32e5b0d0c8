"""The speech, translation and vision models of the benchmark."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TaskModel:
    """A Hub model, with how to export it and which inputs and metric apply."""

    title: str
    hub_id: str
    optimum_task: str | None  # None for a model that is published in ONNX
    input_kind: str  # speech, text, images or phonemes
    output_kind: str  # logits, embeddings, boxes or audio
    peer_settings: tuple[str, int, int] | None = None  # onnxruntime.transformers' type, heads and hidden size
    lossless_flags: str = ""
    output_name: str | None = None  # if set, the other outputs are removed, for the peers too
    subdirectory: str = ""  # within the Hub repository
    needs_export: bool = False  # `--fast` must start from the export, not from the Hub id


_SPEECH_TASK = "automatic-speech-recognition"
TASK_MODELS = {
    "whisper": TaskModel(
        "Whisper-tiny", "openai/whisper-tiny", f"{_SPEECH_TASK}-with-past", "speech", "logits", ("bart", 6, 384)
    ),
    "t5": TaskModel(
        "flan-t5-small", "google/flan-t5-small", "text2text-generation-with-past", "text", "logits", ("t5", 6, 512)
    ),
    "wav2vec2": TaskModel(
        "wav2vec2-base", "facebook/wav2vec2-base-960h", _SPEECH_TASK, "speech", "logits", ("bert", 12, 768)
    ),
    "piper": TaskModel(
        "Piper ljspeech", "rhasspy/piper-voices", None, "phonemes", "audio", subdirectory="en/en_US/ljspeech/medium/"
    ),
    "kokoro": TaskModel(
        "Kokoro", "onnx-community/Kokoro-82M-v1.0-ONNX", None, "phonemes", "audio", ("bert", 12, 768), needs_export=True
    ),
    "detr": TaskModel(
        "DETR", "facebook/detr-resnet-50", "object-detection", "images", "boxes", ("bert", 8, 256), needs_export=True
    ),
    "siglip_embeddings": TaskModel(
        "SigLIP's image embedding",
        "google/siglip-base-patch16-224",
        "zero-shot-image-classification",
        "images",
        "embeddings",
        ("clip", 12, 768),
        output_name="image_embeds",
    ),
    "dinov2": TaskModel(
        "DINOv2-small at 224",
        "facebook/dinov2-small",
        "feature-extraction",
        "images",
        "embeddings",
        ("vit", 6, 384),
        "--dim height=224 --dim width=224",
    ),
}

"""The error for a model that a client cannot run."""

from onnxweld.errors import OnnxweldError


class NotServableError(OnnxweldError):
    """Raised when onnxruntime-genai cannot run a model, or would run it incorrectly."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"onnxruntime-genai cannot serve this model: {reason}")

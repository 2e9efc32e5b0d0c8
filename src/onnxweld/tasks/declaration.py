"""Confirms a model's declared task against its graph, and derives what each output means.

A role that the graph only suggests is no evidence: such an output is measured as plain values, and is never narrowed.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from onnxweld.analysis.signature import Ids, Output, OutputRole, Past
from onnxweld.assets.declared_task import get_declared_task
from onnxweld.assets.model_assets import ModelAssets
from onnxweld.assets.pooling import read_pooling
from onnxweld.config.specs import Pool
from onnxweld.errors import OnnxweldError
from onnxweld.graph.tensor_names import LOGITS_NAME
from onnxweld.sources.export import TASKS
from onnxweld.tasks.task import Task

_VOCABULARY_TASKS = ("text-generation", "text2text-generation", "fill-mask", "automatic-speech-recognition")
_LABEL_TASKS = ("text-classification", "token-classification", "image-classification", "audio-classification")
_EMBEDDING_TASKS = ("feature-extraction", "image-feature-extraction", "zero-shot-image-classification")
_HIDDEN_SIZE_KEYS = ("hidden_size", "d_model", "dim", "n_embd")
_MIN_EMBEDDING_WIDTH = 32
_MAX_UNDECLARED_CLASS_COUNT = 127
_VOCABULARY_RATIOS = (0.9, 1.1)  # a head may be padded, or lack a few special tokens


class OutputKind(StrEnum):
    """What an output is known to be, which selects its metrics. The values are stored in a model's metadata."""

    TOKEN_LOGITS = "token logits"
    CLASS_LOGITS = "class logits"
    PROBABILITIES = "probabilities"
    EMBEDDINGS = "embeddings"
    NORMALIZED = "normalized vectors"  # the result of a norm, whose use is unknown
    SCORES = "scores"  # a few columns of unknown use, which may rank classes
    ATTENTION_CACHE = "attention cache"
    AUDIO = "audio"
    BOXES = "boxes"
    LABELS = "labels"
    VALUES = "values"


def get_task_name(user_task: str | None, assets: ModelAssets) -> str | None:
    """Return the task that the user names or, without one, that `assets` declare."""
    if user_task is not None and user_task not in TASKS:
        raise OnnxweldError(f"there is no task {user_task!r}: pass --task with one of {', '.join(TASKS)}")
    return user_task or get_declared_task(assets)


@dataclass(frozen=True)
class Declaration:
    """The task called `task_name`, which the user or the directory of `task` declares."""

    task: Task
    task_name: str | None

    def classify_outputs(self) -> dict[str, OutputKind]:
        signature = self.task.signature
        kinds = {name: self._classify_output(name, output) for name, output in signature.outputs.items()}
        attended = {past.present for past in signature.get_inputs_by_role(Past).values() if past.is_attended}
        is_language_model = OutputKind.TOKEN_LOGITS in kinds.values()
        for name, output in signature.outputs.items():
            if output.role is OutputRole.CACHE and (name in attended or is_language_model):
                kinds[name] = OutputKind.ATTENTION_CACHE
        return kinds

    @property
    def predicts_next_token(self) -> bool:
        """Whether only the logits of each row's last token are read."""
        signature, kinds = self.task.signature, self.classify_outputs()
        has_logits = any(
            kinds[name] is OutputKind.TOKEN_LOGITS and (output.rank, output.token_axis) == (3, 1)
            for name, output in signature.outputs.items()
        )
        return self.task_name == "text-generation" and has_logits and bool(signature.get_inputs_by_role(Ids))

    @property
    def ignores_padded_outputs(self) -> bool:
        """Whether no output is read at a position that the mask hides."""
        signature, kinds = self.task.synthesizer.signature, self.classify_outputs()
        token_outputs = {name: x for name, x in signature.outputs.items() if x.token_axis is not None}
        if not token_outputs or self.task.is_autoregressive:  # a decoder masks the encoder's padding
            return True
        # Late-interaction models, such as ColBERT, list no pooling, and read the positions that expand a query.
        is_late_interaction = self.task.assets.has_file("modules.json") and self.pool is None
        if self.task_name is None or is_late_interaction or not signature.get_inputs_by_role(Ids):
            return False
        return all(
            kinds[name] in (OutputKind.TOKEN_LOGITS, OutputKind.CLASS_LOGITS) or self._is_hidden_state(output)
            for name, output in token_outputs.items()
        )

    @property
    def pool(self) -> Pool | None:
        """The pooling that the directory declares."""
        try:
            return read_pooling(self.task.assets).pool
        except OnnxweldError:
            return None

    def _classify_output(self, name: str, output: Output) -> OutputKind:
        match output.role:
            case OutputRole.LABELS:
                return OutputKind.LABELS
            case OutputRole.PROBABILITIES:
                return OutputKind.PROBABILITIES
            case OutputRole.AUDIO:
                return OutputKind.AUDIO
            case OutputRole.BOXES if self.task_name == "object-detection":
                return OutputKind.BOXES
            case OutputRole.EMBEDDINGS if (output.width or 0) >= _MIN_EMBEDDING_WIDTH:
                return OutputKind.EMBEDDINGS if self.task_name else OutputKind.NORMALIZED
            case OutputRole.LOGITS | OutputRole.SCORES:
                return self._classify_head(name, output)
        return OutputKind.VALUES

    def _classify_head(self, name: str, output: Output) -> OutputKind:
        """Classify the output of a linear layer, which may be logits, an embedding or a regression."""
        config, width = self.task.assets.config, output.width or 0
        if self.task.is_autoregressive:
            return OutputKind.TOKEN_LOGITS
        # An exporter that names an output "logits" declares them, as a config does.
        if (self.task_name in _VOCABULARY_TASKS or name == LOGITS_NAME) and self._spans_vocabulary(width):
            return OutputKind.TOKEN_LOGITS
        if self.task_name == "question-answering" and (output.rank, output.token_axis) == (2, 1):
            return OutputKind.CLASS_LOGITS
        if self.task_name in (*_LABEL_TASKS, "object-detection"):
            # A detector has one more class, for no object.
            label_count = len(config.get("id2label") or ())
            has_label_width = width > 1 and (not label_count or width - label_count in (0, 1))
            is_softmax = config.get("problem_type") not in ("regression", "multi_label_classification")
            return OutputKind.CLASS_LOGITS if has_label_width and is_softmax else OutputKind.VALUES
        if self.task_name in _EMBEDDING_TASKS and width >= _MIN_EMBEDDING_WIDTH:
            return OutputKind.EMBEDDINGS
        may_rank_classes = 1 < width <= _MAX_UNDECLARED_CLASS_COUNT or (output.rank, output.token_axis) == (2, 1)
        is_signal = output.rank == 3 and not self.task.signature.get_inputs_by_role(Ids)  # a vector for each frame
        return OutputKind.SCORES if may_rank_classes and not is_signal else OutputKind.VALUES

    def _spans_vocabulary(self, width: int) -> bool:
        sizes = [role.row_count for role in self.task.signature.get_inputs_by_role(Ids).values()]
        low, high = _VOCABULARY_RATIOS
        return any(low * size <= width <= high * size for size in (*sizes, self._settings.get("vocab_size", -1)))

    def _is_hidden_state(self, output: Output) -> bool:
        has_hidden_size = any(output.width == self._settings.get(key, -1) for key in _HIDDEN_SIZE_KEYS)
        return output.role is OutputRole.EMBEDDINGS and (has_hidden_size or self.pool is not None)

    @property
    def _settings(self) -> Mapping[str, int]:
        return self.task.assets.generation_config  # it includes a nested text_config

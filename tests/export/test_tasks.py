import json
import subprocess
import sys

import numpy as np
import pytest

from onnxweld.assets.declared_task import get_declared_task
from onnxweld.assets.model_assets import ModelAssets
from onnxweld.config.specs import SourceSpec
from onnxweld.errors import OnnxweldError
from onnxweld.sources.export import TASKS, ReferenceRun, export_checkpoint, select_export_task
from onnxweld.sources.export.check import describe_mismatch


def write_config(tmp_path, saved_class, **config):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [saved_class], **config}))
    return ModelAssets(tmp_path)


@pytest.mark.parametrize(
    ("saved_class", "config", "task"),
    [
        ("BertModel", {}, "feature-extraction"),
        ("BertForMaskedLM", {}, "fill-mask"),
        ("BertForSequenceClassification", {}, "text-classification"),
        ("GPT2LMHeadModel", {}, "text-generation"),
        ("LlamaForCausalLM", {}, "text-generation"),
        ("Dinov2Model", {"num_channels": 3}, "image-feature-extraction"),
        ("ViTForImageClassification", {"num_channels": 3}, "image-classification"),
        ("CLIPModel", {"vision_config": {}}, "zero-shot-image-classification"),
        ("DetrForObjectDetection", {"is_encoder_decoder": True}, "object-detection"),
        ("T5ForConditionalGeneration", {"is_encoder_decoder": True}, "text2text-generation"),
        ("MarianMTModel", {"is_encoder_decoder": True}, "text2text-generation"),
        ("T5EncoderModel", {"is_encoder_decoder": True}, "feature-extraction"),
        ("BartForSequenceClassification", {"is_encoder_decoder": True}, "text-classification"),
        ("Wav2Vec2ForCTC", {}, "automatic-speech-recognition"),
    ],
)
def test_config_declares_task(tmp_path, saved_class, config, task):
    assert select_export_task(write_config(tmp_path, saved_class, **config), None).name == task


@pytest.mark.parametrize(
    ("saved_class", "preprocessor", "task", "has_decoder"),
    [
        ("WhisperForConditionalGeneration", {"sampling_rate": 16000}, "automatic-speech-recognition", True),
        ("Wav2Vec2ForCTC", {"sampling_rate": 16000}, "automatic-speech-recognition", False),
        ("Wav2Vec2ForSequenceClassification", {"sampling_rate": 16000}, "audio-classification", False),
        ("VisionEncoderDecoderModel", {"size": 384}, "image-to-text", True),
    ],
)
def test_preprocessor_determines_modality(tmp_path, saved_class, preprocessor, task, has_decoder):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    export_task = select_export_task(write_config(tmp_path, saved_class, is_encoder_decoder=has_decoder), None)
    assert (export_task.name, export_task.has_decoder) == (task, has_decoder)


def test_requested_task_overrides_declared_task(tmp_path):
    assert (
        select_export_task(write_config(tmp_path, "BertForMaskedLM"), "feature-extraction").name == "feature-extraction"
    )


@pytest.mark.parametrize(("module", "task"), [("Pooling", "feature-extraction"), ("SpladePooling", "fill-mask")])
def test_pooling_module_determines_task_of_masked_lm(tmp_path, module, task):
    (tmp_path / "modules.json").write_text(json.dumps([{"type": f"sentence_transformers.{module}", "path": "1"}]))
    assert select_export_task(write_config(tmp_path, "MPNetForMaskedLM"), None).name == task


def test_missing_config_declares_no_task(tmp_path):
    assert get_declared_task(ModelAssets(tmp_path)) is get_declared_task(ModelAssets()) is None


@pytest.mark.parametrize(
    ("saved_class", "config", "task", "message"),
    [
        ("BertForPreTraining", {}, None, "does not declare.*--task"),
        ("BertModel", {}, "text2text-generation", "encoder with a decoder"),
        ("BertModel", {}, "dancing", "no task 'dancing'"),
        ("LlamaForCausalLM", {"quantization_config": {"bits": 4}}, None, "quantized"),
    ],
)
def test_invalid_task_is_refused(tmp_path, saved_class, config, task, message):
    with pytest.raises(OnnxweldError, match=message):
        select_export_task(write_config(tmp_path, saved_class, **config), task)


@pytest.mark.parametrize(("text", "message"), [(None, "no config.json"), ("{", "as JSON"), ("[]", "JSON object")])
def test_invalid_config_is_reported(tmp_path, text, message):
    if text:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(OnnxweldError, match=message):
        select_export_task(ModelAssets(tmp_path), None)


def test_config_with_byte_order_mark_is_read(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["BertModel"]}', encoding="utf-8-sig")
    assert select_export_task(ModelAssets(tmp_path), None).name == "feature-extraction"


def test_missing_torch_error_names_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(OnnxweldError, match=r"pip install 'onnxweld\[export\]'"):
        export_checkpoint(write_config(tmp_path, "BertModel"), TASKS["feature-extraction"], SourceSpec())


def test_importing_does_not_import_torch():
    code = "import sys, onnxweld.sources.export; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("logits", (0, 2), 9, None),
        ("present.0.key", (0, 1, 2), 9, None),
        ("logits", (0, 1), 1.01, "logits is off"),
        ("logits", (0, 1), np.nan, "logits is off"),
        ("present.0.key", (0, 2, 1), 1.01, "present.0.key is off"),
    ],
)
def test_only_padded_tokens_may_differ(name, index, value, message):
    feed = {"input_ids": np.zeros((1, 3)), "attention_mask": np.array([[1, 1, 0]])}
    expected = {"logits": np.ones((1, 3, 5)), "present.0.key": np.ones((1, 3, 3, 4))}
    actual = {key: array.copy() for key, array in expected.items()}
    actual[name][index] = value
    problem = describe_mismatch(ReferenceRun(feed, expected), actual)
    assert problem is None if message is None else message in problem

"""Suggests options that would make a model faster, and finds those that had no effect."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import onnx_ir as ir

from onnxweld.analysis.convolution import get_dense_geometry
from onnxweld.assets.model_assets import ModelAssets
from onnxweld.assets.pooling import read_pooling
from onnxweld.config.specs import PrecisionSpec, RewriteSpec
from onnxweld.errors import OnnxweldError
from onnxweld.quantize.records import Quantization
from onnxweld.rewrite.events import (
    Event,
    FusedAttention,
    KernelSelected,
    PaddingMaskMatched,
    PaddingSkipped,
    filter_events,
)
from onnxweld.transforms.legalize.operators import MIN_OPSET
from onnxweld.transforms.prune.rules import SKIP_PADDING_RULE


def suggest_options(
    model: ir.Model,
    events: Sequence[Event],
    spec: RewriteSpec,
    assets: ModelAssets,
    *,
    is_part: bool,
    has_samples: bool,
) -> tuple[str, ...]:
    """Return a hint for each option that only the user can allow. `is_part` says that `model` is one of several."""
    hints, interface, declared_pool = [], spec.interface, None
    if (opset := model.opset_imports.get("", MIN_OPSET)) < MIN_OPSET:
        hints.append(f"nothing was rewritten, since opset {opset} is older than {MIN_OPSET}: export it again")
    with suppress(OnnxweldError):
        declared_pool = read_pooling(assets).pool
    if declared_pool and interface.pool and interface.pool != declared_pool:
        hints.append(f"the model's own configuration pools by {declared_pool}, not {interface.pool}")
    has_cache = any(attention.cache for attention in filter_events(events, FusedAttention))
    computes_padding = filter_events(events, PaddingMaskMatched) and not filter_events(events, PaddingSkipped)
    if computes_padding and not (has_cache or interface.skip_padding or SKIP_PADDING_RULE in spec.disabled_rules):
        pooling = ", as does --pool auto, which also outputs the embeddings" if declared_pool else ""
        hints.append(f"--skip-padding makes batches of uneven length much faster{pooling}")
    if spec.precision.quantizes_weights and not has_samples and spec.target.name == "cpu" and _is_convolutional(model):
        hints.append("--samples with a directory of images lets the convolutions be quantized too")
    if has_cache and not (interface.last_logits or interface.speculate or is_part):
        hints.append("--last-logits makes prompts faster, if only the next token is needed")
    return tuple(hints)


def find_idle_options(
    spec: RewriteSpec,
    events: Sequence[Event],
    quantization: Quantization | None,
    assets: ModelAssets,
    *,
    has_text: bool,
) -> Iterator[str]:
    """Yield each setting of `spec` that changed nothing, with the reason."""
    precision = spec.precision
    if spec.interface.padding == "right" and not any(
        x.needs_right_padding for x in filter_events(events, KernelSelected)
    ):
        yield "--padding right: no attention here is faster for it, so the model takes any padding"
    if precision.activations != PrecisionSpec().activations and precision.weights not in ("int8", "auto"):
        yield f"--activations {precision.activations}: it applies to --precision int8"
    if quantization and not quantization.layers and precision.quantizes_weights:
        yield f"--precision {precision.weights}: the model has no matrix of weights that could be quantized"
    if assets.tokenizer_name and not has_text:
        yield "--tokenizer: the model was run on no text"


def _is_convolutional(model: ir.Model) -> bool:
    """Return whether `model` has several image convolutions. A single one only cuts an image into patches."""
    geometries = filter(None, map(get_dense_geometry, model.graph))
    return sum(len(geometry.kernel_shape) > 1 and geometry.kernel_shape[0] > 1 for geometry in geometries) > 1

"""Small models written as ONNX text, and helpers that quantize and run them."""

import collections
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir

import onnxweld
from onnxweld.assets.model_assets import ModelAssets
from onnxweld.config.options import Options
from onnxweld.config.specs import BudgetSpec
from onnxweld.evaluate.budget import Budget
from onnxweld.inputs.samples import Samples
from onnxweld.quantize.context import QuantContext
from onnxweld.quantize.quantizer import Quantizer
from onnxweld.rewrite.builder import Builder
from onnxweld.rewrite.driver import Driver
from onnxweld.runtime.session import Session
from onnxweld.targets import CPU
from onnxweld.tasks.declaration import Declaration
from onnxweld.tasks.single_model import SingleModelTask
from onnxweld.transforms.schedule.rewriter import Snapshot

HEADER = '<ir_version: 10, opset_import: ["" : %d, "com.microsoft" : 1]>'


def make_normal(seed, *shape, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def parse_model(text, *, opset=18, **weights):
    proto = onnx.parser.parse_model(HEADER % opset + text)
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    return ir.from_proto(proto)


def build_linear(weight):
    in_features, out_features = weight.shape
    return parse_model(
        f"g (float[b, s, {in_features}] x) => (float[b, s, {out_features}] y) {{ y = MatMul(x, w) }}", w=weight
    )


def make_samples(**batches):
    return Samples([batches], "a test batch")


def make_context(model, target=CPU, **options):
    """Return a quantization context for the unmodified `model`, without running any phase."""
    options = Options(**{"precision": "int8"} | options)
    task = SingleModelTask("model", model, ModelAssets())
    snapshot = Snapshot(model, Driver(Builder(model, options.rewrite_spec, target)))
    return QuantContext(snapshot, task.signature, task, task, options.rewrite_spec.precision, tune=options.tune)


def quantize_model(model, samples, target=CPU, *, max_error=None, provider="cpu", **options):
    context = replace(make_context(model, target, **options), provider=provider)
    spec = BudgetSpec(level=context.precision.budget_level, max_error=max_error)
    budget = Budget(spec, Declaration(context.task, None).classify_outputs(), counts_answers=False)
    result = Quantizer(context, samples, budget).quantize()
    if result.budget_violation:
        raise onnxweld.OnnxweldError(result.budget_violation)
    return result.driver.builder.model, result.summary


def optimize_unverified(model, **options):
    """Run the full schedule on `model` without samples. Return the model and its quantization record."""
    result = onnxweld.optimize(model, **{"precision": "int8", "verify": False} | options)
    return result.model, result.report.quantization


def run_ir_model(model, **feed):
    with Session(model) as session:
        outputs = list(session.run(feed).values())
    return outputs[0] if len(outputs) == 1 else outputs


def count_operators(model):
    return collections.Counter(node.op_type for node in model.graph.all_nodes())


def get_layer_schemes(report):
    return {layer.name: layer.form for layer in report.layers}


def compute_norm_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)

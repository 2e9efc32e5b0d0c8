"""Builds the report parts that the page tests render."""

from dataclasses import replace

import onnx
import onnx_ir as ir
from graphs import EXPORTS

import onnxweld
from onnxweld.io.load import load_model
from onnxweld.quantize.records import Quantization, QuantizedLayer
from onnxweld.report.page import ReportPart
from onnxweld.report.records import Refusal, Rejection

MARKUP = "</title></svg><script>document.title='ran'</script><img src=x>\"'&amp;{{7*7}}"


def load_export(name):
    return load_model(EXPORTS / f"{name}.onnx")


def parse_model_text(text):
    return ir.from_proto(onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 18, "local": 1]>' + text))


def optimize_to_part(model, **options):
    result = onnxweld.optimize(model, verify=False, **options)
    return ReportPart("model.onnx", model, result.model, result.report, None, None)


def make_complete_part(name="block"):
    """Build a part that populates every section, with `name` as every string that comes from the model."""
    model = load_export("llama")
    for index, node in enumerate(model.graph):
        node.name = f"{name}{index}"
        for value in node.outputs:
            value.name = f"{name}{value.name}"
    part = optimize_to_part(model)
    layers = (QuantizedLayer(name, "int8", 64, 0.02), QuantizedLayer("second layer", "int4", 64, 0.01))
    report = replace(
        part.report,
        refusals=(Refusal(name, name, "a product", name),),
        rejections=(Rejection("norm", name, name),),
        assumptions=(name,),
        quantization=Quantization(precision="int8", layers=layers, kept_higher=(name,), calibrated=False),
    )
    return ReportPart(name, model, part.after, report, {"MatMul": 0.004, name: 0.001}, {"MatMul": 0.002})

"""Runs single stages of the pipeline."""

from onnxweld.config.options import Options
from onnxweld.io.load import load_model
from onnxweld.transforms.schedule.rewriter import Rewriter


def lower_without_quantizing(model, **options):
    spec = Options(**{"precision": "int8"} | options).rewrite_spec
    snapshot = Rewriter(spec).rewrite(load_model(model), lowers=False).get_specialized_snapshot()
    driver = snapshot.finish(snapshot.model)
    assert not driver.failures
    return driver.builder.model

"""Verifies a model with a sliding-window cache against the same model with a growing cache."""

import numpy as np
import onnx_ir as ir

from onnxweld.analysis.inference import Inference
from onnxweld.errors import OnnxweldError
from onnxweld.evaluate.verify.difference import compute_relative_error, get_output_tolerances
from onnxweld.graph.nodes import get_attribute
from onnxweld.inputs.synthetic import Case, Synthesizer
from onnxweld.ops import get_definition, require_operand
from onnxweld.runtime.session import Session
from onnxweld.transforms.lower.windows import WINDOW_SLACK

_DECODE_STEP_COUNT = WINDOW_SLACK + 4


def verify_windowed_cache(growing: ir.Model, windowed: ir.Model, synthesizer: Synthesizer) -> None:
    """Raise if `windowed` differs from `growing` on a prompt longer than its buffers, and on steps that evict keys."""
    layers = [node for node in windowed.graph if get_attribute(node, "sliding_window_cache")]
    capacity = get_attribute(layers[0], "local_window_size") + WINDOW_SLACK
    scenario = synthesizer.make_scenario(Case(1, capacity + 3, steps=(1,) * _DECODE_STEP_COUNT))
    padded_prompt = dict(scenario.feeds[0])
    for name in (
        str(require_operand(node, operand_name).name) for node in layers for operand_name in get_definition(node).state
    ):
        padded_prompt[name] = np.pad(padded_prompt[name], [(0, 0), (0, 0), (0, capacity), (0, 0)])
    output_names, logits = [str(x.name) for x in growing.graph.outputs if x.name not in scenario.carried.values()], []
    for model, prompt in ((growing, scenario.feeds[0]), (windowed, padded_prompt)):
        with Session(model) as session:
            steps = (
                session.run(feed, outputs=output_names, carry=scenario.carried)
                for feed in (prompt, *scenario.feeds[1:])
            )
            logits.append([step[name] for step in steps for name in output_names])
    if (error := compute_relative_error(logits[0], logits[1])) > max(
        get_output_tolerances(Inference.from_model(growing)).values()
    ):
        raise OnnxweldError(f"the sliding-window cache changes the outputs by {error:.1e}, so nothing was written")

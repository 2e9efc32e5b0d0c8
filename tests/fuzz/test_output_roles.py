"""The budget detects an error in any output, whatever its role, name, position and scale."""

import random

import numpy as np
import onnx_ir as ir
import pytest
from fuzz.seeds import make_seed_batches
from graphs import VOCABULARY_SIZE, WIDTH, Graph, add_encoder_layers, add_linear, make_token_feed

from onnxweld.analysis.signature import OutputRole
from onnxweld.assets.model_assets import ModelAssets
from onnxweld.config.specs import BudgetSpec
from onnxweld.evaluate.budget import Budget, Evaluator
from onnxweld.evaluate.sample_kinds import Sample
from onnxweld.tasks.declaration import Declaration
from onnxweld.tasks.single_model import SingleModelTask

QUICK_SEED_COUNT, LONG_SEED_COUNT, BATCH_SIZE = 10, 400, 10
NAMES = ["logits", "last_hidden_state", "scores", "embedding", "present", "output_0"]
SUPPRESSING_BIAS = np.array([0, 0, -1e9, 0, 0], np.float32)
COLUMN_COUNT = 40


def project_first_token(g, x, width):
    return add_linear(g, g.Gather(x, 0, axis=1), WIDTH, width)


HEADS = {
    "hidden states": (OutputRole.EMBEDDINGS, lambda g, x: g.LayerNormalization(x, g.weight(WIDTH))),
    "unit vector": (OutputRole.EMBEDDINGS, lambda g, x: g.LpNormalization(project_first_token(g, x, 16))),
    "vocabulary": (OutputRole.LOGITS, lambda g, x: add_linear(g, x, WIDTH, VOCABULARY_SIZE)),
    "log probabilities": (OutputRole.LOGITS, lambda g, x: g.LogSoftmax(project_first_token(g, x, 5), axis=-1)),
    "probabilities": (OutputRole.PROBABILITIES, lambda g, x: g.Softmax(add_linear(g, x, WIDTH, 5), axis=-1)),
    "classes, one suppressed": (OutputRole.SCORES, lambda g, x: project_first_token(g, x, 5) + SUPPRESSING_BIAS),
    "one score": (OutputRole.SCORES, lambda g, x: project_first_token(g, x, 1) + 100.0),
    "labels": (
        OutputRole.LABELS,
        lambda g, x: g.ArgMax(add_linear(g, x - x.mean(1), WIDTH, 9, bias=False), axis=-1, keepdims=0),
    ),
    "flags": (OutputRole.LABELS, lambda g, x: g.Greater(add_linear(g, x, WIDTH, 3, bias=False), 0.0)),
    "map": (OutputRole.VALUES, lambda g, x: add_linear(g, x, WIDTH, 12).reshape(0, 0, 3, 4)),
}
# Models that take no text: the shape of the input, and a head that ends in `COLUMN_COUNT` columns scaled by `gains`.
SIGNAL_MODELS = {
    "table": (["batch", 8], lambda g, x, gains: (x @ g.weight(8, COLUMN_COUNT)) * gains),
    "frames": (["batch", "frames", 8], lambda g, x, gains: (x @ g.weight(8, COLUMN_COUNT)) * gains),
    "normalized frames": (
        ["batch", "frames", 8],
        lambda g, x, gains: g.LayerNormalization(x @ g.weight(8, COLUMN_COUNT), gains),
    ),
    "image": (
        ["batch", 3, 6, 6],
        lambda g, x, gains: g.Conv(x, g.weight(COLUMN_COUNT, 3, 1, 1)) * gains[:, None, None],
    ),
    "input and features": (
        ["batch", 4, 4, 4],
        lambda g, x, gains: g.Concat(x, g.Conv(x, g.weight(COLUMN_COUNT, 4, 1, 1)) * gains[:, None, None], axis=1),
    ),
}


def build_text_model(seed, heads, corrupted=None):
    """Return an encoder with `heads`, of which the one named `corrupted` reads its channels in reverse."""
    g = Graph(seed=seed)
    states, _ = add_encoder_layers(g, layers=1)
    reverse = np.arange(WIDTH)[::-1].copy()
    inputs = {name: g.Gather(states, reverse, axis=2) if name == corrupted else states for name in heads}
    return g.model(**{name: HEADS[head][1](g, inputs[name]) for name, head in heads.items()})


def build_signal_model(seed, name, output_name, gains):
    g, (shape, build_head) = Graph(seed=seed), SIGNAL_MODELS[name]
    return g.model(**{output_name: build_head(g, g.input("x", shape), gains.astype(np.float32))})


def find_outputs_over_budget(task, candidate, feeds):
    budget = Budget(BudgetSpec(), Declaration(task, None).classify_outputs())
    evaluation = Evaluator(task, list(map(Sample, feeds)), budget).evaluate_task(
        task.with_candidate(ir.from_proto(candidate))
    )
    return {check.output for check in evaluation.checks if check.budget_used > 1}


def make_task(model):
    return SingleModelTask("model", ir.from_proto(model), ModelAssets())


@pytest.mark.parametrize("seeds", make_seed_batches(QUICK_SEED_COUNT, LONG_SEED_COUNT, BATCH_SIZE), ids=str)
def test_budget_detects_corrupted_output_of_any_role(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        heads = dict(zip(rng.sample(NAMES, 3), rng.sample(sorted(HEADS), 3), strict=True))
        model, corrupted = build_text_model(seed, heads), rng.choice(sorted(heads))
        task = make_task(model)
        assert [output.role for output in task.signature.outputs.values()] == [HEADS[x][0] for x in heads.values()]
        feeds = [make_token_feed(model, batch=8, seed=index) for index in range(2)]
        assert find_outputs_over_budget(task, build_text_model(seed, heads, corrupted), feeds) == {corrupted}, seed


@pytest.mark.parametrize("seeds", make_seed_batches(QUICK_SEED_COUNT, LONG_SEED_COUNT, BATCH_SIZE), ids=str)
def test_budget_detects_corrupted_column_of_any_scale(seeds):
    for seed in seeds:
        rng, name = np.random.default_rng(seed), list(SIGNAL_MODELS)[seed % len(SIGNAL_MODELS)]
        output_name, gains = str(rng.choice(NAMES)), 10.0 ** rng.uniform(-4, 4, COLUMN_COUNT)
        task = make_task(build_signal_model(seed, name, output_name, gains))
        shape = [{"batch": 32, "frames": 5}.get(size, size) for size in SIGNAL_MODELS[name][0]]
        feeds = [{"x": rng.standard_normal(shape, np.float32)}]
        column = rng.choice([gains.argmin(), gains.argmax(), rng.integers(COLUMN_COUNT)])
        for factor, expected in ((1.01, set()), (1.5, {output_name})):
            candidate = build_signal_model(
                seed, name, output_name, gains * np.where(np.arange(COLUMN_COUNT) == column, factor, 1)
            )
            assert find_outputs_over_budget(task, candidate, feeds) == expected, (seed, name, factor)

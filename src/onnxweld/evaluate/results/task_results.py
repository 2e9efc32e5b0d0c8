"""Holds a candidate to its budget on samples, and describes the results that change."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from onnxweld.analysis.signature import Output, OutputRole
from onnxweld.assets.model_assets import ModelAssets
from onnxweld.errors import OnnxweldError
from onnxweld.evaluate.budget import Budget, Evaluation, make_acceptance_evaluator
from onnxweld.evaluate.results.answers import OutputPairs, compare_answers
from onnxweld.evaluate.results.records import Figure, TaskResults, compare_texts
from onnxweld.evaluate.rows import pool_tokens
from onnxweld.graph.nodes import Array, Feed
from onnxweld.inputs.samples import Samples
from onnxweld.tasks.declaration import Declaration
from onnxweld.tasks.task import Task

_MAX_GENERATED_SAMPLES = 64  # for a language model, whose replies have no natural end


def compare_results(reference: Task, candidate: Task, samples: Samples, budget: Budget) -> TaskResults:
    evaluator = make_acceptance_evaluator(reference, samples, budget)
    if len(evaluator.samples) != len(samples.feeds):  # batches were split into rows
        samples = Samples([sample.feed for sample in evaluator.samples], samples.origin)
    signature, pool = reference.signature, Declaration(reference, None).pool or "mean"
    outputs_by_model: tuple[list[Feed], list[Feed]] = [], []

    def collect_outputs(*rows_by_model: Feed) -> None:
        for outputs, rows in zip(outputs_by_model, rows_by_model, strict=True):
            outputs.append({name: _reduce_rows(x, signature.outputs[name], pool) for name, x in rows.items()})

    results = TaskResults(tuple(_make_figures(evaluator.evaluate_task(candidate, on_sample=collect_outputs))))
    names = samples.display_names or [f"sample {index + 1}" for index in range(len(samples.feeds))]
    detokenize = _get_detokenizer(reference.assets)
    if not reference.can_generate(samples):
        return results + compare_answers(
            OutputPairs(outputs_by_model, signature, samples, names, reference.assets, detokenize)
        )
    feeds = samples.feeds if reference.is_autoregressive else samples.feeds[:_MAX_GENERATED_SAMPLES]
    tasks = (evaluator.reference, candidate.align_with(evaluator.reference))
    first, second = (_generate_texts(task, feeds, detokenize) for task in tasks)
    return results + compare_texts("replies" if reference.is_autoregressive else "greedy replies", names, first, second)


def _make_figures(evaluation: Evaluation) -> Iterator[Figure]:
    """Yield each metric of each output, on the kind of input where it is worst, and the count of changed answers."""
    has_several_outputs = len({check.output for check in evaluation.checks}) > 1
    checks = sorted(evaluation.checks, key=lambda check: (check.output, check.metric))
    for (output, metric), group in groupby(checks, lambda check: (check.output, check.metric)):
        worst = max(group, key=lambda check: check.error)
        figure = Figure(f"{metric} of {output}" if has_several_outputs else metric, worst.error, None, worst.budget)
        yield replace(figure, worst_kind=worst.kind or None)
    if (answers := evaluation.answers) and (answers.are_tokens or answers.budget is not None):
        name = "changed top tokens" if answers.are_tokens else "changed answers"
        yield Figure(name, answers.changed, answers.total, answers.budget)


def _generate_texts(task: Task, feeds: Sequence[Feed], detokenize: Callable[[Sequence[int]], str]) -> list[str]:
    with task.open() as runner:
        return [detokenize(runner.generate(feed)).strip() for feed in feeds]


def _get_detokenizer(assets: ModelAssets) -> Callable[[Sequence[int]], str]:
    try:
        tokenizer = assets.tokenizer
    except OnnxweldError:  # a model that takes no text may have a tokenizer of any format
        tokenizer = None
    return tokenizer.decode if tokenizer else lambda ids: " ".join(map(str, ids))


def _reduce_rows(rows: Array, output: Output, pool: str) -> Array:
    """Return what the answers need of `rows`: not the vector of each token, nor the logits of a vocabulary."""
    if output.role is OutputRole.EMBEDDINGS:
        return pool_tokens(rows, pool)[None]
    is_vocabulary = output.role is OutputRole.LOGITS and output.rank == 3
    is_unused = is_vocabulary or output.role in (OutputRole.VALUES, OutputRole.AUDIO, OutputRole.CACHE)
    return rows[:1, :1].copy() if is_unused else rows

"""Sorts samples into kinds, each of which must meet the budget by itself."""

from dataclasses import dataclass

from onnxweld.graph.nodes import Feed
from onnxweld.inputs.builtin import LONG_TEXT_KIND
from onnxweld.inputs.samples import Samples
from onnxweld.inputs.token_feeds import count_tokens, split_batch
from onnxweld.tasks.task import Task

_KIND_BY_MAX_TOKENS = {4: "a word or two", 32: "short inputs", 512: "inputs of medium length"}


@dataclass(frozen=True)
class Sample:
    feed: Feed
    kind: str = ""


def classify_samples(samples: Samples, task: Task) -> list[Sample]:
    """Split `samples` into single rows, each with its kind. Texts of unknown kinds are classified by length."""
    classified = []
    for index, batch in enumerate(samples.feeds):
        # A synthetic batch tests its padding, and a model for right padding would refuse a padded row by itself.
        for feed in [batch] if samples.is_synthetic else split_batch(batch, task.entry, task.signature):
            token_count = count_tokens(feed, task.signature)
            by_length = next(
                (kind for limit, kind in _KIND_BY_MAX_TOKENS.items() if token_count <= limit), LONG_TEXT_KIND
            )
            classified.append(Sample(feed, samples.kinds[index] if samples.kinds else by_length * samples.is_text))
    has_one_kind = len({sample.kind for sample in classified}) == 1
    return [Sample(sample.feed) for sample in classified] if has_one_kind else classified

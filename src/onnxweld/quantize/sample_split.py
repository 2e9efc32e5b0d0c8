"""Splits the samples at random into those that calibrate, those that guide the search, and those that test it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, cycle, product, takewhile

import numpy as np

from onnxweld.evaluate.sample_kinds import Sample, classify_samples
from onnxweld.graph.nodes import Feed
from onnxweld.inputs.builtin import LONG_TEXT_KIND
from onnxweld.inputs.samples import Samples
from onnxweld.inputs.token_feeds import batch_feeds, count_tokens, slice_tokens
from onnxweld.quantize.context import QuantContext

_SEED = 0
_HELD_OUT_DIVISOR = 5
_CALIBRATION_TOKENS = 12_000
_HELD_OUT_TOKENS = 3_000  # of each kind, for the search and again for the test
_MAX_CALIBRATION_LENGTH = 512
_MAX_MEDIA_TOKENS = 1000  # the most that an image or a recording counts for
_MAX_AUTOREGRESSIVE_SAMPLES = 128  # each takes a run for every generated token
_MEMORY_BOUND_TOKENS = 64
_LARGE_MODEL_DIVISOR = 16  # a partitioned model gets this many times fewer tokens
_PREFIX_COUNT, _PREFIX_LENGTHS = 200, range(2, 33)


@dataclass(frozen=True)
class SampleSplit:
    calibration: Sequence[Feed] = ()
    search: Sequence[Sample] = ()  # empty if no kind has two samples
    test: Sequence[Sample] = ()


def split_samples(samples: Samples, context: QuantContext) -> SampleSplit:
    """Give a fifth of each kind of `samples` to the test, a fifth to the search, and the rest to calibration.

    The only sample of a kind goes to the test. Synthetic samples calibrate nothing.
    """
    samples_by_kind: dict[str, list[Sample]] = defaultdict(list)
    for sample in classify_samples(samples, context.task):
        samples_by_kind[sample.kind].append(sample)
    divisor, random = _LARGE_MODEL_DIVISOR if context.is_large else 1, np.random.default_rng(_SEED)
    calibration, search, test = list[Sample](), list[Sample](), list[Sample]()
    for group in samples_by_kind.values():
        shuffled = [group[index] for index in random.permutation(len(group))]
        if context.is_large:
            shuffled = [Sample(truncate_feed(sample.feed, context), sample.kind) for sample in shuffled]
        if context.task.is_autoregressive:
            shuffled = shuffled[: _MAX_AUTOREGRESSIVE_SAMPLES // len(samples_by_kind)]
        count = -(-len(shuffled) // (2 if samples.is_synthetic else _HELD_OUT_DIVISOR))
        test += _subsample(shuffled[:count], _HELD_OUT_TOKENS // divisor, context, samples)
        search += _subsample(shuffled[count : 2 * count], _HELD_OUT_TOKENS // divisor, context, samples)
        calibration += [Sample(truncate_feed(sample.feed, context)) for sample in shuffled[2 * count :]]
    calibration = _subsample(calibration, _CALIBRATION_TOKENS // divisor, context, samples)
    # Otherwise the last layers would see one token of each text, and most often a full stop.
    if context.spec.interface.last_logits and not context.task.is_autoregressive and not samples.is_synthetic:
        prefix_count = _PREFIX_COUNT // (4 if context.is_large else 1)
        calibration += _sample_prefixes(calibration, prefix_count, context)
        search += _sample_prefixes(search, prefix_count // 2, context)
        test += _sample_prefixes(test, prefix_count // 2, context)
    return SampleSplit(batch_short_feeds([sample.feed for sample in calibration], context), search, test)


def truncate_feed(feed: Feed, context: QuantContext, length: int = _MAX_CALIBRATION_LENGTH) -> Feed:
    return slice_tokens(feed, context.task.entry, context.task.signature, 0, length) or feed


def batch_short_feeds(feeds: Sequence[Feed], context: QuantContext) -> list[Feed]:
    """Batch the short `feeds` of equal length: each takes as long as a batch, since reading the weights dominates."""
    task = context.task
    if not context.takes_batches or task.is_autoregressive or context.precision.activations == "tensor":
        return list(feeds)
    is_short = [count_tokens(feed, task.signature) <= _MEMORY_BOUND_TOKENS for feed in feeds]
    long_feeds = [feed for feed, short in zip(feeds, is_short, strict=True) if not short]
    return batch_feeds(list(compress(feeds, is_short)), task.entry, task.signature) + long_feeds


def _sample_prefixes(samples: Sequence[Sample], count: int, context: QuantContext) -> list[Sample]:
    """Return up to `count` short prefixes of `samples`."""
    entry, signature = context.task.entry, context.task.signature
    lengths = [_PREFIX_LENGTHS[index * 7 % len(_PREFIX_LENGTHS)] for index in range(count)]
    sources = [
        x for x in samples if x.kind != LONG_TEXT_KIND and count_tokens(x.feed, signature) > _PREFIX_LENGTHS.start
    ]
    prefixes, common_lengths = [], _measure_common_prefixes(samples, context)
    for index, length in dict.fromkeys(zip(cycle(range(len(sources))), lengths)):
        sample = sources[index]
        stop = length + common_lengths.get(sample.kind, 0)
        if stop < count_tokens(sample.feed, signature) and (
            feed := slice_tokens(sample.feed, entry, signature, 0, stop)
        ):
            prefixes.append(Sample(feed, sample.kind))
    return prefixes


def _measure_common_prefixes(samples: Sequence[Sample], context: QuantContext) -> dict[str, int]:
    """Return, by kind, the token count that all `samples` begin with, as a system prompt. No prompt ends inside it."""
    ids_by_kind: dict[str, list[list[int]]] = defaultdict(list)
    for sample, sequence in product(samples, context.task.signature.sequences[:1]):
        ids_by_kind[sample.kind].append(sample.feed[sequence.input].ravel().tolist())
    return {
        kind: len(list(takewhile(lambda column: len(set(column)) == 1, zip(*ids, strict=False))))
        for kind, ids in ids_by_kind.items()
        if len(ids) > 1
    }


def _subsample(group: list[Sample], max_tokens: int, context: QuantContext, samples: Samples) -> list[Sample]:
    """Return about `max_tokens` tokens of `group`, taken at even steps, and a few images or recordings in any case."""
    token_count = sum(count_tokens(sample.feed, context.task.signature) for sample in group)
    min_count = 1 if samples.is_text else max(max_tokens // _MAX_MEDIA_TOKENS, 1)
    count = min(max(len(group) * max_tokens // max(token_count, 1), min_count), len(group))
    return [group[index * len(group) // count] for index in range(count)]

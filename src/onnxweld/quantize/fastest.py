"""Times candidate models against each other, for `--precision auto`, `--tune` and `--fast`."""

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import onnx_ir as ir

from onnxweld.graph.nodes import Array, Feed
from onnxweld.inputs.token_feeds import count_tokens, slice_tokens
from onnxweld.progress import Stage, report_stage
from onnxweld.quantize.context import QuantContext
from onnxweld.runtime.timing import SupportsTiming, measure_interleaved

_MIN_SECONDS, _MAX_SECONDS = 0.2, 4  # for each candidate on each workload
_NOISE_MARGIN = 0.1  # a smaller lead may be noise, if it rests on a few slow runs
_RETIMED_RUNS = 12
_MIN_SPEEDUP = 0.02  # of a later candidate over an earlier one


def select_fastest_model(context: QuantContext, models: Sequence[ir.Model], feeds: Sequence[Feed]) -> int:
    """Return the index of the fastest of `models`.

    The measure is the geometric mean over the median of `feeds`, the longest and, with a cache, a single token.
    """
    task = context.task
    by_length = sorted(feeds, key=lambda feed: count_tokens(feed, task.signature))
    workloads = [by_length[len(feeds) // 2], by_length[-1]]
    if task.signature.carried and (single_token := slice_tokens(by_length[-1], task.entry, task.signature, 0, 1)):
        workloads.append(single_token)
    report_stage(Stage.TIME_CANDIDATES)
    with ExitStack() as stack:
        runners = [stack.enter_context(context.open_candidate(model)) for model in models]
        times = _measure_times(runners, workloads, [_MIN_SECONDS] * len(workloads))
        best, second, *_ = *np.sort(_compute_scores(times)), np.inf
        durations = np.clip(_RETIMED_RUNS * times.mean(axis=1), _MIN_SECONDS, _MAX_SECONDS)
        if second - best < _NOISE_MARGIN and durations.max() > _MIN_SECONDS:
            times = _measure_times(runners, workloads, durations.tolist())
    return int(np.argmin(_compute_scores(times)))


def _measure_times(runners: Sequence[SupportsTiming], workloads: Sequence[Feed], durations: Sequence[float]) -> Array:
    """Return the median seconds of one run, [workloads, runners]."""
    rounds = (
        measure_interleaved(runners, feed, seconds=x * len(runners))
        for feed, x in zip(workloads, durations, strict=True)
    )
    return np.array([[timing.median_ms / 1000 for timing in timings] for timings in rounds])


def _compute_scores(times: Array) -> Array:
    return np.asarray(np.log(times).mean(axis=0) + _MIN_SPEEDUP * np.arange(times.shape[1]))

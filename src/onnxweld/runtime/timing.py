"""Measures sessions in round-robin order, so that drift in the machine's speed affects all of them equally."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from onnxweld.graph.nodes import Feed

_WARM_UP_RUNS = 2  # the runtime plans its memory in the first run, and allocates that plan in the second
_MIN_ROUNDS = 3
_TARGET_ROUND_COUNT = 10
_MAX_TIME_SLICE = 0.1  # seconds


class SupportsTiming(Protocol):
    """A model whose latency can be measured."""

    def time(self, feed: Feed, repeats: int) -> list[float]:
        """Run `repeats` times on `feed`, and return each latency in seconds."""


@dataclass(frozen=True)
class Timing:
    """The latency of one run. `spread_ms` is the interquartile range."""

    median_ms: float
    spread_ms: float
    run_count: int


def measure_interleaved(
    sessions: Sequence[SupportsTiming], feed: Feed | Sequence[Feed], *, seconds: float
) -> list[Timing]:
    """Measure `sessions` for about `seconds` in total, after a warm-up and for at least three rounds.

    `feed` is the input of all sessions, or one input per session if their interfaces differ.
    """
    feeds = [feed] * len(sessions) if isinstance(feed, Mapping) else feed
    candidates = list(zip(sessions, feeds, strict=True))
    if not candidates:
        return []
    time_slice = min(_MAX_TIME_SLICE, seconds / len(candidates) / _TARGET_ROUND_COUNT)
    repeats = [
        max(1, math.floor(time_slice / session.time(inputs, _WARM_UP_RUNS)[-1])) for session, inputs in candidates
    ]

    latencies: list[list[float]] = [[] for _ in candidates]
    deadline, round_index = time.monotonic() + seconds, 0
    while round_index < _MIN_ROUNDS or time.monotonic() < deadline:
        for position in range(len(candidates)):
            index = (round_index + position) % len(candidates)  # rotate which session runs first
            session, inputs = candidates[index]
            latencies[index] += session.time(inputs, repeats[index])
        round_index += 1
    return [_summarize_latencies(runs) for runs in latencies]


def _summarize_latencies(seconds: list[float]) -> Timing:
    lower_quartile, median, upper_quartile = np.percentile(seconds, [25, 50, 75]) * 1000
    return Timing(float(median), float(upper_quartile - lower_quartile), len(seconds))

"""The feeds on which a model is calibrated and evaluated."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnxweld.graph.nodes import Feed


@dataclass(frozen=True)
class Samples:
    feeds: Sequence[Feed]
    origin: str  # completes "measured on ..."
    kinds: Sequence[str] = ()  # the category of each feed, if known
    is_text: bool = False
    is_synthetic: bool = False  # generated data, which is unsuitable for calibration
    is_random: bool = False  # noise, whose distribution differs from that of real inputs
    display_names: Sequence[str] = ()  # the text or file name of each feed
    labels: Sequence[object] = ()  # the ground truth of each feed, or None
    queries: Sequence[str] = ()  # the first text of each feed that is a pair

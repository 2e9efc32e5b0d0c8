"""Events that rewrites emit. The report is built from these alone."""

from collections.abc import Iterable
from dataclasses import dataclass

from onnxweld.analysis.assumptions import Assumption


@dataclass(frozen=True)
class RewriteSite:
    """One application of a rule. Runs are deterministic, so it identifies the same rewrite in the next run."""

    rule: str
    node: str


@dataclass(frozen=True)
class RuleApplied:
    site: RewriteSite


@dataclass(frozen=True)
class FusedAttention:
    """An attention subgraph that was lifted to SDPA. Its fields are those of the report's `attention` entries."""

    node: str  # the label of the Softmax
    kernel: str  # provisional, until lowering emits `KernelSelected`
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    softcap: float
    mask: str
    cache: bool


@dataclass(frozen=True)
class PaddingMaskMatched:
    """A lifted attention subgraph reads a padding mask."""


@dataclass(frozen=True)
class KernelSelected:
    origin: str  # `Sdpa.origin`
    kernel: str
    needs_right_padding: bool = False

    @property
    def softmax_label(self) -> str:
        """The `FusedAttention.node` that this kernel implements."""
        return f"Softmax '{self.origin}'"


@dataclass(frozen=True)
class KernelDecomposed:
    """An attention kernel of the input model was decomposed into a Softmax subgraph."""


@dataclass(frozen=True)
class LongSequenceBranchAdded:
    """An If node was added that selects another implementation for long sequences."""

    token_threshold: int  # the branch is taken above this sequence length


@dataclass(frozen=True)
class PaddingSkipped:
    pass


@dataclass(frozen=True)
class AssumptionMade:
    assumption: Assumption


type Event = (
    RuleApplied
    | FusedAttention
    | PaddingMaskMatched
    | KernelSelected
    | KernelDecomposed
    | LongSequenceBranchAdded
    | PaddingSkipped
    | AssumptionMade
)


def filter_events[E](events: Iterable[Event], event_type: type[E]) -> list[E]:
    return [event for event in events if isinstance(event, event_type)]


def collect_assumptions(events: Iterable[Event]) -> list[Assumption]:
    return list(dict.fromkeys(event.assumption for event in filter_events(events, AssumptionMade)))

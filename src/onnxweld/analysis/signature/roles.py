"""The description of a model's interface. It refers to values by name, so it holds for every rewritten copy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from onnxweld.algebra.dims import Dim
from onnxweld.graph.nodes import Array, Feed

MASKING_BIAS = -1e3  # an additive mask excludes a key with this value or less
MIN_TABLE_ROWS = 2  # assumed for a lookup table whose size is unknown


@dataclass(frozen=True)
class Ids:
    """Token ids."""

    row_count: int  # the row count of the table that they index
    pad_id: int | None = None  # set if attention masks the tokens with this id


@dataclass(frozen=True)
class Segments:
    """Token type ids."""

    row_count: int


@dataclass(frozen=True)
class Positions:
    """Position ids."""

    row_count: int | None = None  # None if they are converted to angles


@dataclass(frozen=True)
class PaddingMask:
    """A mask of padding. A key is real if any query may attend to it. The batch is on axis 0, unless the tokens are."""

    real: float = 1  # the value at a real token
    padded: float = 0
    token_axis: int = -1

    @property
    def is_additive(self) -> bool:
        return self.padded <= MASKING_BIAS


@dataclass(frozen=True)
class Lengths:
    """The count of real tokens at the start of each row."""


@dataclass(frozen=True)
class Past:
    """A cache that grows with each token."""

    present: str | None  # the output that extends it, unless that was removed
    axis: int
    new_tokens: Dim
    is_attended: bool = False  # attention reads the extended tensor as keys or values


@dataclass(frozen=True)
class Memory:
    """Keys or values that attention reads unchanged, such as an encoder's."""


@dataclass(frozen=True)
class State:
    """A fixed-size tensor that is carried from step to step."""

    present: str


@dataclass(frozen=True)
class Switch:
    """A single boolean, such as the one that selects a merged decoder's branch."""


@dataclass(frozen=True)
class Features:
    """Any other floating-point data."""


type InputRole = Ids | Segments | Positions | PaddingMask | Lengths | Past | Memory | State | Switch | Features


@dataclass(frozen=True)
class TokenSequence:
    """An input with one id or one vector for each token."""

    input: str
    batch_axis: int = 0
    token_axis: int = 1
    padding: str | None = None  # the input that marks the real tokens: a mask, lengths, or the ids themselves


class OutputRole(Enum):
    LOGITS = "logits"  # over a vocabulary
    PROBABILITIES = "probabilities"
    EMBEDDINGS = "embeddings"  # produced by a norm
    SCORES = "scores"  # vectors that may be logits or embeddings, since a linear head produces either
    AUDIO = "audio"  # samples along the last axis
    BOXES = "boxes"  # four coordinates between 0 and 1 for each of a detector's candidates
    VALUES = "values"  # images, masks and other tensors without a feature axis
    LABELS = "labels"  # integers, booleans and strings
    CACHE = "cache"  # or fixed-size state


@dataclass(frozen=True)
class Output:
    """The role of an output, and its axes that correspond to a token sequence."""

    role: OutputRole
    rank: int | None
    width: int | None = None  # the size of the last axis
    sequence: TokenSequence | None = None  # the sequence whose batch axis it shares
    batch_axis: int | None = None
    token_axis: int | None = None


@dataclass(frozen=True)
class Signature:
    """The roles of a model's inputs and outputs."""

    inputs: Mapping[str, InputRole | None]  # the required inputs; None if the role is unknown
    outputs: Mapping[str, Output]
    sequences: Sequence[TokenSequence]

    def get_inputs_by_role[R](self, role: type[R]) -> dict[str, R]:
        return {name: input_role for name, input_role in self.inputs.items() if isinstance(input_role, role)}

    @property
    def carried(self) -> dict[str, str]:
        """The output of the previous step that each cache or state input takes, by input name."""
        caches = ((name, role) for name, role in self.inputs.items() if isinstance(role, Past | State))
        return {name: role.present for name, role in caches if role.present}

    @property
    def padding_inputs(self) -> list[str]:
        """The names of the inputs that distinguish real tokens from padding."""
        return [
            name
            for name, role in self.inputs.items()
            if isinstance(role, PaddingMask | Lengths) or (isinstance(role, Ids) and role.pad_id is not None)
        ]

    def find_sequence(self, name: str) -> TokenSequence | None:
        """Return the sequence for which the input `name` holds the tokens or the padding."""
        return next((sequence for sequence in self.sequences if name in (sequence.input, sequence.padding)), None)

    def get_token_mask(self, name: str, feed: Feed) -> Array:
        """Return a boolean [batch, tokens] mask from the padding input `name`. It may also cover a cache."""
        role, array, sequence = self.inputs[name], feed[name], self.find_sequence(name)
        if isinstance(role, Ids):
            return np.asarray((array.T if sequence and sequence.batch_axis else array) != role.pad_id)
        if isinstance(role, Lengths):
            width = feed[sequence.input].shape[sequence.token_axis] if sequence else array.max(initial=0)
            return np.asarray(np.arange(width) < array.reshape(-1, 1))
        assert isinstance(role, PaddingMask)
        is_real = array > MASKING_BIAS if role.is_additive else (array != 0) == bool(role.real)
        is_real = np.moveaxis(is_real, role.token_axis, -1)
        return np.atleast_2d(is_real.any(axis=tuple(range(1, is_real.ndim - 1))))

    def get_output_mask(self, output: str, shape: Sequence[int], feed: Feed) -> Array:
        """Return a mask of the elements of `output` that belong to real tokens. It broadcasts against `shape`."""
        description, all_true = self.outputs[output], np.ones((1,) * len(shape), bool)
        sequence, batch_axis, token_axis = description.sequence, description.batch_axis, description.token_axis
        if sequence is None or sequence.padding is None or batch_axis is None or token_axis is None:
            return all_true
        is_real, token_count = self.get_token_mask(sequence.padding, feed), shape[token_axis]
        past_length = max(
            (feed[name].shape[past.axis] for name, past in self.get_inputs_by_role(Past).items() if name in feed),
            default=0,
        )
        end = min(past_length + feed[sequence.input].shape[sequence.token_axis], is_real.shape[1])
        if len(shape) != description.rank or token_count > end or len(is_real) not in (1, shape[batch_axis]):
            return all_true
        other_axes = tuple(axis for axis in range(len(shape)) if axis not in (batch_axis, token_axis))
        is_real = is_real[:, end - token_count : end]
        return np.expand_dims(is_real if batch_axis < token_axis else is_real.T, other_axes)

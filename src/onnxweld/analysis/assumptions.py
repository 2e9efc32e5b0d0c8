"""The assumptions of rewrites, in terms of the model's inputs. Each has a description and can be tested on a feed."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Literal

import numpy as np

from onnxweld.algebra.dims import Dim, get_terms
from onnxweld.algebra.shape_env import SizeAssumption, apply_function
from onnxweld.analysis.inference import Inference
from onnxweld.analysis.signature import Lengths, Memory, PaddingMask, Past, Positions, Segments, Signature
from onnxweld.graph.nodes import Feed

_MAX_FEATURE_VALUE = 10  # normalized features stay below this, and scores grow with its square
_BATCH_SIZE, _LENGTH = "batch size", "length"


@dataclass(frozen=True)
class InputAxis:
    input: str
    axis: int
    label: str = field(default="", compare=False)  # what the axis measures, if that is known
    input_index: int = field(default=0, compare=False)  # descriptions list the inputs in the model's order


@dataclass(frozen=True)
class SizeFormula:
    function: Literal["+", "*", "min", "max", "floor", "quotient", "broadcast"]
    left: Size
    right: Size


type Size = int | InputAxis | SizeFormula
type _Relation = tuple[Size, Literal["==", "<="], Size]


@dataclass(frozen=True)
class SizeCondition:
    left: Size
    relation: Literal["==", "<="]
    right: Size
    scope: str  # the name of the graph in which it is relied on
    involves_later_cache: bool  # each layer has such a condition, and they share one guard

    @property
    def text(self) -> str:
        return "; ".join(_describe_size_conditions([self]))

    def get_equal_axes(self) -> tuple[InputAxis, InputAxis] | None:
        """Return the two axes if the condition is their equality, after removing the addends common to both sides."""
        return _get_axis_pair(self.left, self.right) if self.relation == "==" else None

    def is_broken_by(self, feed: Feed) -> bool:
        left, right = _evaluate_size(self.left, feed), _evaluate_size(self.right, feed)
        return left > right or (self.relation == "==" and left != right)


@dataclass(frozen=True)
class BinaryMask:
    input: str
    scope: str

    @property
    def text(self) -> str:
        return f"{self.input} holds only 0 and 1"

    def is_broken_by(self, feed: Feed) -> bool:
        return not np.isin(feed[self.input], (0, 1)).all()


@dataclass(frozen=True)
class PooledTokenSeesKey:
    """The token that a causal classifier pools, the last of `ids` other than `pad_id`, is not left padding.

    It implies that `ids` and `mask` have one batch size.
    """

    ids: str
    pad_id: int
    mask: str
    scope: str

    @property
    def text(self) -> str:
        return f"the last token of {self.ids} other than {self.pad_id} is not left padding in {self.mask}"

    def is_broken_by(self, feed: Feed) -> bool:
        ids, mask = feed[self.ids], feed[self.mask]
        pooled_indices = ((ids != self.pad_id) * np.arange(ids.shape[1])).max(axis=1, initial=0)
        return len(ids) != len(mask) or bool((pooled_indices < (mask != 0).argmax(axis=1)).any())


@dataclass(frozen=True)
class ScoresAboveFill:
    """Attention scores stay far above the `fill` that replaces masked scores. Each layer has a guard for it."""

    fill: float

    @property
    def text(self) -> str:
        return f"attention scores far above {self.fill:g}, the fill of masked scores"

    def is_broken_by(self, feed: Feed) -> bool:
        """Return whether `feed` has float inputs large enough to trip the guard. The exact bound depends on weights."""
        return any(array.dtype.kind == "f" and (array > _MAX_FEATURE_VALUE).any() for array in feed.values())


@dataclass(frozen=True)
class NotEmpty:
    text = "the batch has at least one sample, and each text has at least one token"

    def is_broken_by(self, feed: Feed) -> bool:
        return any(0 in array.shape[:2] for array in feed.values())


@dataclass(frozen=True)
class ValueAssumption:
    """An assumption about intermediate values, which cannot be tested on the model's inputs."""

    text: str

    def is_broken_by(self, feed: Feed) -> bool:
        return False


GuardedAssumption = SizeCondition | BinaryMask | PooledTokenSeesKey
type Assumption = GuardedAssumption | ScoresAboveFill | NotEmpty | ValueAssumption
MASKED_ROWS_UNREAD = ValueAssumption("results at padded positions are not used: they stay finite, but may differ")


BIAS_IS_PAIRWISE = ValueAssumption("a bias that is computed from the tokens depends on its own query and key alone")


def make_size_condition(assumed: SizeAssumption, inference: Inference, signature: Signature) -> SizeCondition:
    left, right = (_convert_to_size(side, inference, signature) for side in (assumed.left, assumed.right))
    return SizeCondition(
        left, assumed.relation, right, str(inference.graph.name), _involves_later_cache(left, right, signature)
    )


def _involves_later_cache(left: Size, right: Size, signature: Signature) -> bool:
    """Return whether `left` or `right` involves a cache other than the first `Past` and the first `Memory` input."""
    later_names = {name for role in (Past, Memory) for name in list(signature.get_inputs_by_role(role))[1:]}
    return bool(signature.carried) and any(
        axis.input in later_names for side in (left, right) for axis in find_input_axes(side)
    )


def find_input_axes(size: Size) -> list[InputAxis]:
    if isinstance(size, SizeFormula):
        return list(dict.fromkeys(find_input_axes(size.left) + find_input_axes(size.right)))
    return [size] if isinstance(size, InputAxis) else []


def substitute_axes(size: Size, replacements: Mapping[InputAxis, InputAxis]) -> Size:
    """Return `size` with `replacements` applied, and with `min(a, a)` and the like reduced to `a`."""
    if isinstance(size, int):
        return size
    if isinstance(size, InputAxis):
        return replacements.get(size, size)
    left, right = (substitute_axes(operand, replacements) for operand in (size.left, size.right))
    if size.function in ("min", "max", "broadcast") and have_same_addends(left, right):
        return left
    return SizeFormula(size.function, left, right)


def have_same_addends(left: Size, right: Size) -> bool:
    return Counter(_list_addends(left)) == Counter(_list_addends(right))


def _cancel_addends(left: Size, right: Size) -> tuple[Size, Size]:
    """Return `left` and `right` without the addends that they have in common."""
    left_addends, right_addends = Counter(_list_addends(left)), Counter(_list_addends(right))
    left, right = (
        reduce(partial(SizeFormula, "+"), list(addends.elements()) or [0])
        for addends in (left_addends - right_addends, right_addends - left_addends)
    )
    return left, right


def _get_axis_pair(left: Size, right: Size) -> tuple[InputAxis, InputAxis] | None:
    left, right = _cancel_addends(left, right)
    return (left, right) if isinstance(left, InputAxis) and isinstance(right, InputAxis) else None


def _list_addends(size: Size) -> list[Size]:
    if isinstance(size, SizeFormula) and size.function == "+":
        return _list_addends(size.left) + _list_addends(size.right)
    return [size]


def _convert_to_size(dim: Dim, inference: Inference, signature: Signature) -> Size:
    """Return `dim` as a formula over input axes, which stays valid for every copy of the model."""

    def convert_atom(name: str) -> Size:
        definition = inference.shape_env.symbols[name].definition
        if definition is None:
            value, axis = inference.origins[name]
            input_name = str(value.name)
            label = _get_axis_label(input_name, axis, inference.shape_env.symbols[name].axis_and_rank[1], signature)
            return InputAxis(input_name, axis, label, [*signature.inputs, input_name].index(input_name))
        function, left, right = definition
        return SizeFormula(function, *(_convert_to_size(operand, inference, signature) for operand in (left, right)))

    addends = []
    for monomial, coefficient in sorted(get_terms(dim).items(), reverse=True):
        factors = [convert_atom(name) for name in monomial]
        if coefficient != 1 or not factors:
            factors.append(coefficient)
        addends.append(reduce(partial(SizeFormula, "*"), factors))
    return reduce(partial(SizeFormula, "+"), addends) if addends else 0


def _get_axis_label(name: str, axis: int, rank: int, signature: Signature) -> str:
    """Return what `axis` of the input `name` measures, or an empty string if its role does not determine that."""
    role, sequence = signature.inputs.get(name), signature.find_sequence(name)
    match role:
        case Past():
            labels = ({0: _BATCH_SIZE} if rank == 4 else {}) | {role.axis: _LENGTH}
        case Memory() if rank == 4:
            labels = {0: _BATCH_SIZE, 2: _LENGTH}
        case PaddingMask() if rank:
            labels = {0: _BATCH_SIZE, role.token_axis % rank: _LENGTH}
        case Lengths():
            labels = {0: _BATCH_SIZE}
        case Positions() | Segments() if rank == 2 and signature.sequences:
            labels = {signature.sequences[0].batch_axis: _BATCH_SIZE, signature.sequences[0].token_axis: _LENGTH}
        case _:
            labels = {sequence.batch_axis: _BATCH_SIZE, sequence.token_axis: _LENGTH} if sequence else {}
    return labels.get(axis, "")


def _evaluate_size(size: Size, feed: Feed) -> int:
    if isinstance(size, InputAxis):
        return int(feed[size.input].shape[size.axis])
    if isinstance(size, int):
        return size
    left, right = _evaluate_size(size.left, feed), _evaluate_size(size.right, feed)
    if size.function == "+" or size.function == "*":
        return left + right if size.function == "+" else left * right
    return apply_function(size.function, left, right)


def describe_assumptions(assumptions: Sequence[Assumption]) -> tuple[str, ...]:
    """Return one sentence for each distinct assumption, with the size conditions merged and listed first."""
    size_texts = _describe_size_conditions([x for x in assumptions if isinstance(x, SizeCondition)])
    return tuple(dict.fromkeys([*size_texts, *(x.text for x in assumptions if not isinstance(x, SizeCondition))]))


def _describe_size_conditions(conditions: Sequence[SizeCondition]) -> Iterator[str]:
    """Yield sentences that together imply `conditions`. They omit that a size of 1 may also be broadcast."""
    relations = [
        x for condition in conditions if not condition.involves_later_cache for x in _split_condition(condition)
    ]
    groups = _group_equal_axes(
        pair for left, sign, right in relations if sign == "==" and (pair := _get_axis_pair(left, right))
    )
    yield from map(_describe_equal_axes, groups)
    representatives = {axis: group[0] for group in groups for axis in group}
    for left, sign, right in relations:
        left, right = _cancel_addends(substitute_axes(left, representatives), substitute_axes(right, representatives))
        if left != right:
            yield f"{_describe_size(left)} {'equals' if sign == '==' else 'is at most'} {_describe_size(right)}"
    if any(condition.involves_later_cache for condition in conditions):
        yield "the caches of all layers have the same batch size and length"


def _split_condition(condition: SizeCondition) -> list[_Relation]:
    """Return relations without broadcasts that together imply `condition`."""
    relations: list[_Relation] = []

    def flatten(size: Size) -> Size:
        if not isinstance(size, SizeFormula):
            return size
        left, right = flatten(size.left), flatten(size.right)
        if size.function == "broadcast" or (size.function in ("min", "max") and _are_batch_sizes(left, right)):
            relations.append((left, "==", right))
            return left
        return SizeFormula(size.function, left, right)

    relations.append((flatten(condition.left), condition.relation, flatten(condition.right)))
    return [_simplify_relation(relation) for relation in relations]


def _simplify_relation(relation: _Relation) -> _Relation:
    """Rewrite `min(a, b) == a` and `max(a, b) == b` as `a <= b`, and a bound between batch sizes as an equality."""
    (left, right), sign = _cancel_addends(relation[0], relation[2]), relation[1]
    for extremum, other in ((left, right), (right, left)) if sign == "==" else ():
        if isinstance(extremum, SizeFormula) and extremum.function in ("min", "max"):
            for selected, bound in ((extremum.left, extremum.right), (extremum.right, extremum.left)):
                if have_same_addends(selected, other):
                    return (other, "<=", bound) if extremum.function == "min" else (bound, "<=", other)
    return left, "==" if _are_batch_sizes(left, right) else sign, right


def _are_batch_sizes(*sizes: Size) -> bool:
    return all(isinstance(size, InputAxis) and size.label == _BATCH_SIZE for size in sizes)


def _group_equal_axes(pairs: Iterable[tuple[InputAxis, InputAxis]]) -> list[list[InputAxis]]:
    """Return the equivalence classes of the equalities `pairs`, in the order of the model's inputs."""
    groups: list[set[InputAxis]] = []
    for pair in pairs:
        merged = set(pair).union(*(group for group in groups if not group.isdisjoint(pair)))
        groups = [*(group for group in groups if group.isdisjoint(pair)), merged]
    ordered = (sorted(group, key=lambda axis: (axis.input_index, axis.input, axis.axis)) for group in groups)
    return sorted(ordered, key=lambda group: (group[0].axis, group[0].input_index))


def _describe_equal_axes(axes: Sequence[InputAxis]) -> str:
    labels = {axis.label for axis in axes if axis.label} or {f"size on axis {axis.axis}" for axis in axes}
    has_one_label = len(labels) == 1 and (all(x.label for x in axes) or len({x.axis for x in axes}) == 1)
    *names, last_name = (axis.input if has_one_label else _describe_size(axis) for axis in axes)
    predicate = f"have the same {labels.pop()}" if has_one_label else "are equal"
    return f"{', '.join(names)} and {last_name} {predicate}"


def _describe_size(size: Size) -> str:
    match size:
        case InputAxis(name, axis, label):
            return f"the {label or f'size of axis {axis}'} of {name}"
        case SizeFormula("min" | "max" as function, left, right):
            adjective = "smaller" if function == "min" else "larger"
            return f"the {adjective} of {_describe_size(left)} and {_describe_size(right)}"
        case SizeFormula("+", left, right):
            return f"{_describe_size(left)} plus {_describe_size(right)}".replace("plus -", "minus ")
        case SizeFormula(function, left, right):
            operands = (
                f"({_describe_size(x)})" if len(_list_addends(x)) > 1 else _describe_size(x) for x in (left, right)
            )
            return (" times " if function == "*" else " divided by ").join(operands)
    return str(size)

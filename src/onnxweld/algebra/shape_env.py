"""Constraints on the dimensions of one graph, valid for every input on which the graph runs.

Each dynamic input axis is a separate atom, regardless of its declared name. A constraint is either proved, because the
graph fails without it (`require_equal`, `require_at_most`), or assumed by one rewrite (`assume_equal`,
`assume_at_most`). A rewrite's constraints are reverted unless its patch is applied (`begin`, `commit`, `roll_back`).
"""

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import permutations, zip_longest
from typing import Literal

from onnxweld.algebra.dims import (
    Dim,
    Shape,
    divide_dims,
    divide_exactly,
    format_dim,
    get_atoms,
    get_sole_atom,
    get_terms,
    make_atom,
    substitute_atoms,
)

DimFunction = Literal["min", "max", "floor", "quotient", "broadcast"]
MAX_NESTING = 12


def apply_function(function: DimFunction, a: int, b: int) -> int:
    if function == "min":
        return min(a, b)
    if function == "max":
        return max(a, b)
    if function == "broadcast":
        return b if a == 1 else a
    return a // max(b, 1)


@dataclass(frozen=True)
class Symbol:
    """The properties of an atom. Every atom is nonnegative."""

    creation_index: int
    label: str = ""  # the declared axis name
    is_input_axis: bool = False  # an axis of a graph input
    is_positive: bool = False
    definition: tuple[DimFunction, Dim, Dim] | None = None
    nesting_depth: int = 0
    axis_and_rank: tuple[int, int] = (0, 0)  # (axis index, rank of the input)
    is_input_broadcast: bool = False  # a broadcast of dimensions that consist only of input axes

    @property
    def is_input_axis_or_broadcast(self) -> bool:
        return self.is_input_axis or self.is_input_broadcast

    @property
    def may_be_cache_length(self) -> bool:
        return self.is_input_axis and not self.is_positive and self.axis_and_rank[1] > 3


@dataclass(frozen=True)
class SizeAssumption:
    """An assumed relation, in terms of the normal forms at the time when it was assumed."""

    left: Dim
    relation: Literal["==", "<="]
    right: Dim


@dataclass
class ShapeEnv:
    """The symbols of one graph, with the equalities and bounds between them."""

    symbols: dict[str, Symbol] = field(default_factory=dict)
    _expected_zeros: dict[Dim, None] = field(default_factory=dict)  # each is zero on typical inputs
    _atoms_by_definition: dict[tuple[DimFunction, Dim, Dim], str] = field(default_factory=dict)
    _solutions: dict[str, Dim] = field(default_factory=dict)
    _nonnegative_dims: dict[Dim, None] = field(default_factory=dict)
    _broadcast_results: dict[tuple[Dim, Dim], Dim] = field(default_factory=dict)
    _exact_divisions: dict[tuple[Dim, Dim], None] = field(default_factory=dict)  # (dividend, divisor) without remainder
    _normal_forms: dict[Dim, Dim] = field(default_factory=dict)
    _assumptions: list[SizeAssumption] | None = None  # None outside a transaction
    _undo_state: tuple[dict[str, Dim], dict[Dim, None]] | None = None  # copied on a transaction's first change

    @property
    def generation(self) -> int:
        """A counter that increases whenever a dimension gets a new normal form."""
        return len(self._solutions)

    def copy_for_subgraph(self) -> ShapeEnv:
        """Return a copy for a subgraph, whose constraints hold only when the subgraph runs."""
        return ShapeEnv(
            self.symbols,
            dict(self._expected_zeros),
            self._atoms_by_definition,
            dict(self._solutions),
            dict(self._nonnegative_dims),
            dict(self._broadcast_results),
            dict(self._exact_divisions),
        )

    def begin(self) -> None:
        """Open a transaction, in which assumptions are allowed."""
        self._assumptions, self._undo_state = [], None

    def commit(self) -> list[SizeAssumption]:
        """Commit the constraints added since `begin`, and return those that are assumed rather than proved."""
        assumed, self._assumptions, self._undo_state = self._assumptions, None, None
        return assumed or []

    def roll_back(self) -> bool:
        """Revert the constraints added since `begin`, and return whether there were any."""
        undo, self._assumptions, self._undo_state = self._undo_state, None, None
        if undo is not None:
            self._solutions, self._nonnegative_dims = undo
            self._normal_forms.clear()
        return undo is not None

    def create_symbol(
        self,
        label: str = "",
        *,
        is_input_axis: bool = False,
        is_positive: bool = False,
        axis_and_rank: tuple[int, int] = (0, 0),
    ) -> Dim:
        return make_atom(
            self._declare_symbol(
                Symbol(len(self.symbols), label, is_input_axis, is_positive, axis_and_rank=axis_and_rank)
            )
        )

    def resolve(self, dim: Dim) -> Dim:
        """Return the normal form of `dim`, in which provably equal dimensions compare equal."""
        if isinstance(dim, int):
            return dim
        if dim not in self._normal_forms:
            name, generation = get_sole_atom(dim), self.generation
            result = self._resolve_atom(name) if name else substitute_atoms(dim, lambda n: self.resolve(make_atom(n)))
            self._normal_forms[dim] = result if generation == self.generation else self.resolve(result)
        return self._normal_forms[dim]

    def evaluate(self, dim: Dim, get_atom_size: Callable[[str], int]) -> int:
        """Evaluate `dim`, with `get_atom_size` supplying the value of each atom that has no definition."""

        def evaluate_atom(name: str) -> int:
            definition = self.symbols[name].definition
            if definition is None:
                return get_atom_size(name)
            a, b = (self.evaluate(part, get_atom_size) for part in definition[1:])
            return apply_function(definition[0], a, b)

        value = substitute_atoms(dim, evaluate_atom)
        assert isinstance(value, int)
        return value

    def count_violations(self, get_atom_size: Callable[[str], int]) -> int:
        """Count the input constraints that the sizes from `get_atom_size` violate."""

        def evaluate_constraints(constraints: Iterable[Dim]) -> list[int]:
            return [self.evaluate(dim, get_atom_size) for dim in constraints if self.is_determined_by_inputs(dim)]

        return sum(value != 0 for value in evaluate_constraints(self._expected_zeros)) + sum(
            value < 0 for value in evaluate_constraints(self._nonnegative_dims)
        )

    def evaluate_as_declared(self, dim: Dim) -> int:
        """Evaluate `dim` on inputs whose axes are equal exactly when their declared names are equal."""

        def get_atom_size(name: str) -> int:
            symbol = self.symbols[name]
            return 10_007 + zlib.crc32((symbol.label or str(symbol.axis_and_rank[0])).encode()) % 90_001

        return self.evaluate(dim, get_atom_size)

    def find_likely_equal_pairs(self) -> list[tuple[Dim, Dim]]:
        """Return pairs of input axes that are probably equal. This is a heuristic, not a proof.

        Axes with the same name come first, then cache lengths and axes that are broadcast together. Within each group,
        token axes precede batch axes.
        """
        constraints = (
            dim for dim in map(self.resolve, list(self._expected_zeros)) if self.is_determined_by_inputs(dim)
        )
        related_roots = [self.get_root_atoms(dim) for dim in constraints if self.evaluate_as_declared(dim) == 0]
        first_atom_by_label: dict[str, str] = {}
        pairs: list[tuple[tuple[bool, bool], Dim, Dim]] = []
        for name, symbol in list(self.symbols.items()):
            if (
                symbol.is_input_axis
                and symbol.label
                and not self.is_equal(
                    make_atom(name), make_atom(other := first_atom_by_label.setdefault(symbol.label, name))
                )
            ):
                is_batch = symbol.axis_and_rank[0] == 0
                if (is_batch and symbol.axis_and_rank[1] < 4) or any({name, other} <= roots for roots in related_roots):
                    pairs.append(((symbol.may_be_cache_length, is_batch), make_atom(name), make_atom(other)))
        seen_pairs = {frozenset(pair[1:]) for pair in pairs}
        for a, b in ((self.resolve(a), self.resolve(b)) for a, b in list(self._broadcast_results)):
            axes = [
                self.symbols[name]
                for name in filter(None, map(get_sole_atom, (a, b)))
                if self.symbols[name].is_input_axis
            ]
            if len(axes) == 2 and a != b and frozenset((a, b)) not in seen_pairs:
                seen_pairs.add(frozenset((a, b)))
                pairs.append(((True, axes[0].axis_and_rank[0] == 0), b, a))
        return [(a, b) for _, a, b in sorted(pairs, key=lambda pair: pair[0])]

    def is_determined_by_inputs(self, dim: Dim) -> bool:
        """Return whether `dim` is a function of the input axes alone."""
        return all(self.symbols[name].is_input_axis for name in self.get_root_atoms(dim))

    def get_root_atoms(self, dim: Dim) -> set[str]:
        """Return the atoms without a definition that `dim` depends on."""
        root_atoms: set[str] = set()
        for name in get_atoms(dim):
            definition = self.symbols[name].definition
            root_atoms |= (
                {name}
                if definition is None
                else self.get_root_atoms(definition[1]) | self.get_root_atoms(definition[2])
            )
        return root_atoms

    def describe_dim(self, dim: Dim) -> str:
        return format_dim(self.resolve(dim), lambda name: self.symbols[name].label or "?")

    # Queries. False means "not proved".

    def is_equal(self, a: Dim, b: Dim) -> bool:
        return self.resolve(a) == self.resolve(b)

    def is_at_most(self, lower: Dim, upper: Dim) -> bool:
        slack = self.resolve(upper - lower)
        if isinstance(slack, int):
            return slack >= 0
        if self._is_trivially_nonnegative(slack):
            return True
        negative_monomials = {monomial for monomial, coefficient in slack.terms.items() if monomial and coefficient < 0}
        relevant_bounds = (
            b
            for b in self._get_bounds(slack)
            if negative_monomials <= get_terms(b).keys() and get_terms(b).keys() & slack.terms
        )
        return any(self._is_trivially_nonnegative(slack - bound) for bound in relevant_bounds)

    def can_broadcast_to(self, dim: Dim, target: Dim) -> bool:
        """Return whether `dim` is provably 1 or equal to `target`."""
        dim, target = self.resolve(dim), self.resolve(target)
        if dim == 1 or set(self.get_broadcast_operands(dim)) <= set(self.get_broadcast_operands(target)):
            return True
        solutions = ((self.symbols[name].definition, value) for name, value in list(self._solutions.items()))
        return any(
            self.is_equal(value, target) and any(dim in self.get_broadcast_operands(part) for part in definition[1:])
            for definition, value in solutions
            if definition and definition[0] == "broadcast"
        )

    def is_assumed_nonempty(self, dim: Dim) -> bool:
        """Return whether `dim` consists of input axes that are positive only by assumption."""
        return all(self.symbols[name].is_input_axis and self.symbols[name].is_positive for name in get_atoms(dim))

    def get_broadcast_operands(self, dim: Dim) -> list[Dim]:
        """Return the dimensions whose broadcast is `dim`, or `[dim]` if it is not a broadcast."""
        match self._get_definition(dim := self.resolve(dim)):
            case ("broadcast", a, b):
                return list(dict.fromkeys(self.get_broadcast_operands(a) + self.get_broadcast_operands(b)))
        return [dim]

    # Assumptions. Only those that are expressible in input dimensions are made, since others cannot be guarded.

    def assume_equal(self, a: Dim, b: Dim) -> bool:
        """Assume `a == b` if it can be guarded, and return whether the equality now holds."""
        a, b = self.resolve(a), self.resolve(b)
        if a != b and self._can_assume(a, b):
            generation = self.generation
            self.require_equal(a, b)
            if self.generation != generation:
                self._record_assumption(SizeAssumption(a, "==", b))
        return self.is_equal(a, b)

    def assume_at_most(self, lower: Dim, upper: Dim) -> bool:
        """Assume `lower <= upper` if it can be guarded, and return whether the bound now holds."""
        lower, upper = self.resolve(lower), self.resolve(upper)
        if not self.is_at_most(lower, upper) and self._can_assume(lower, upper):
            self.require_at_most(lower, upper)
            self._record_assumption(SizeAssumption(lower, "<=", upper))
        return self.is_at_most(lower, upper)

    def assume_not_broadcast(self, dim: Dim, result: Dim) -> None:
        """Assume that the dynamic `dim` is unchanged by the broadcast that gives `result`."""
        if not isinstance(dim, int) and not self.is_equal(dim, result) and self.can_broadcast_to(dim, result):
            self.assume_equal(result, dim)

    def assume_equal_cache_lengths(self, dims: Iterable[Dim]) -> None:
        """Assume that the cache lengths in `dims` are equal.

        Models build a mask from the cache length of their first layer and use it in every layer.
        """
        parts = [part for dim in dims for part in self.get_broadcast_operands(dim)]
        roots = sorted({root for part in parts for root in self.get_root_atoms(part)})
        lengths = [name for name in roots if self.symbols[name].may_be_cache_length]
        for name in lengths[1:]:
            are_added = any(get_terms(x).get((name,), 0) * get_terms(x).get((lengths[0],), 0) > 0 for x in parts)
            if self.symbols[name].axis_and_rank == self.symbols[lengths[0]].axis_and_rank and not are_added:
                self.assume_equal(make_atom(name), make_atom(lengths[0]))

    # Proved constraints.

    def require_equal(self, a: Dim, b: Dim) -> None:
        """Record that the graph fails unless `a == b`."""
        if self.is_equal(a, b):
            return
        difference = self._cancel_common_factors(self.resolve(a - b))
        names = get_atoms(difference)
        for name in sorted(names, key=self._get_rewrite_rank, reverse=True):
            value = self._solve_for_atom(difference, name)
            if value is not None and all(self._can_substitute(name, other) for other in get_atoms(value)):
                self._add_solution(name, value)
                return
        if names and not self._equate_factors(difference):
            self._expected_zeros[difference] = None

    def require_at_most(self, lower: Dim, upper: Dim) -> None:
        """Record that the graph fails unless `lower <= upper`."""
        slack = self.resolve(upper - lower)
        if not isinstance(slack, int) and not self.is_at_most(0, slack):
            self._prepare_undo()
            self._nonnegative_dims[slack] = None
            self._normal_forms.clear()

    # Non-polynomial functions of nonnegative dimensions.

    def get_minimum(self, a: Dim, b: Dim) -> Dim:
        if self.is_at_most(a, b):
            return self.resolve(a)
        return self.resolve(b) if self.is_at_most(b, a) else self._define_atom("min", a, b)

    def get_maximum(self, a: Dim, b: Dim) -> Dim:
        a, b = sorted((self.resolve(a), self.resolve(b)), key=repr)
        if self.is_at_most(a, b) or self.is_at_most(b, a):
            return b if self.is_at_most(a, b) else a
        if (a, b) in self._broadcast_results and self.is_at_most(1, a) and self.is_at_most(1, b):
            return self.resolve(self._broadcast_results[a, b])
        return self._define_atom("max", a, b)

    def floor_divide(self, a: Dim, b: Dim) -> Dim:
        """Return `a // b`."""
        a, b = self.resolve(a), self.resolve(b)
        if not isinstance(b, int) or b <= 0:
            quotient = self.divide_exactly(a, b) if (a, b) in self._exact_divisions else divide_exactly(a, b)
            return self._define_atom("floor", a, b) if quotient is None else quotient
        quotient, remainder = divide_dims(a, b)
        if isinstance(remainder, int):
            return quotient
        # Flatten nested divisions, so that an exporter's formula for a stack of convolutions equals the inferred one.
        offset = get_terms(remainder).get((), 0)
        match self._get_definition(remainder - offset):
            case ("floor", inner, int(divisor)):
                result = quotient + self.floor_divide(inner + offset * divisor, b * divisor)
            case _:
                result = quotient + self._define_atom("floor", remainder, b)
        if not self._is_trivially_nonnegative(result):
            self._nonnegative_dims[result] = None
        return result

    def divide_exactly(self, a: Dim, b: Dim) -> Dim:
        """Return `a / b` for a division without remainder, such as the -1 of a Reshape."""
        a, b = self.resolve(a), self.resolve(b)
        if (quotient := divide_exactly(a, b)) is not None:
            return quotient
        if self._assumptions is None or self._undo_state is None:  # otherwise it could outlive a rollback
            self._exact_divisions[a, b] = None
        return self._define_atom("quotient", a, b)

    def broadcast(self, a: Dim, b: Dim) -> Dim:
        a, b = self.resolve(a), self.resolve(b)
        if a == 1 or b == 1:
            return b if a == 1 else a
        if isinstance(a, int) or isinstance(b, int):
            self._expected_zeros[a - b] = None
            return a if isinstance(a, int) else b
        if a != b and self._is_trivially_nonnegative(a - 2) and self._is_trivially_nonnegative(b - 2):
            self.require_equal(a, b)  # neither is 1, as when heads are merged into the batch axis
            return self.resolve(a)
        for dim, other in ((a, b), (b, a)):
            if set(self.get_broadcast_operands(other)) <= set(self.get_broadcast_operands(dim)):
                return dim
            if self._get_max_operands(other) <= self._get_max_operands(dim) and self.is_at_most(1, other):
                return dim
        for dim, other in ((a, b), (b, a)):
            for part in self.get_broadcast_operands(dim):
                # With row_count > 1, min(length, row_count) is 1 only if length is 1. It therefore broadcasts against
                # length only if it equals length.
                match self._get_definition(part):
                    case ("min", length, int(row_count)) | ("min", int(row_count), length) if (
                        row_count > 1 and self.resolve(length) in self.get_broadcast_operands(other)
                    ):
                        self.require_equal(part, length)
                        return self.broadcast(dim, other) if self.is_equal(part, length) else self.resolve(dim)
        self._expected_zeros[a - b] = None  # on most inputs, no axis is broadcast
        for dim, other in ((a, b), (b, a)):
            if self.is_at_most(1, other) and self.is_at_most(other, dim):
                return dim
        a, b = sorted((a, b), key=repr)
        self._broadcast_results[a, b] = self._define_atom("broadcast", a, b)
        return self._broadcast_results[a, b]

    def broadcast_shapes(self, shapes: Iterable[Sequence[Dim]]) -> Shape:
        result: list[Dim] = []
        for shape in shapes:
            result = [self.broadcast(a, b) for a, b in zip_longest(result, reversed(shape), fillvalue=1)]
        return tuple(reversed(result))

    def _get_max_operands(self, dim: Dim) -> set[Dim]:
        """Return the positive dimensions whose maximum is `dim`."""
        match self._get_definition(dim := self.resolve(dim)):
            case ("broadcast" | "max", a, b) if self.is_at_most(1, a) and self.is_at_most(1, b):
                return self._get_max_operands(a) | self._get_max_operands(b)
        return {dim}

    def _can_assume(self, a: Dim, b: Dim) -> bool:
        in_transaction = self._assumptions is not None
        return in_transaction and not isinstance(a - b, int) and all(map(self.is_determined_by_inputs, (a, b)))

    def _record_assumption(self, assumption: SizeAssumption) -> None:
        assert self._assumptions is not None
        self._assumptions.append(assumption)

    def _prepare_undo(self) -> None:
        if self._assumptions is not None and self._undo_state is None:
            self._undo_state = dict(self._solutions), dict(self._nonnegative_dims)

    def _equate_factors(self, difference: Dim) -> bool:
        """Derive a == c and b == d from a * b == c * d, if a >= c, b >= d and all are positive."""
        if len(get_terms(difference)) != 2 or sum(get_terms(difference).values()) != 0:
            return False
        left, right = get_terms(difference)
        if (
            len(left) != len(right)
            or not 1 < len(left) <= 3
            or not all(self.is_at_most(1, make_atom(x)) for x in left + right)
        ):
            return False
        for larger, smaller in ((left, right), (right, left)):
            for order in permutations(smaller):
                pairs = [(make_atom(a), make_atom(b)) for a, b in zip(larger, order, strict=True)]
                if all(set(self.get_broadcast_operands(b)) <= set(self.get_broadcast_operands(a)) for a, b in pairs):
                    for a, b in pairs:
                        self.require_equal(a, b)
                    return True
        return False

    def _declare_symbol(self, symbol: Symbol) -> str:
        name = f"s{symbol.creation_index:06}"
        self.symbols[name] = symbol
        return name

    def _define_atom(self, function: DimFunction, a: Dim, b: Dim) -> Dim:
        key = (function, self.resolve(a), self.resolve(b))
        if key not in self._atoms_by_definition:
            nesting = 1 + max(
                (self.symbols[name].nesting_depth for part in key[1:] for name in get_atoms(part)), default=0
            )
            # Subgraphs share the symbols, so a symbol's properties must not depend on this graph's constraints.
            positive = function != "floor" and all(self._is_trivially_nonnegative(part - 1) for part in key[1:])
            is_input_broadcast = function == "broadcast" and all(
                self.symbols[x].is_input_axis_or_broadcast for part in key[1:] for x in get_atoms(part)
            )
            symbol = Symbol(
                len(self.symbols),
                is_positive=positive,
                definition=key,
                nesting_depth=nesting,
                is_input_broadcast=is_input_broadcast,
            )
            self._atoms_by_definition[key] = self._declare_symbol(
                symbol if nesting <= MAX_NESTING else Symbol(symbol.creation_index)
            )
            if function != "floor" and not positive and self.is_at_most(1, a) and self.is_at_most(1, b):
                self._nonnegative_dims[make_atom(self._atoms_by_definition[key]) - 1] = None
        name = self._atoms_by_definition[key]
        return self.resolve(self._solutions[name]) if name in self._solutions else make_atom(name)

    def _get_definition(self, dim: Dim) -> tuple[DimFunction, Dim, Dim] | None:
        name = get_sole_atom(dim)
        return self.symbols[name].definition if name else None

    def _resolve_atom(self, name: str) -> Dim:
        definition = self.symbols[name].definition
        if name in self._solutions:
            return self.resolve(self._solutions[name])
        if definition is None:
            return make_atom(name)
        function, a, b = definition
        constructors = {
            "min": self.get_minimum,
            "max": self.get_maximum,
            "floor": self.floor_divide,
            "quotient": self.divide_exactly,
            "broadcast": self.broadcast,
        }
        return constructors[function](a, b)

    def _apply_solutions(self, dim: Dim) -> Dim:
        """Substitute the solved atoms in `dim`. Unlike `resolve`, this reads no bounds, so it applies to them."""
        if not any(name in self._solutions for name in get_atoms(dim)):
            return dim
        return substitute_atoms(
            dim, lambda n: self._apply_solutions(self._solutions[n]) if n in self._solutions else make_atom(n)
        )

    def _is_trivially_nonnegative(self, dim: Dim) -> bool:
        lower_bound = 0
        for monomial, coefficient in get_terms(dim).items():
            if monomial and coefficient < 0:
                return False
            lower_bound += coefficient * all(self.symbols[name].is_positive for name in monomial)
        return lower_bound >= 0

    def _get_bounds(self, dim: Dim) -> list[Dim]:
        bounds = list(self._nonnegative_dims)
        for name in get_atoms(dim):
            match self.symbols[name].definition:
                case ("min", a, b):
                    bounds += [self._apply_solutions(limit) - make_atom(name) for limit in (a, b)]
                case ("max", a, b):
                    bounds += [make_atom(name) - self._apply_solutions(limit) for limit in (a, b)]
        return bounds

    def _cancel_common_factors(self, difference: Dim) -> Dim:
        for name in get_atoms(difference):
            quotient = divide_exactly(difference, make_atom(name)) if self.symbols[name].is_positive else None
            difference = difference if quotient is None else quotient
        return difference

    def _solve_for_atom(self, difference: Dim, name: str) -> Dim | None:
        slope, remainder = divide_dims(difference, make_atom(name))
        value = divide_exactly(-remainder, slope) if isinstance(slope, int) else None
        has_definition = self.symbols[name].definition is not None
        return value if value is not None and (has_definition or self._is_trivially_nonnegative(value)) else None

    def _get_rewrite_rank(self, name: str) -> tuple[int, int]:
        """Return the sort key of the atom `name`. Substitution only lowers the key, so it terminates.

        A broadcast of input axes ranks directly after them, being more informative than a later, equal axis.
        """
        symbol = self.symbols[name]
        if (
            symbol.definition
            and symbol.definition[0] in ("broadcast", "max", "quotient")
            and self.is_determined_by_inputs(make_atom(name))
        ):
            return max(
                self.symbols[root].creation_index for root in self.get_root_atoms(make_atom(name))
            ), symbol.creation_index
        return symbol.creation_index, 0

    def _can_substitute(self, name: str, other: str) -> bool:
        is_lower = self._get_rewrite_rank(other) < self._get_rewrite_rank(name) or (
            self.symbols[name].is_input_axis and self.symbols[other].is_input_axis
        )
        return is_lower and not self._depends_on(other, name)

    def _depends_on(self, start: str, name: str) -> bool:
        definition = self.symbols[start].definition
        parts = [*(definition[1:] if definition else ()), self._solutions.get(start, 0)]
        return start == name or any(self._depends_on(inner, name) for part in parts for inner in get_atoms(part))

    def _add_solution(self, name: str, value: Dim) -> None:
        symbol = self.symbols[name]
        self._prepare_undo()
        self._solutions[name] = value
        self._nonnegative_dims = dict.fromkeys(map(self._apply_solutions, self._nonnegative_dims))
        self._normal_forms.clear()
        if symbol.is_positive:
            self.require_at_most(1, value)
        match symbol.definition:
            case ("min", a, b):
                self.require_at_most(value, a)
                self.require_at_most(value, b)
            case ("max", a, b):
                self.require_at_most(a, value)
                self.require_at_most(b, value)
            case ("quotient", a, b):
                self.require_equal(a, value * b)
            case ("floor", a, b) if isinstance(value, int):
                self._expected_zeros[make_atom(name) - value] = None

"""Dimensions as integer polynomials over named atoms.

A constant is always a plain `int`, so `isinstance(dim, int)` tests whether a dimension is static.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache

type Monomial = tuple[str, ...]  # sorted atom names, each repeated as often as its exponent
type Dim = int | Polynomial
type Shape = tuple[Dim, ...]
MAX_TERMS = 12  # a dimension with more terms is treated as unknown
MAX_DEGREE = 16
MAX_PRODUCT_TERMS = 4096


class Polynomial:
    """An immutable polynomial with at least one atom, built from `make_atom` and arithmetic operators."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __add__(self, other: Dim) -> Dim:
        total = dict(self.terms)
        for monomial, coefficient in get_terms(other).items():
            total[monomial] = total.get(monomial, 0) + coefficient
        return make_dim(total)

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, int):
            return self if other == 1 else make_dim({monomial: c * other for monomial, c in self.terms.items()})
        if len(self.terms) * len(other.terms) > MAX_PRODUCT_TERMS:
            raise OverflowError(f"a product of dimensions exceeds {MAX_PRODUCT_TERMS} terms")
        total: dict[Monomial, int] = {}
        for left, left_coefficient in self.terms.items():
            for right, right_coefficient in other.terms.items():
                monomial = tuple(sorted(left + right))
                total[monomial] = total.get(monomial, 0) + left_coefficient * right_coefficient
        return make_dim(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __repr__(self) -> str:
        return format_dim(self, str)


@lru_cache(4096)
def make_atom(name: str) -> Polynomial:
    return Polynomial({(name,): 1})


def get_terms(dim: Dim) -> Mapping[Monomial, int]:
    if isinstance(dim, Polynomial):
        return dim.terms
    return {(): int(dim)} if dim else {}


def make_dim(coefficients: Mapping[Monomial, int]) -> Dim:
    nonzero_terms = {monomial: c for monomial, c in coefficients.items() if c}
    return Polynomial(nonzero_terms) if any(nonzero_terms) else nonzero_terms.get((), 0)


def get_atoms(dim: Dim) -> list[str]:
    return sorted({name for monomial in get_terms(dim) for name in monomial})


def get_sole_atom(dim: Dim) -> str | None:
    """Return the atom's name if `dim` is exactly one atom, otherwise None."""
    if isinstance(dim, Polynomial) and len(dim.terms) == 1:
        ((monomial, coefficient),) = dim.terms.items()
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def is_within_limits(dim: Dim, bits: int = 64) -> bool:
    """Return whether `dim` is within the term and degree limits, with coefficients that fit `bits` signed bits."""
    coefficients, limit = get_terms(dim), 1 << (bits - 1)
    return len(coefficients) <= MAX_TERMS and all(
        len(monomial) <= MAX_DEGREE and -limit <= c < limit for monomial, c in coefficients.items()
    )


def multiply_dims(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def substitute_atoms(dim: Dim, get_atom_value: Callable[[str], Dim]) -> Dim:
    """Replace each atom of `dim` by `get_atom_value(name)`."""
    if isinstance(dim, int):
        return dim
    total: Dim = 0
    for monomial, coefficient in dim.terms.items():
        total = total + coefficient * multiply_dims(map(get_atom_value, monomial))
    return total


@lru_cache(4096)
def divide_dims(dividend: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """Return the quotient and remainder of polynomial long division. `divisor` must be nonzero."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return divmod(dividend, divisor)
    leading_monomial, leading_coefficient = _get_leading_term(divisor)
    quotient: Dim = 0
    remainder: Dim = 0
    while dividend != 0:
        monomial, coefficient = _get_leading_term(dividend)
        cofactor = _divide_monomial(monomial, leading_monomial)
        if cofactor is not None and coefficient // leading_coefficient:
            term = make_dim({cofactor: coefficient // leading_coefficient})
            quotient, dividend = quotient + term, dividend - term * divisor
        else:
            term = make_dim({monomial: coefficient})
            remainder, dividend = remainder + term, dividend - term
    return quotient, remainder


def divide_exactly(dividend: Dim, divisor: Dim) -> Dim | None:
    """Return `dividend / divisor`, or None if `divisor` is zero or the division has a remainder."""
    if divisor == 0:
        return None
    quotient, remainder = divide_dims(dividend, divisor)
    return quotient if remainder == 0 else None


def format_dim(dim: Dim, get_atom_label: Callable[[str], str]) -> str:
    parts = []
    for monomial, coefficient in sorted(get_terms(dim).items(), reverse=True):
        prefix = [str(coefficient)] if coefficient != 1 or not monomial else []
        parts.append("*".join([*prefix, *map(get_atom_label, monomial)]))
    return " + ".join(parts).replace("+ -", "- ") or "0"


def _get_leading_term(dim: Dim) -> tuple[Monomial, int]:
    return max(get_terms(dim).items(), key=lambda term: (len(term[0]), term[0]))


def _divide_monomial(monomial: Monomial, factor: Monomial) -> Monomial | None:
    quotient = list(monomial)
    for name in factor:
        if name not in quotient:
            return None
        quotient.remove(name)
    return tuple(quotient)

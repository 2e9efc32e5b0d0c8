import random

import pytest

from onnxweld.algebra.dims import divide_dims, divide_exactly, format_dim, make_atom, substitute_atoms

ATOM_NAMES = "abc"


def make_random_polynomial(rng, depth=3):
    """Return a random polynomial, and a function that computes it from an assignment of integers to atoms."""
    if not depth or rng.random() < 0.2:
        leaf = rng.choice([*ATOM_NAMES, rng.randint(-3, 6)])
        return (
            (make_atom(leaf), lambda assignment: assignment[leaf])
            if isinstance(leaf, str)
            else (leaf, lambda assignment: leaf)
        )
    (left, compute_left), (right, compute_right) = (
        make_random_polynomial(rng, depth - 1),
        make_random_polynomial(rng, depth - 1),
    )
    combine = rng.choice([lambda x, y: x + y, lambda x, y: x - y, lambda x, y: x * y])
    return combine(left, right), lambda assignment: combine(compute_left(assignment), compute_right(assignment))


def test_polynomial_arithmetic_matches_integer_arithmetic():
    rng = random.Random(0)
    for _ in range(500):
        dim, compute = make_random_polynomial(rng)
        assignment = {name: rng.randint(0, 9) for name in ATOM_NAMES}
        assert (
            substitute_atoms(dim, assignment.get)
            == compute(assignment)
            == eval(format_dim(dim, str), assignment.copy())
        )


def test_division_inverts_multiplication():
    rng = random.Random(1)
    for _ in range(300):
        (a, _), (b, _) = make_random_polynomial(rng, 2), make_random_polynomial(rng, 2)
        if b != 0:
            quotient, remainder = divide_dims(a, b)
            assert quotient * b + remainder == a
            assert divide_exactly(a * b, b) == a


def test_equal_polynomials_hash_equal_and_constants_are_ints():
    a, b = make_atom("a"), make_atom("b")
    assert {(a + b) * (a - b): 1}[a * a - b * b] == 1
    assert type(a + 2 - a) is int
    assert divide_exactly(a + 1, a) is divide_exactly(a, 0) is divide_exactly(3 * a, 2) is None


def test_polynomial_product_raises_above_term_limit():
    dim = 1
    with pytest.raises(OverflowError):
        for index in range(40):
            dim = dim * (make_atom(f"a{index}") + 1)

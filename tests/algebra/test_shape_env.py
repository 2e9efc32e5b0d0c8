import random
from itertools import product

from onnxweld.algebra.dims import get_sole_atom
from onnxweld.algebra.shape_env import ShapeEnv


def test_proofs_hold_for_all_feasible_inputs():
    """Compare random dimensions and proofs with their values at every small input that satisfies the constraints."""
    proof_count = 0
    for seed in range(250):
        rng, shape_env = random.Random(seed), ShapeEnv()
        inputs = [shape_env.create_symbol(is_input_axis=True, is_positive=index == 0) for index in range(3)]
        points = list(product(range(1, 6), range(5), range(5)))
        expressions = [(dim, {point: point[index] for point in points}) for index, dim in enumerate(inputs)]
        expressions += [(constant, dict.fromkeys(points, constant)) for constant in (1, 2, 3)]
        for _ in range(8):
            (a, a_values), (b, b_values) = rng.choice(expressions), rng.choice(expressions)
            operation = rng.choice(
                ["add", "add", "multiply", "minimum", "floor", "clamped difference", "require_at_most", "require_equal"]
            )
            if operation in ("require_at_most", "require_equal"):
                feasible_points = [
                    p
                    for p in points
                    if (a_values[p] <= b_values[p] if operation == "require_at_most" else a_values[p] == b_values[p])
                ]
                if feasible_points:
                    points = feasible_points
                    getattr(shape_env, operation)(a, b)
            elif operation == "add":
                expressions.append((a + b, {p: a_values[p] + b_values[p] for p in points}))
            elif operation == "multiply":
                expressions.append((a * b, {p: a_values[p] * b_values[p] for p in points}))
            elif operation == "minimum":
                expressions.append((shape_env.get_minimum(a, b), {p: min(a_values[p], b_values[p]) for p in points}))
            elif operation == "clamped difference":
                expressions.append(
                    (a - shape_env.get_minimum(a, b), {p: max(a_values[p] - b_values[p], 0) for p in points})
                )
            elif all(b_values[p] for p in points):
                expressions.append((shape_env.floor_divide(a, b), {p: a_values[p] // b_values[p] for p in points}))
        for dim, expected in expressions:
            for point in points[::7]:
                assignment = dict(zip(map(get_sole_atom, inputs), point, strict=True))
                assert shape_env.evaluate(shape_env.resolve(dim), assignment.get) == expected[point], seed
        for (a, a_values), (b, b_values) in product(expressions[6:], expressions):
            if shape_env.is_at_most(a, b):
                proof_count += 1
                assert all(a_values[p] <= b_values[p] for p in points), seed
    assert proof_count > 3000


def test_broadcast_does_not_equate_axes_with_same_name():
    shape_env = ShapeEnv()
    a, b = (shape_env.create_symbol("sequence", is_input_axis=True, is_positive=True) for _ in range(2))
    assert shape_env.broadcast(a, b) not in (a, b)
    assert not shape_env.is_equal(a, b)


def test_broadcast_equates_dims_greater_than_one():
    shape_env = ShapeEnv()
    a, b = (shape_env.create_symbol(is_input_axis=True, is_positive=True) for _ in range(2))
    shape_env.broadcast(4 * a, 4 * b)
    assert shape_env.is_equal(a, b)


def test_assumption_persists_only_after_commit():
    shape_env = ShapeEnv()
    a, b = (shape_env.create_symbol(is_input_axis=True, is_positive=True) for _ in range(2))
    assert not shape_env.assume_equal(a, b)
    shape_env.begin()
    assert shape_env.assume_equal(a, b)
    shape_env.roll_back()
    assert not shape_env.is_equal(a, b)
    shape_env.begin()
    shape_env.assume_equal(a, b)
    assert [(x.left, x.relation, x.right) for x in shape_env.commit()] == [(a, "==", b)]
    assert shape_env.is_equal(a, b)


def test_branch_equality_does_not_leak_to_parent():
    shape_env = ShapeEnv()
    a = shape_env.create_symbol(is_input_axis=True)
    branch = shape_env.copy_for_subgraph()
    branch.require_equal(a, 1)
    assert (branch.resolve(a), shape_env.resolve(a)) == (1, a)


def test_branch_bound_does_not_leak_through_shared_symbol():
    shape_env = ShapeEnv()
    a = shape_env.create_symbol(is_input_axis=True)
    branch = shape_env.copy_for_subgraph()
    branch.require_at_most(1, a)
    branch.get_minimum(a, 5)
    assert not shape_env.is_at_most(1, shape_env.get_minimum(a, 5))


def test_unsatisfiable_bound_adds_no_constraint():
    shape_env = ShapeEnv()
    a = shape_env.create_symbol(is_input_axis=True)
    shape_env.require_at_most(1000, 8)
    assert not shape_env.is_at_most(5, a)

"""Compares layouts with NumPy on an array in which each element is its source offset."""

import random

import numpy as np

from onnxweld.algebra.dims import make_atom, substitute_atoms
from onnxweld.algebra.layout import ExpandStep, Layout, ReshapeStep, SliceStep, TransposeStep

ATOM_VALUES = {"a": 5, "b": 7}


def evaluate_dims(*dims):
    return tuple(substitute_atoms(dim, ATOM_VALUES.get) for dim in dims)


def compute_offsets(layout):
    result = np.asarray(evaluate_dims(layout.offset)[0])
    for size, stride in (evaluate_dims(*factor) for axis in layout.axes for factor in axis):
        result = result[..., None] + np.arange(size) * stride
    return result.reshape(evaluate_dims(*layout.shape))


def make_random_reshape_target(rng, sizes):
    shape = [1]
    for size in sizes:
        for part in {4: [2, 2], 6: rng.choice([[2, 3], [3, 2]])}.get(size, [size]):
            shape = [*shape[:-1], shape[-1] * part] if rng.random() < 0.4 else [*shape, part]
    return shape


def apply_random_movement(rng, layout, array):
    shape = layout.shape
    match rng.choice(["reshape", "reshape", "transpose", "transpose", "expand", "tile", "select"]):
        case "reshape":
            new_shape = make_random_reshape_target(rng, shape)
            return layout.reshape(new_shape), array.reshape(evaluate_dims(*new_shape))
        case "transpose":
            order = rng.sample(range(len(shape)), len(shape))
            return layout.transpose(order), array.transpose(order)
        case "expand":
            new_shape = [rng.choice([1, 2, make_atom("b")]) if size == 1 else size for size in shape]
            return layout.expand(new_shape), np.broadcast_to(array, evaluate_dims(*new_shape))
        case "tile":
            repeats = [rng.choice([1, 1, 1, 2]) for _ in shape]
            return layout.tile(repeats), np.tile(array, repeats)
    axis = rng.randrange(len(shape))
    if not isinstance(shape[axis], int):
        return None, array
    start, stop = sorted(rng.sample(range(shape[axis] + 1), 2))
    return layout.select(axis, start, stop), array.take(range(start, stop), axis)


def apply_steps(steps, array):
    for step in steps:
        match step:
            case ReshapeStep(shape):
                array = array.reshape(evaluate_dims(*shape))
            case TransposeStep(order):
                array = array.transpose(order)
            case ExpandStep(shape):
                array = np.broadcast_to(array, evaluate_dims(*shape))
            case SliceStep(axis, start, stop):
                array = array.take(range(start, stop), axis)
    return array


def test_layouts_and_plans_match_numpy():
    movement_count = plan_count = 0
    for seed in range(600):
        rng = random.Random(seed)
        shape = tuple(rng.choice([1, 2, 2, 3, 4, 6, make_atom("a"), make_atom("b")]) for _ in range(rng.randint(1, 4)))
        source = array = np.arange(np.prod(evaluate_dims(*shape))).reshape(evaluate_dims(*shape))
        layout = Layout.from_shape(shape)
        for _ in range(5):
            new_layout, new_array = apply_random_movement(rng, layout, array)
            if new_layout is None or new_array.size > 20_000:
                continue
            layout, array, movement_count = new_layout, new_array, movement_count + 1
            assert np.array_equal(compute_offsets(layout), array), seed
            if (steps := layout.plan_steps(shape)) is not None:
                plan_count += 1
                assert np.array_equal(apply_steps(steps, source), array), seed
    assert plan_count > 0.95 * movement_count > 2000


def test_strides_distinguish_axes_of_equal_size():
    packed = Layout.from_shape([27]).reshape([3, 3, 3])
    assert packed.select(0, 1, 2).reshape([3, 3]) != packed.select(1, 1, 2).reshape([3, 3])
    repeated = Layout.from_shape([2, 1]).expand([2, 2]).reshape([4])
    assert compute_offsets(repeated).tolist() == [0, 0, 1, 1]
    assert compute_offsets(Layout.from_shape([2]).tile([2])).tolist() == [0, 1, 0, 1]


def test_reshape_across_factor_boundary_returns_none():
    assert Layout.from_shape([2, 3]).transpose([1, 0]).reshape([2, 3]) is None

import random
from itertools import combinations

import pytest

from onnxweld.report.page.layout import compute_layout


@pytest.mark.parametrize("seed", range(8))
def test_edges_point_downward_and_do_not_intersect_boxes(seed):
    rng = random.Random(seed)
    widths = [rng.randint(30, 200) for _ in range(rng.choice([5, 100]))]
    edges = sorted({(max(0, b - rng.randint(1, 9)), b) for b in range(1, len(widths)) for _ in range(b % 3)})
    layout = compute_layout(widths, edges)
    boxes = [(x - width / 2, x + width / 2, y) for (x, y), width in zip(layout.centers, widths, strict=True)]
    assert all(0 <= left < right <= layout.width and 0 < y < layout.height for left, right, y in boxes)
    assert all(a[1] < b[0] or b[1] < a[0] for a, b in combinations(boxes, 2) if a[2] == b[2])
    for (source, target), (start, *waypoints, end) in zip(edges, layout.routes, strict=True):
        assert (start, end) == (layout.centers[source], layout.centers[target])
        assert start[1] < end[1]
        assert not any(left <= x <= right and y == row for x, y in waypoints for left, right, row in boxes)


def test_two_chains_are_straight_and_do_not_cross():
    x_coordinates = [x for x, _ in compute_layout([40, 80, 60, 30, 90, 50], [(0, 3), (1, 2), (2, 5), (3, 4)]).centers]
    assert (
        x_coordinates[0]
        == x_coordinates[3]
        == x_coordinates[4]
        != x_coordinates[1]
        == x_coordinates[2]
        == x_coordinates[5]
    )

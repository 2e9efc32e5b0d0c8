"""Lays out an acyclic graph with the Sugiyama method: assign rows, minimize crossings, then assign x coordinates.

The first and last steps solve the same linear program, which minimizes edge lengths subject to the spacing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations, pairwise
from statistics import fmean
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

BOX_HEIGHT = 20
ROW_HEIGHT = 36
GAP = 10
SWEEP_COUNT = 12
EDGE_WEIGHTS = (1, 2, 8)  # by the count of dummy endpoints, so that long edges are straightened first

Point = tuple[float, float]


@dataclass(frozen=True)
class Layout:
    """The size of a drawing, the centers of its boxes and the routes of its edges."""

    width: float
    height: float
    centers: list[Point]  # of each box
    routes: list[list[Point]]  # of each edge: its endpoints, and its position in each row that it crosses


@dataclass(eq=False)
class _Vertex:
    """A position in a row: a box or, with zero width, a dummy vertex of an edge that crosses the row."""

    row: int
    width: float = 0
    x: float = 0
    predecessors: list[_Vertex] = field(default_factory=list)
    successors: list[_Vertex] = field(default_factory=list)


def compute_layout(widths: Sequence[float], edges: Sequence[tuple[int, int]]) -> Layout:
    """Position boxes of the given `widths`. `edges` are pairs of box indices, and must not form a cycle."""
    depths = _solve_positions(
        range(len(widths)), edge_weights=dict.fromkeys(edges, 1), min_distances=dict.fromkeys(edges, 1)
    )
    boxes = [_Vertex(round(depths[index]), width) for index, width in enumerate(widths)]
    # The edges that leave one box share their dummy vertices.
    vertices_by_source_and_row = {(index, box.row): box for index, box in enumerate(boxes)}
    chains = []
    for source, target in edges:
        crossed_rows = range(boxes[source].row, boxes[target].row)
        chains.append(
            [
                *(vertices_by_source_and_row.setdefault((source, row), _Vertex(row)) for row in crossed_rows),
                boxes[target],
            ]
        )
    for upper, lower in dict.fromkeys(link for chain in chains for link in pairwise(chain)):
        upper.successors.append(lower)
        lower.predecessors.append(upper)

    rows: list[list[_Vertex]] = [[] for _ in range(max((box.row + 1 for box in boxes), default=0))]
    for vertex in vertices_by_source_and_row.values():
        rows[vertex.row].append(vertex)
    _assign_x_coordinates(_minimize_crossings(rows))
    left = min((vertex.x - vertex.width / 2 for vertex in vertices_by_source_and_row.values()), default=0) - GAP
    right = max((vertex.x + vertex.width / 2 for vertex in vertices_by_source_and_row.values()), default=0) + GAP

    def get_center(vertex: _Vertex) -> Point:
        return round(vertex.x - left, 1), (vertex.row + 0.5) * ROW_HEIGHT

    routes = [list(map(get_center, chain)) for chain in chains]
    return Layout(round(right - left), len(rows) * ROW_HEIGHT, list(map(get_center, boxes)), routes)


def _minimize_crossings(rows: list[list[_Vertex]]) -> list[list[_Vertex]]:
    """Sort `rows` by the barycenter heuristic in alternating sweeps, and return the order with the fewest crossings."""
    orderings = []
    for sweep in range(SWEEP_COUNT):
        for row in rows:
            _assign_row_positions(row)
        for row in reversed(rows) if sweep % 2 else rows:
            row.sort(
                key=lambda vertex: fmean(
                    neighbor.x for neighbor in (vertex.successors if sweep % 2 else vertex.predecessors) or [vertex]
                )
            )
            _assign_row_positions(row)
        orderings.append((_count_crossings(rows), [list(row) for row in rows]))
    return min(orderings, key=lambda ordering: ordering[0])[1]


def _assign_row_positions(row: list[_Vertex]) -> None:
    for index, vertex in enumerate(row):
        vertex.x = (index + 0.5) / len(row)


def _count_crossings(rows: list[list[_Vertex]]) -> int:
    links = ([(vertex.x, lower.x) for vertex in row for lower in vertex.successors] for row in rows)
    return sum((a[0] - b[0]) * (a[1] - b[1]) < 0 for row_links in links for a, b in combinations(row_links, 2))


def _assign_x_coordinates(rows: list[list[_Vertex]]) -> None:
    vertices = [vertex for row in rows for vertex in row]
    min_distances = {(a, b): (a.width + b.width) / 2 + GAP for row in rows for a, b in pairwise(row)}
    links = {(a, b): EDGE_WEIGHTS[(not a.width) + (not b.width)] for a in vertices for b in a.successors}
    for vertex, x in _solve_positions(vertices, edge_weights=links, min_distances=min_distances).items():
        vertex.x = x


def _solve_positions[T](
    items: Sequence[T], edge_weights: Mapping[tuple[T, T], float], min_distances: Mapping[tuple[T, T], float]
) -> dict[T, float]:
    """Return positions >= 0 that minimize the sum of `edge_weights` * |b - a|, with b - a >= `min_distances`."""
    if not min_distances:
        return dict.fromkeys(items, 0)
    column = {item: index for index, item in enumerate(items)}
    identity = sparse.eye_array(len(items), format="csr")
    edge_differences, distance_differences = (
        identity[[column[b] for _, b in pairs]] - identity[[column[a] for a, _ in pairs]]
        for pairs in (edge_weights, min_distances)
    )
    lengths = sparse.eye_array(len(edge_weights))  # one more variable for each |b - a|
    blocks: list[list[Any]] = [
        [edge_differences, -lengths],
        [-edge_differences, -lengths],
        [-distance_differences, None],
    ]
    solution = linprog(
        np.concatenate([np.zeros(len(items)), list(edge_weights.values())]),
        A_ub=sparse.block_array(blocks),
        b_ub=np.concatenate([np.zeros(2 * len(edge_weights)), np.negative(list(min_distances.values()))]),
    )
    assert solution.x is not None, solution.message
    return {item: float(solution.x[index]) for item, index in column.items()}

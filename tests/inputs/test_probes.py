"""Probes with integer and float values outside the default synthetic range."""

import numpy as np
import pytest
from graphs import Graph

from onnxweld.analysis.signature import Ids
from onnxweld.inputs.probes import generate_probes
from onnxweld.inputs.synthetic import create_synthesizer
from onnxweld.io.load import load_model


def collect_probes(model):
    return list(generate_probes(create_synthesizer(load_model(model)), right_padding=False))


@pytest.mark.parametrize("shape", [["batch"], [1], [], ["batch", 4], [2, 3, 4]])
def test_unclassified_integer_input_is_varied(shape):
    graph = Graph()
    model = graph.model(y=graph.Sqrt(graph.Cast(graph.input("count", shape, np.int64), to=1)))

    values = {int(x) for probe in collect_probes(model) for x in probe.feeds[0]["count"].flat}

    assert {0, 2} <= values
    assert max(values) >= 8


def test_ids_exceed_the_assumed_size_of_an_unknown_table():
    graph = Graph()
    ids = graph.input("input_ids", ["batch", "tokens"], np.int64)
    model = graph.model(y=graph.Gather(graph.weight(50, 8), ids * ids))

    assert any(2 < probe.feeds[0]["input_ids"].max(initial=0) < 8 for probe in collect_probes(model))


def test_table_size_is_read_through_clamping():
    graph = Graph()
    ids = graph.input("input_ids", ["batch", "tokens"], np.int64)
    model = graph.model(y=graph.Gather(graph.weight(50, 8), graph.Abs(ids)))

    assert create_synthesizer(load_model(model)).signature.inputs["input_ids"] == Ids(50)


def test_offset_probe_has_large_mean():
    graph = Graph()

    [probe] = collect_probes(graph.model(y=graph.Relu(graph.input("x", [4, 64]))))

    assert probe.is_offset
    assert probe.feeds[0]["x"].mean() / probe.feeds[0]["x"].std() == pytest.approx(100, rel=0.05)

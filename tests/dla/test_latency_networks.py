"""The published latencies that the rates are fitted to, and the networks that they were measured on."""

import functools

import pytest

from surgery.dla.macs import total_macs
from surgery.graph.names import matches
from tools.latency.networks import NETWORKS
from tools.latency.rows import load_rows

ROWS = load_rows()


@functools.cache
def graph_of(network):
    return NETWORKS[network]().graph


def test_the_rows_name_all_the_networks_and_no_others():
    assert {row.network for row in ROWS} == set(NETWORKS)


def test_a_row_has_a_clock_exactly_when_it_ran_on_the_dla():
    assert {(row.device, row.dla_mhz is not None) for row in ROWS} == {("dla", True), ("dla+gpu", True), ("gpu", False)}


@pytest.mark.parametrize(
    ("network", "gmacs"),
    [("resnet18", 1.814), ("resnet50", 4.089), ("yolov5s_672", 16.5 / 2 * (672 / 640) ** 2), ("yolo11n", 6.5 / 2)],
)
def test_a_network_has_the_macs_that_its_authors_publish(network, gmacs):
    assert total_macs(graph_of(network)) / 1e9 == pytest.approx(gmacs, rel=0.01)


def test_each_pattern_of_a_row_matches_the_nodes_that_it_means():
    found = {
        pattern: [node.op_type for node in graph_of(row.network) if matches(node.name, pattern)]
        for row in ROWS
        for pattern in (*row.gpu, *row.keep_fp16)
    }
    assert found == {
        "add*": ["Add"],
        "/layer*/Add": ["Add"] * 8,
        "/fc/*": ["Gemm"],
        "/model.24/m.*/Conv": ["Conv"] * 3,
        "/model.23/cv3/*": ["Conv", "Sigmoid", "Mul"],
    }


@pytest.mark.parametrize("network", NETWORKS)
def test_a_network_has_static_shapes_and_distinct_names_and_weights(network):
    graph = graph_of(network)
    assert all(value.shape.is_static() for node in graph for value in node.outputs)
    assert len({node.name for node in graph}) == len(graph)
    weights = [node.inputs[1].const_value.numpy().flat[0] for node in graph if node.op_type in ("Conv", "Gemm")]
    assert len(set(weights)) == len(weights)

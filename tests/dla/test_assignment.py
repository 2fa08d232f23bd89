"""The assignment of several models to the DLA cores and the GPU."""

import itertools
import random
from dataclasses import replace

import pytest

from surgery.dla.assignment import NEAR_TIE, Assignment, Board, Stream, assign

ORIN = Board(2, 16, 1.81)


def stream(dla=10.0, gpu=0.1, alone=2.0, loadables=1, fps=None):
    return Stream(dla, gpu, alone, loadables, fps)


def test_wanted_rates_are_met_on_separate_cores_for_headroom():
    found = assign([stream(fps=30), stream(dla=0.5, fps=30)], ORIN)
    assert (found.cores, found.frame_rates(), found.missed()) == ([0, 1], [30, 30], [])
    assert found.loads([30, 30])[None] == pytest.approx(0.006)


def test_the_model_that_costs_the_gpu_least_makes_room():
    found = assign([stream(alone=alone, fps=60) for alone in (3, 1, 2)], ORIN)
    assert found.cores == [0, None, 1]


def test_two_cores_do_what_the_target_says():
    one, two = (assign([stream(gpu=0, alone=1e6)] * number, ORIN) for number in (1, 2))
    assert sum(two.frame_rates()) / sum(one.frame_rates()) == pytest.approx(1.81)
    assert two.loads(two.frame_rates()) == pytest.approx({0: 1, 1: 1, None: 0})


def test_a_core_holds_only_so_many_loadables():
    cores = assign([stream(dla=1, loadables=9, fps=10)] * 3 + [stream(loadables=17, fps=1)], ORIN).cores
    assert (set(cores[:3]), cores[3]) == ({0, 1, None}, None)


def test_one_stream_is_no_faster_than_its_latency():
    found = assign([stream(dla=5, gpu=5, alone=20, fps=150)], ORIN)  # each device alone could do 200
    assert (found.frame_rates(), found.missed()) == ([pytest.approx(100)], [0])


def test_an_impossible_rate_does_not_hold_back_the_others():
    found = assign([stream(fps=1e6), stream(gpu=0, fps=30)], ORIN)
    assert (found.cores, found.frame_rates(), found.missed()) == ([None, 0], pytest.approx([500, 30]), [0])


@pytest.mark.parametrize(("alone", "core"), [(9.8, 0), (9, None)])
def test_less_gpu_wins_a_near_tie(alone, core):
    assert assign([stream(alone=alone)], ORIN).cores == [core]


def test_the_rest_share_what_the_wanted_rates_leave():
    found = assign([stream(fps=250), stream(), stream(alone=3)], Board(0, 0, 1.81))
    assert found.frame_rates() == pytest.approx([250, 100, 100])


def test_the_worst_latency_waits_on_each_device_that_is_used():
    found = Assignment([stream(), stream(dla=4, gpu=0), stream(), stream(dla=7)], Board(2, 16, 1.6), [0, 0, None, 1])
    assert [found.worst_latency_ms(n) for n in range(4)] == pytest.approx([17.5 + 2.2, 17.5, 2.2, 8.75 + 2.2])


@pytest.mark.parametrize("seed", range(12))
def test_no_assignment_is_better(seed):
    draw, board = random.Random(seed).uniform, replace(ORIN, cores=1 + seed % 3)
    free = [stream(draw(1, 20), draw(0, 1), draw(1, 6), int(draw(0, 12))) for _ in range(4)]
    wanting = [replace(each, wanted_fps=draw(10, 40)) for each in free]
    possible = [
        cores
        for cores in itertools.product([None, *range(board.cores)], repeat=4)
        if all(at is None or each.loadables for each, at in zip(free, cores, strict=True))
        and all(sum(s.loadables for s, at in zip(free, cores, strict=True) if at == n) <= 16 for n in range(3))
    ]
    rates = [each.wanted_fps for each in wanting]
    loads = {cores: Assignment(wanting, board, cores).loads(rates) for cores in possible}
    least = min(each[None] for each in loads.values() if max(each.values()) <= 1)
    assert loads[tuple(assign(wanting, board).cores)][None] == pytest.approx(least)
    highest = max(Assignment(free, board, cores).frame_rates()[0] for cores in possible)
    found = assign(free, board)
    assert found.frame_rates()[0] >= highest * (1 - NEAR_TIE)
    assert max(found.loads(found.frame_rates()).values()) <= 1 + 1e-9

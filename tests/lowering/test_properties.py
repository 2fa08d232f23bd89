import contextlib
from collections import Counter

import onnx
import pytest

from surgery.passes.lowering import alternatives
from surgery.passes.lowering.rules import RULES
from tests.lowering import beyond_cnns, generators, three_dimensions
from tests.lowering.properties import GENERATORS, SEEDS, assert_lowers, draw, target_for


@pytest.mark.parametrize("generator", GENERATORS, ids=lambda generator: generator.__name__)
def test_seeded_models_lower_whole(generator, parsed):
    changes = Counter()
    for seed in range(SEEDS):
        model = draw(generator, seed)
        with _named(f"seed {seed} on {target_for(seed)}:\n{onnx.printer.to_text(model.graph)[:3000]}"):
            changes += assert_lowers(model, target_for(seed), parsed)
    assert set(GENERATORS[generator]) <= set(changes)


@contextlib.contextmanager
def _named(case):
    try:
        yield
    except Exception as problem:
        raise AssertionError(case) from problem


def test_every_rule_has_a_generator():
    assert {generators.max_pools, beyond_cnns.recurrent_layers, three_dimensions.volume_convolutions} <= set(GENERATORS)
    drawn = [rule for rule in RULES if rule not in alternatives.RULES]  # test_alternatives.py has those
    assert {rule.name for rule in drawn} == {name for names in GENERATORS.values() for name in names}

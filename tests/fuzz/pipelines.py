"""The default pipeline on a random graph, from file to file, judged by plain ONNX Runtime."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

from surgery import Pipeline
from surgery.pipeline.schema.settings import default_passes
from tests.fuzz.graphs import random_model, unnamed
from tests.models import interface, run

TARGETS = ("orin-jp6", "xavier", "orin-jp7", "orin-jp6", "spark", "orin-jp5", "gpu")


def movement(model, feeds, step):
    """How far each output of the original moves when its inputs do by this share. No result can do better."""
    rng = np.random.RandomState(0)

    def nudge(array):
        return array * (1 + step * rng.choice([-1, 1], array.shape)).astype(array.dtype)

    moved = run(model, {name: nudge(array) for name, array in feeds.items()})
    return [np.abs(one - other).max() for one, other in zip(run(model, feeds), moved, strict=True)]


def complaint(model):
    try:
        return onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as problem:
        return problem


def converts_rightly(seed):
    """Our own verification is off, so that it hides nothing. With it on, no exact pass may be blamed."""
    stored, feeds = random_model(seed)
    model = unnamed(stored)
    target, wanted = TARGETS[seed % len(TARGETS)], run(model, feeds)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        onnx.save(stored, folder / "in.onnx")
        np.savez(folder / "in.npz", **feeds)
        for precision, tolerance, step in (("keep", 1e-4, 2**-20), ("fp16", 0.03, 2**-9)):
            settings = {"input": "in.onnx", "output": "out.onnx", "target": target}
            settings |= {"passes": default_passes(precision, target)}
            checked = {"data": "in.npz", "split": seed % 2 == 1}
            Pipeline.from_dict(settings | (checked if precision == "fp16" else {"verify": False}), folder).run()
            result = onnx.load(folder / "out.onnx")
            assert complaint(result) is None or complaint(model) is not None
            assert interface(result) == interface(model)
            for want, got, moved in zip(wanted, run(result, feeds), movement(model, feeds, step), strict=True):
                assert (got.shape, got.dtype) == (want.shape, want.dtype)
                np.testing.assert_allclose(got, want, 0, tolerance * max(np.abs(want).max(), 0.1) + 4 * moved)

"""The default pipeline on a random graph, from file to file, judged by plain ONNX Runtime."""

import json
import tempfile
from pathlib import Path

import numpy as np
import onnx

from surgery import Pipeline, SurgeryError
from surgery.commands.check.examining import check_model
from surgery.pipeline.settings import default_passes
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


def converted(model, folder, target, precision, **settings):
    settings |= {
        "input": "in.onnx",
        "output": "out.onnx",
        "target": target,
        "passes": default_passes(precision, target),
    }
    try:
        Pipeline.from_dict(settings, folder).run()
    except SurgeryError as problem:
        if str(problem).startswith("TensorRT"):  # such as a Conv in 4 dimensions
            return None
        # FP16 cannot hold a small difference of two large numbers. Where ONNX and its runtime disagree on the shapes,
        # nothing can be verified. Both refusals are right, if the result is good on the scale of the model's numbers.
        too_fine = "Verification failed in pass 'convert-dtype'" in str(problem)
        if not (too_fine or ("cannot run the original" in str(problem) and complaint(model))):
            raise
        Pipeline.from_dict(settings | {"verify": False, "data": None}, folder).run()
    assert_check_agrees(folder / "out.onnx")
    return onnx.load(folder / "out.onnx")


def assert_check_agrees(model):
    """`check` of a converted model gives the placement in its manifest."""

    def essentials(placement):
        nodes = [(node["name"], node["op"], node["device"]) for node in placement["nodes"]]
        return nodes, [placement[key] for key in ("target", "segments", "loadables", "dla_mac_share")]

    stored = json.loads(model.with_suffix(".manifest.json").read_text())["placement"]
    assert essentials(check_model(model, fixes=False).summary()) == essentials(stored)


def converts_rightly(seed):
    """With no change of precision our own verification is off, so that it hides nothing."""
    stored, feeds = random_model(seed)
    model, target = unnamed(stored), TARGETS[seed % len(TARGETS)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        onnx.save(stored, folder / "in.onnx")
        np.savez(folder / "in.npz", **feeds)
        exact = converted(model, folder, target, "keep", verify=False)
        halved = converted(model, folder, target, "fp16", data="in.npz", split=seed % 2 == 1)
    for result, precision in ((exact, "keep"), (halved, "fp16")):
        if result is not None:
            assert_agrees(model, result, feeds, precision)


def assert_agrees(model, result, feeds, precision):
    tolerance, step = (1e-4, 2**-20) if precision == "keep" else (0.03, 2**-9)
    assert complaint(result) is None or complaint(model) is not None
    assert interface(result) == interface(model)
    for want, got, moved in zip(run(model, feeds), run(result, feeds), movement(model, feeds, step), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(got, want, 0, tolerance * max(np.abs(want).max(), 0.1) + 4 * moved)


def runs_without_the_gpu(seed):
    """The run verifies its chain of parts. Each DLA part must then need no other device, even when taken by itself."""
    (model, feeds), target = random_model(seed), TARGETS[seed % (len(TARGETS) - 1)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        onnx.save(model, folder / "in.onnx")
        np.savez(folder / "in.npz", **feeds)
        try:
            converted(model, folder, target, "fp16", data="in.npz", goal="no-gpu")
        except SurgeryError as problem:
            if "no node is predicted to run on the DLA" in str(problem) or "need static shapes" in str(problem):
                return
            raise
        assert not list(folder.glob("*.gpu.onnx"))
        for part in folder.glob("*.dla.onnx"):
            assert not check_model(part, fixes=False).placement.off_the_dla()

"""Lowering's seeded models in INT8: whatever the graph, the files compute what the simulation reported."""

import numpy as np
import onnx
import pytest

from surgery import Pipeline, SurgeryError
from surgery.pipeline.settings import default_passes
from surgery.verify.accuracy import Noise
from tests.int8.nets import as_built, quantizing_in_fp32
from tests.lowering import generators
from tests.lowering.properties import SEEDS
from tests.lowering.test_tangles import LIGHT, tangled
from tests.models import all_on_the_dla, feeds_for, interface, noise, run

IN_FLOATS = [each for each in LIGHT if each is not generators.integer_images]


@pytest.mark.parametrize("generator", IN_FLOATS, ids=lambda each: each.__name__)
@pytest.mark.parametrize("seed", range(SEEDS // 6))
def test_the_files_compute_what_was_simulated(folder, generator, seed):
    model, pins = tangled(generator, seed)
    target = ("orin-jp6", "orin-jp7", "xavier", "gpu")[(seed + 2 * IN_FLOATS.index(generator)) % 4]
    onnx.save(model, "in.onnx")
    data = {name: np.asarray(noise(8, *array.shape), array.dtype) for name, array in feeds_for(model).items()}
    np.savez("data.npz", **data)
    settings = {"input": "in.onnx", "output": "out.onnx", "target": target, "data": "data.npz"}
    passes = all_on_the_dla(default_passes("int8", target, min_snr=-200, keep_fp16=pins))
    try:
        found = Pipeline.from_dict(settings | {"passes": passes, "verify": {"test_data": "data.npz"}}).run().int8
    except SurgeryError as problem:
        if "No layer can run in INT8" in str(problem) and not (folder / "out.onnx").exists():
            return
        raise
    written = onnx.load("out.onnx")
    onnx.checker.check_model(written, full_check=True)
    assert interface(written) == interface(model)
    built, noises = quantizing_in_fp32(as_built()), [Noise() for _ in model.graph.output]
    for index in range(8):
        feeds = {name: array[index] for name, array in data.items()}
        for each, want, got in zip(noises, run(model, feeds), run(built, feeds), strict=True):
            each.add(want, got)
    for value, each in zip(model.graph.output, noises, strict=True):
        if value.type.tensor_type.elem_type != onnx.TensorProto.FLOAT:
            continue  # it has an agreement in place of a signal-to-noise ratio
        # Past 45 dB it is FP16's rounding, which only the simulation forces. The two also round ties apart.
        assert min(found.simulation.outputs.snr[value.name], 45) == pytest.approx(min(each.decibels, 45), abs=3)

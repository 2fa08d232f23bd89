"""Gives a build the golden inputs of its conversion."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from surgery.commands.golden import golden_inputs
from surgery.data.noise import noise
from surgery.data.samples import inputs_of
from surgery.deploy.board.checking import simulated_tensors
from surgery.deploy.board.jobs import Tensors
from surgery.deploy.planning import BuildUnit
from surgery.pipeline.result import Result


def samples_for(unit: BuildUnit, result: Result) -> list[Tensors]:
    """A part gets the tensors that the simulation of the whole model computes, or noise after a plugin."""
    if unit.model is result.model:
        return list(golden_inputs(result))
    inputs, scales = inputs_of(unit.model), result.int8.scales if result.int8 else {}
    samples: list[Tensors] = []
    for feeds in golden_inputs(result):
        known = dict(simulated_tensors(result.model, [each.name for each in inputs], feeds))
        for each in inputs:
            if each.name not in known:
                known |= next(noise([each]))
            elif each.dtype == ir.DataType.INT8 and known[each.name].dtype.kind == "f":  # a camera's packed pixels
                known[each.name] = np.rint(known[each.name] / scales[each.name]).clip(-128, 127).astype(np.int8)
        samples.append(known)
    return samples

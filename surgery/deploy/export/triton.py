"""The export for Triton: a model repository, with an ensemble if the model was split."""

from __future__ import annotations

import re
from dataclasses import replace

from surgery.deploy.companions import stem_of
from surgery.deploy.converted import Converted
from surgery.deploy.export.contents import CONVERT_AGAIN, README, Export, Product, check_linear
from surgery.errors import SurgeryError
from surgery.inference.deployment import Deployment, Stage, Tensor

_REPOSITORY = "repository"


def for_triton(export: Export) -> None:
    converted = export.converted
    if converted.needs.options.is_strict:
        raise SurgeryError(
            "Triton loads only TensorRT engines, and does not pack tensors into the DLA's own formats. "
            f"{converted.path.name} is built without GPU fallback, and so has those. {CONVERT_AGAIN} For an ensemble "
            "of its parts, keep --split."
        )
    if is_ensemble := len(converted.parts) > 1:
        export.deployment = replace(_in_parts(converted), dla_core=export.deployment.dla_core)
    name, stages = re.sub(r"[^A-Za-z0-9]+", "_", stem_of(converted.path)).strip("_") or "net", export.deployment.stages
    models = {f"{name}_{index}_{each.device}" if is_ensemble else name: each for index, each in enumerate(stages)}
    for own, stage in models.items():
        check_linear(stage, "Triton")
        if scalar := next((each for each in (*stage.inputs, *stage.outputs) if not each.shape), None):
            raise SurgeryError(
                f"Triton has no tensors without an axis, and '{scalar.name}' is {scalar}. Fix such an input with "
                "--constant, leave out --split, or give it an axis in the original model."
            )
        export.add(f"{_REPOSITORY}/{own}/config.pbtxt", "triton/engine.pbtxt", name=own, stage=stage)
        export.products[f"{_REPOSITORY}/{own}/1/model.plan"] = Product(stage)
    tensors = _between(stages)
    inputs = [tensors[each.name] for each in export.deployment.inputs if each.name in tensors]
    outputs = [tensors[each.name] for each in export.deployment.outputs]
    if is_ensemble:
        values = {"name": name, "models": models, "inputs": inputs, "outputs": outputs}
        export.add(f"{_REPOSITORY}/{name}/config.pbtxt", "triton/ensemble.pbtxt", **values)
        export.files[f"{_REPOSITORY}/{name}/1/.keep"] = []  # an ensemble needs the folder of a version too
    export.add_model()
    export.add(README, "triton/README.md", name=name, models=models, inputs=inputs, outputs=outputs)


def _in_parts(converted: Converted) -> Deployment:
    """Makes each part an engine of its own. With GPU fallback, the conversion itself builds only the whole model."""
    stem, units = stem_of(converted.path), converted.units(in_parts=True)
    bound = {stem + unit.tag + unit.plan.suffix: (*unit.plan.inputs, *unit.plan.outputs) for unit in units}
    return converted.deployed(bound, in_parts=True)


def _between(stages: tuple[Stage, ...]) -> dict[str, Tensor]:
    """Returns every engine's tensors. An ensemble hands them on as they are, so both sides must agree."""
    tensors: dict[str, Tensor] = {}
    for tensor in (each for stage in stages for each in (*stage.inputs, *stage.outputs)):
        if (first := tensors.setdefault(tensor.name, tensor)) != tensor:
            raise SurgeryError(
                f"One part has '{tensor.name}' as {first}, and another as {tensor}, which Triton does not convert. "
                "Convert without 'input_format' and 'output_format', or without --split."
            )
    return tensors

"""The export for DeepStream: nvinfer's config, the labels, and a parser where the outputs need one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from surgery.data.declaration import LETTERBOX_GREY, Preprocessing
from surgery.data.images import Format, format_of
from surgery.data.samples import Input
from surgery.deploy.export.box_parser import candidates_of
from surgery.deploy.export.contents import README, Export, Product, check_linear
from surgery.errors import SurgeryError, listing
from surgery.inference.deployment import Stage
from surgery.verify.tasks.base import AnyTask
from surgery.verify.tasks.classification import Classification
from surgery.verify.tasks.detection import Detection
from surgery.verify.tasks.segmentation import Segmentation

_ENGINE, _LABELS, _PARSER = "model.engine", "labels.txt", "libparser.so"
_COLOURS = {"rgb": 0, "bgr": 1, "gray": 2}
_DETECTOR, _CLASSIFIER, _SEGMENTATION, _UNPARSED = 0, 1, 2, 100
_NMS, _NO_CLUSTERING = 2, 4
_UNNAMED_CLASSES = 1024  # allowed for where a model gives class numbers, and does not say how many there are
_FOLD = "Convert it with --camera rgb --float-frames and its --preprocess, which folds that into the model."


def for_deepstream(export: Export, preprocessing: Preprocessing, recognize: Callable[[], AnyTask | None]) -> None:
    """`recognize` runs the model, so it is called only once the engine is known to suit DeepStream."""
    stage = export.only_engine("DeepStream")
    check_linear(stage, "DeepStream")
    fmt = _check_tensors(export, stage, preprocessing)
    keys: dict[str, Any] = {"gie-unique-id": 1, "model-engine-file": _ENGINE, "batch-size": fmt.batch}
    keys |= {"enable-dla": 1, "use-dla-core": export.deployment.dla_core} if stage.device == "dla" else {}
    keys |= _input_keys(export, preprocessing, fmt)
    task = recognize()
    keys |= _output_keys(export, stage, task)
    export.products[_ENGINE] = Product(stage)
    if has_parser := "custom-lib-path" in keys:
        export.add("Makefile", "deepstream/Makefile", library=_PARSER)
    export.add_model(then=["make"] * has_parser)
    threshold = task.confident if isinstance(task, Detection) else None
    export.add("config_infer.txt", "deepstream/config_infer.txt", keys=keys, threshold=threshold)
    export.add(README, "deepstream/README.md", task=task, keys=keys, fmt=fmt, stage=stage)


def _check_tensors(export: Export, stage: Stage, preprocessing: Preprocessing) -> Format:
    if len(stage.inputs) != 1:
        names = listing(repr(each.name) for each in stage.inputs)
        raise SurgeryError(f"nvinfer feeds one image, and the model takes {names}. Fix the others with --constant.")
    (image,), originals = stage.inputs, (*export.deployment.inputs, *export.deployment.outputs)
    for tensor, original in zip((image, *stage.outputs), originals, strict=True):
        if tensor.static_shape is None:
            raise SurgeryError(f"nvinfer needs static shapes, and '{tensor.name}' is {tensor}. Convert with --shape.")
        if (tensor.shape, tensor.dtype == "float16") != (original.shape, original.dtype == "float16"):
            raise SurgeryError(
                f"nvinfer would misread '{tensor.name}', which the engine has as {tensor}. Convert without --dla-io, "
                "'input_format' and 'output_format'."
            )
    shape = image.shape or ()
    if len(shape) != 4 or {shape[1], shape[3]}.isdisjoint((1, 3)):
        raise SurgeryError(
            f"nvinfer feeds a batch of images with 1 or 3 channels, and '{image.name}' is {image}. Use --for python, "
            "cpp or triton."
        )
    if image.dtype != "float32":
        raise SurgeryError(
            f"nvinfer feeds FP32, and '{image.name}' is {image}. Convert the original with --float-frames and "
            "--camera rgb. If the original takes FP32 itself, you can also leave --camera out."
        )
    fmt = format_of(Input(image.name, ir.DataType.FLOAT, ir.Shape(shape)), preprocessing)
    for tensor in stage.outputs:
        if tensor.dtype not in ("float32", "int32", "int64"):
            raise SurgeryError(
                f"nvinfer reads FP32 and 32-bit or 64-bit integers, and '{tensor.name}' is {tensor}. Export the "
                "original with such an output, and convert it without --uint8-output."
            )
        if (tensor.shape or ())[:1] != (fmt.batch,):
            raise SurgeryError(
                f"nvinfer takes an output's first axis for the batch of {fmt.batch}, and '{tensor.name}' is {tensor}. "
                "Export the original with a batch axis there, or cut it off earlier with the extract pass."
            )
    return fmt


def _input_keys(export: Export, given: Preprocessing, fmt: Format) -> dict[str, Any]:
    """nvinfer computes `factor * (pixel - offset)`, with one factor for all channels."""
    if not given.scales_pixels:
        raise SurgeryError(
            "nvinfer's config needs the model's preprocessing, and the conversion declared none. Add --preprocess "
            "imagenet, yolo, unit or raw, or a mean and std."
        )
    means, deviations = given.value("mean", (0,)), given.value("std", (1,))
    if len(set(deviations)) > 1:
        raise SurgeryError(f"nvinfer scales all colours alike, and this model's 'std' differs between them. {_FOLD}")
    keys = {
        "infer-dims": f"{fmt.channels};{fmt.height};{fmt.width}",
        "network-input-order": int(fmt.channels_last),
        "model-color-format": _COLOURS["gray" if fmt.channels == 1 else given.channels or "rgb"],
        "net-scale-factor": given.white / (255 * deviations[0]),
        "offsets": ";".join(str(255 * mean / given.white) for mean in means * (fmt.channels // len(means))),
    }
    keys |= dict.fromkeys(("maintain-aspect-ratio", "symmetric-padding"), int(given.fitting == "letterbox"))
    if given.fitting == "letterbox" and (fill := given.value("fill", LETTERBOX_GREY)):
        export.notices.append(f"nvinfer's letterbox has black bars, and no key makes them the declared grey of {fill}.")
    if given.fitting == "crop":
        export.notices.append(
            "The declared preprocessing crops the centre, and nvinfer can only stretch the whole frame. To crop, put "
            "nvvideoconvert with its src-crop before it."
        )
    return keys


def _output_keys(export: Export, stage: Stage, task: AnyTask | None) -> dict[str, Any]:
    raw = {"output-tensor-meta": int(task is None or len(task.outputs) < len(stage.outputs))}
    if isinstance(task, Detection):
        return raw | _detector_keys(export, stage, task)
    if isinstance(task, Classification):
        labels = [task.class_name(index) for index in range(task.classes)]
        export.add("parser.cpp", "deepstream/class_parser.cpp", task=task, labels=labels)
        parser = {"custom-lib-path": _PARSER, "parse-classifier-func-name": "ParseClasses"}
        return raw | {"network-type": _CLASSIFIER, "classifier-threshold": 0.2} | parser
    if isinstance(task, Segmentation) and task.probabilities and task.axis == 1:
        if [len(each.shape or ()) for each in stage.outputs] == [4]:
            return {"network-type": _SEGMENTATION, "segmentation-threshold": 0.5 * (task.form == "mask")}
    export.notices.append(
        "No parser fits the outputs, so nvinfer attaches them to each frame as they are, as NvDsInferTensorMeta."
        + " If the model is a detector or a classifier, add --task and --data." * (task is None)
    )
    return {"network-type": _UNPARSED, "output-tensor-meta": 1}


def _detector_keys(export: Export, stage: Stage, task: Detection) -> dict[str, Any]:
    head, candidates = task.head, list(candidates_of(task.head, stage.outputs))
    are_final = candidates[0].classes is not None
    classes = max(head.classes, _UNNAMED_CLASSES) if are_final and not task.class_names else head.classes
    export.files[_LABELS] = ["".join(f"{_label(task, index)}\n" for index in range(classes)).encode(errors="replace")]
    export.add("parser.cpp", "deepstream/box_parser.cpp", head=head, candidates=candidates, outputs=stage.outputs)
    keys = {"network-type": _DETECTOR, "num-detected-classes": classes, "labelfile-path": _LABELS}
    keys |= {"custom-lib-path": _PARSER, "parse-bbox-func-name": "ParseBoxes"}
    keys |= {"cluster-mode": _NO_CLUSTERING if are_final else _NMS}
    if head.points or head.prototypes:
        export.notices.append(
            "The parser gives the boxes. Masks and keypoints are in each frame's NvDsInferTensorMeta."
        )
        keys |= {"output-tensor-meta": 1}
    return keys


def _label(task: AnyTask, index: int) -> str:
    """nvinfer ends a label at a semicolon or a line break, and skips an empty line, which would shift the rest."""
    return " ".join(task.class_name(index).replace(";", ",").replace("\0", " ").split()) or f"class {index}"

"""The export for Ultralytics: the header that makes an engine a file which `YOLO(...)` loads."""

from __future__ import annotations

import ast
import json

from surgery.deploy.export.contents import MODEL, README, Export, Product, check_linear
from surgery.errors import SurgeryError, listing
from surgery.inference.deployment import Stage

ENGINE = "yolo.engine"
_NEEDED = ("task", "names", "stride")


def for_ultralytics(export: Export) -> None:
    stage = export.only_engine("Ultralytics")
    check_linear(stage, "Ultralytics")
    metadata = dict(export.converted.whole.model.metadata_props)
    if missing := [key for key in _NEEDED if key not in metadata]:
        raise SurgeryError(
            f"The metadata of {stage.model} has no {listing(map(repr, missing))}, so Ultralytics could not read its "
            "outputs. Convert a model that Ultralytics has exported with format=onnx."
        )
    _check_interface(export, stage)
    if (shape := stage.inputs[0].static_shape) is not None:  # the conversion may have pinned it
        metadata |= {"batch": str(shape[0]), "channels": str(shape[1]), "imgsz": str(list(shape[2:]))}
        metadata["args"] = repr(_arguments(metadata.get("args", "{}")) | {"dynamic": False, "batch": shape[0]})
    metadata |= {"dla": str(export.deployment.dla_core)} if stage.device == "dla" else {}
    header = json.dumps(metadata).encode()
    export.files["metadata.json"] = [header]
    export.products[ENGINE] = Product(stage, len(header).to_bytes(4, "little") + header)
    export.add_model(then=["python3 add_header.py"])
    export.add("add_header.py", "ultralytics/add_header.py", engine=f"{MODEL}/{stage.engine}", stage=stage, to=ENGINE)
    export.add(README, "ultralytics/README.md", engine=ENGINE, stage=stage)


def _check_interface(export: Export, stage: Stage) -> None:
    """Ultralytics preprocesses and decodes by itself, so the engine must take and give what its own export does."""
    manifest = export.converted.manifest
    if manifest.camera:
        raise SurgeryError("Ultralytics preprocesses each frame by itself. Convert it without --camera.")
    if any(each.name == "extract" for each in manifest.passes):
        raise SurgeryError("Ultralytics needs the whole of its own model. Convert it without the extract pass.")
    originals = {each.name: each for each in (*export.deployment.inputs, *export.deployment.outputs)}
    for tensor in (*stage.inputs, *stage.outputs):
        if tensor.shape != originals[tensor.name].shape:
            raise SurgeryError(
                f"Ultralytics would misread '{tensor.name}', which is {tensor}. Convert it without --dla-io."
            )
    image, *others = stage.inputs
    if others or image.name != "images" or len(image.shape or ()) != 4 or image.dtype not in ("float32", "float16"):
        taken = listing(f"'{each.name}' ({each})" for each in stage.inputs)
        raise SurgeryError(
            f"Ultralytics feeds one float image named 'images', and the engine takes {taken}. Convert the model as "
            "Ultralytics has exported it."
        )


def _arguments(text: str) -> dict[str, object]:
    try:
        return dict(ast.literal_eval(text))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise SurgeryError(
            "The 'args' in the model's metadata are damaged. Export it again from Ultralytics."
        ) from None

"""The load-calibration-cache pass."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from surgery.errors import SurgeryError, brief, count, listing, shown
from surgery.graph.cutting import tensors_by_name
from surgery.graph.interface import inline_functions
from surgery.graph.scales import SCALE, Scale
from surgery.passes.base import Context
from surgery.passes.quantizing.qdq import is_quantized_in_any_way, prepare_for_int8
from surgery.quant.cache import decode_cache
from surgery.quant.measuring import activations
from surgery.quant.spreading import spread_scales

_LARGEST = 2**26  # bytes, which is room for a million tensors
_OF_TENSORRT = ("(Unnamed Layer*", "ONNXTRT_")  # how the names of the tensors that its parser adds begin


def load_cache(model: ir.Model, context: Context, path: Path) -> None:
    graph, report, name = model.graph, context.report, f"The calibration cache {shown(path)}"
    if is_quantized_in_any_way(model):
        raise SurgeryError("The model has Q/DQ nodes, which hold its scales. Leave the calibration cache out.")
    try:
        if path.stat().st_size > _LARGEST:
            raise SurgeryError(f"{name} is larger than the limit of 64 MiB. Name the text file that TensorRT wrote.")
        scales = decode_cache(path.read_bytes(), name, foreign=True)
    except OSError as problem:
        raise SurgeryError(f"{name} cannot be read: {brief(problem)}. Correct its path.") from None
    inline_functions(model)
    tensors = tensors_by_name(graph)
    named = [each for each in scales if not each.startswith(_OF_TENSORRT)]
    unknown = [each for each in named if each not in tensors]
    if 2 * len(unknown) >= len(named):
        such_as = f", such as {listing(map(repr, unknown), 3)}" if unknown else ""
        raise SurgeryError(
            f"{name} has {count(len(named), 'tensor')}, and this model lacks {len(unknown)} of them{such_as}. "
            "Give the cache that TensorRT wrote for this very file, or calibrate with --data."
        )
    taken = [value for value in activations(graph) if value.name in scales]
    for value in taken:
        SCALE.set(value, Scale(scales[value.name or ""]))
    report.changed("took a scale from the cache", len(taken))
    spread_scales(graph)
    if lacking := [value.name or "" for value in activations(graph) if SCALE.get(value) is None]:
        then = "calibrate measures them" if context.real_data else "Their layers stay in FP16 unless you give --data"
        report.note(f"The cache lacks {count(len(lacking), 'tensor')}: {listing(lacking, 20)}. {then}.")
    if unknown:
        report.note(f"The model lacks {count(len(unknown), 'tensor')} of the cache: {listing(unknown, 5)}.")
    prepare_for_int8(model, context)
    context.given_scales = True

"""Infers from the graph a weight's role, its PyTorch module, and what the exporter did to it."""

from __future__ import annotations

import re
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from surgery.graph.constants import FLOATS, Array, dims, read
from surgery.graph.nodes import QUANTIZERS, attribute, input_at, is_op
from surgery.graph.provenance import provenance_or_own
from surgery.graph.weights import Filters, is_made_up, is_parameter_name, is_read_as_parameter, own_uses, stored
from surgery.weights.naming import normalized

LAYERS = ("Conv", "ConvTranspose", "Gemm")
_OPS_WITH_SETTINGS = ("Resize", "Upsample", "Clip", "Pad", "Range", "Dropout", "OneHot", "NonMaxSuppression", "Pow")
_SCOPES, _RULES = "pkg.torch.onnx.name_scopes", "pkg.onnxscript.rewriter.rule_name"


def is_distinctive(array: Array) -> bool:
    """Returns whether matching these values proves a common source. Uniform arrays and round scalars prove nothing."""
    if array.dtype.kind in "OSU" or not array.size:
        return False
    first = array.flat[0]
    if array.size > 1:
        return bool((array != first).any())
    with np.errstate(over="ignore"):
        rounded = np.array(float(f"{float(first):.4g}")).astype(array.dtype)
    return bool(np.isfinite(rounded) and rounded != first)


def is_learnt(weight: ir.Value) -> bool:
    """Returns whether a checkpoint must supply this weight. Shapes, bounds and exporter fills belong to the graph."""
    tensor, name = stored(weight), provenance_or_own(weight).exported_as or weight.name or ""
    uses = list(weight.uses())
    if tensor.dtype == ir.DataType.STRING or not tensor.size or not (uses or weight.is_graph_output()):
        return False
    if is_parameter_name(name) or any(node.op_type in QUANTIZERS and index < 2 for node, index in uses):
        return True
    if tensor.dtype not in FLOATS or (uses and all(is_op(node, *_OPS_WITH_SETTINGS) and index for node, index in uses)):
        return False
    if name.startswith("onnx::"):  # what the TorchScript exporter computes from parameters
        return True
    if is_made_up(name):
        return tensor.size > 1 and is_distinctive(read(tensor))
    return tensor.size > 1 or "." in name or is_read_as_parameter(weight)


def layers_of(weight: ir.Value) -> list[ir.Node]:
    """Returns the consumers if the weight is the kernel of each and they agree on its channels, as folding requires."""
    uses = list(weight.uses())
    if all(is_op(node, *LAYERS) and index == 1 for node, index in uses) and len(dims(stored(weight))) > 1:
        if len({filters_of(node, dims(stored(weight))) for node, _ in uses}) == 1:
            return [node for node, _ in uses]
    return []


def filters_of(layer: ir.Node, shape: tuple[int, ...]) -> Filters:
    if is_op(layer, "ConvTranspose"):
        return Filters(shape, 1, attribute(layer, "group", 1))
    return Filters(shape, 0 if is_op(layer, "Conv") or attribute(layer, "transB") else len(shape) - 1)


def is_right_operand(weight: ir.Value) -> bool:
    """Returns whether the weight is W in x @ W, for which PyTorch's [out, in] layout must be transposed."""
    return any(
        index == 1 and (is_op(node, "MatMul") or (is_op(node, "Gemm") and not attribute(node, "transB")))
        for node, index in weight.uses()
    )


def has_fold_traces(layer: ir.Node) -> bool:
    """Returns whether the dynamo exporter left traces of folding a BatchNorm here. It keeps the weight's name then."""
    props, bias, kernel = layer.metadata_props, input_at(layer, 2), input_at(layer, 1)
    if "FuseBatchNorm" in props.get(_RULES, "") or "batch_norm" in props.get(_SCOPES, "").rpartition(",")[2]:
        return True
    return bias is not None and kernel is not None and bias.name == f"{kernel.name}_bias"


def modules_of(weight: ir.Value) -> set[str]:
    """Returns the normalized names of the PyTorch modules of the weight's consumers, as far as the export shows."""
    return {normalized(module) for node, _ in own_uses(weight) if (module := module_of(node))}


def module_of(node: ir.Node) -> str:
    if scopes := re.findall(r"'([^']*)'", node.metadata_props.get(_SCOPES, "")):
        return scopes[-2] if len(scopes) > 1 else ""
    parts: list[str] = []
    for part in (node.name or "").split("/")[1:-1] if (node.name or "").startswith("/") else ():
        if parts and part.startswith(f"{parts[-1]}."):  # /layer1/layer1.0/conv1/Conv
            parts.pop()
        parts.append(part)
    return ".".join(parts)


def closest_modules(modules: Collection[str], scopes: Collection[str]) -> set[str]:
    """Returns the checkpoint modules that best match each scope: equal but for the shortest prefix on either side."""
    found = set()
    for scope in scopes:
        gaps = {
            module: abs(len(own) - len(scope))
            for module in modules
            if (own := normalized(module)) and (f"_{own}".endswith(f"_{scope}") or f"_{scope}".endswith(f"_{own}"))
        }
        found |= {module for module, gap in gaps.items() if gap == min(gaps.values())}
    return found


def owner_of(tensor: str) -> str:
    return re.sub(r"[./]?[^./]*$", "", tensor, count=1)


def is_private_to_module(weight: ir.Value, tensor: str) -> bool:
    uses = own_uses(weight)
    scopes = {normalized(module_of(node)) for node, _ in uses}
    once_per_node = len({node for node, _ in uses}) == len(uses)
    return len(scopes) == 1 and once_per_node and bool(closest_modules([owner_of(tensor)], scopes))

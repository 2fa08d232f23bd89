"""Normalizes a model for the passes, and restores its declared inputs and outputs afterwards."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from surgery.errors import SurgeryError, brief, listing
from surgery.graph.limits import check_functions
from surgery.graph.names import Names
from surgery.graph.nodes import graphs, label, reads, values, walk
from surgery.graph.restoring import NamedNodes
from surgery.graph.shapes import bind, infer_shapes, show, static_shape
from surgery.graph.snapshot import Snapshot

_FREE_INITIALIZERS_IR = 4  # before it, every initializer had to be an input too


def normalize(model: ir.Model) -> list[str]:
    """Sorts the nodes, makes tensor names unique, and makes initializers constants.

    Returns the names of the initializers that were listed as inputs. Rejects a broken graph.
    """
    graph = model.graph
    check_functions(model)
    if "ai.onnx" in graph.opset_imports:
        graph.opset_imports.setdefault("", graph.opset_imports.pop("ai.onnx"))
    graph.opset_imports.setdefault("", 17)  # a graph of plugin ops alone may import no standard opset
    graph.name = graph.name or "graph"
    if not graph.outputs:
        raise SurgeryError("The graph has no outputs. Export the model again, with at least one.")
    defined = list(values(graph))
    present = set(defined)
    for scope in graphs(graph):
        for node in scope:
            for value in node.inputs:
                if value is not None and value not in present:
                    raise SurgeryError(
                        f"Node '{label(node)}' reads '{value.name}', which nothing defines. "
                        "Repair the graph or export it again."
                    )
        for value in scope.outputs:
            if value not in present:
                raise SurgeryError(f"Nothing computes the output '{value.name}'. Repair the graph or export it again.")
    if not _is_sorted(graph):
        try:
            graph.sort()
        except ValueError:
            raise SurgeryError("The graph has a cycle. Repair it or export the model again.") from None

    listed = [value.name or "" for value in graph.inputs if value.is_initializer()]
    if listed:
        fed = [value for value in graph.inputs if not value.is_initializer()]
        graph.inputs.clear()
        graph.inputs.extend(fed)
    for value in graph.inputs:
        if value.shape is not None:  # some exporters write -1 for a dynamic dimension
            value.shape = ir.Shape([None if isinstance(dim, int) and dim < 0 else dim for dim in value.shape])
    model.ir_version = max(model.ir_version, _FREE_INITIALIZERS_IR)

    names, seen = Names(value.name for value in defined), set()
    for value in dict.fromkeys((*graph.inputs, *graph.outputs, *defined)):  # graph inputs and outputs keep their names
        if value.name in seen:
            value.name = names.fresh(value.name or "value")
        seen.add(value.name)
    return listed


def _is_sorted(graph: ir.Graph) -> bool:
    done: set[ir.Node | None] = {None}
    for node in walk(graph):
        if any(value.producer() not in done for value in reads(node)):
            return False
        done.add(node)
    return True


def inline_functions(model: ir.Model) -> int:
    """Replaces calls of local functions by their bodies. Returns the number of calls."""
    calls = sum(node.op_identifier() in model.functions for node in walk(model.graph))
    if model.functions:
        before = NamedNodes(model.graph)
        try:
            InlinePass()(model)
        except (ValueError, RuntimeError) as problem:
            cause = brief(problem.__cause__ or problem)
            raise SurgeryError(f"Cannot inline the model's functions: {cause}. Export it without functions.") from None
        model.functions.clear()
        normalize(model)
        infer_shapes(model)
        before.restore(model.graph)
    return calls


@dataclass(frozen=True)
class IoTensor:
    name: str | None
    type: ir.TypeProtocol | None
    shape: ir.Shape | None

    def __str__(self) -> str:
        return f"'{self.name}' ({self.type} {show(self.shape)})"


@dataclass(frozen=True)
class Interface:
    """A graph's inputs and outputs, as declared."""

    inputs: tuple[IoTensor, ...]
    outputs: tuple[IoTensor, ...]
    pinned: Mapping[str, int] | None = None  # the size of each named dimension; None if no input was pinned

    @classmethod
    def of(cls, model: ir.Model) -> Interface:
        def declared(side: Iterable[ir.Value]) -> tuple[IoTensor, ...]:
            return tuple(IoTensor(v.name, v.type, None if v.shape is None else v.shape.copy()) for v in side)

        return cls(declared(model.graph.inputs), declared(model.graph.outputs))

    def change(self, model: ir.Model, *, types: bool = True) -> str | None:
        """Describes how a model's inputs and outputs differ from these, or returns None if they do not."""
        now = Interface.of(model)
        for side, before, after in (("inputs", self.inputs, now.inputs), ("outputs", self.outputs, now.outputs)):
            if [each.name for each in before] != [each.name for each in after]:
                return f"the {side} were {listing(p.name for p in before)} and are now {listing(p.name for p in after)}"
            for old, new in zip(before, after, strict=True):
                if (types and old.type not in (None, new.type)) or (side == "inputs" and old.shape != new.shape):
                    return f"{old} became {new}"
        return None

    def with_types_of(self, model: ir.Model) -> Interface:
        now = Interface.of(model)
        outputs = tuple(replace(old, type=new.type) for old, new in zip(self.outputs, now.outputs, strict=True))
        return replace(self, inputs=now.inputs, outputs=outputs)

    def declare_outputs(self, model: ir.Model) -> None:
        """Gives the outputs their declared shapes again, except where shape inference proves other sizes.

        If no input was pinned, dynamic dimensions keep their declared names.
        """
        declared, pinned = {each.name: each.shape for each in self.outputs}, self.pinned
        for value in model.graph.outputs:
            shape, inferred = declared.get(value.name), value.shape
            if shape is None or value.is_graph_input():
                continue
            shape = bind(shape, pinned or {})
            if inferred is None:
                value.shape = shape
            elif len(inferred) == len(shape) and not (pinned is not None and static_shape(value) is not None):
                value.shape = ir.Shape(
                    [
                        new if isinstance(new, int) and (isinstance(old, int) or pinned is not None) else old
                        for old, new in zip(shape, inferred, strict=True)
                    ]
                )


def checker_error(snapshot: Snapshot) -> str | None:
    """Returns the error that ONNX's full checker finds in a model, if any. An output of unknown rank is allowed."""
    proto = onnx.ModelProto()
    proto.CopyFrom(snapshot.proto)
    for output in list(proto.graph.output):
        if output.type.HasField("tensor_type") and not output.type.tensor_type.HasField("shape"):
            proto.graph.output.remove(output)
    try:
        onnx.checker.check_model(proto, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, RuntimeError) as problem:
        return brief(problem)
    return None

"""Works around a bug in ONNX Runtime's BatchNormalization on batch statistics."""

from __future__ import annotations

import onnx_ir as ir

from surgery.graph.nodes import attribute, is_op, walk


def protect_running_statistics(model: ir.Model) -> None:
    """Gives each such node a computed copy of its running mean and variance, so that every run gives ONNX's result.

    ONNX Runtime updates them in place, even in a constant that other inputs share.
    """
    for node in [node for node in walk(model.graph) if is_op(node, "BatchNormalization")]:
        for index in (3, 4) if attribute(node, "training_mode") or len(node.outputs) > 1 else ():
            shared = node.inputs[index]
            assert shared is not None
            copy = ir.Value(name=f"{node.outputs[0].name}@statistic{index}", type=shared.type, shape=shared.shape)
            node.prepend(ir.node("Concat", [shared], {"axis": 0}, outputs=[copy], name=copy.name))
            node.replace_input_with(index, copy)

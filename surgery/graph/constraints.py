"""The device and precision constraints that the engine's build must obey. Each holds the reason for it."""

from __future__ import annotations

import onnx_ir as ir

from surgery.graph.annotations import Annotation
from surgery.graph.nodes import connected, is_op
from surgery.reasons import Reason


def computes_in_fp32(node: ir.Node) -> bool:
    """A tensor whose type has not been inferred yet may be FP32 too."""
    return not is_op(node, "Cast", "Constant") and any(v.dtype in (ir.DataType.FLOAT, None) for v in connected(node))


KEEP_OFF_DLA = Annotation[ir.Node, Reason]("surgery.keep_off_dla", is_constraint=True)
# It would be on the DLA if the board did not reject it, so its other form stays there whatever that costs.
KEEP_ON_DLA = Annotation[ir.Node, bool]("surgery.keep_on_dla")
KEEP_FP16 = Annotation[ir.Node, Reason]("surgery.keep_fp16", is_constraint=True)  # it must stay out of INT8
KEEP_FP32 = Annotation[ir.Node, Reason](
    "surgery.keep_fp32", lambda reason, new: reason if computes_in_fp32(new) else None, is_constraint=True
)

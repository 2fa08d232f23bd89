"""The record of the replace-nms-plugins pass. It imports its implementation when it runs."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from surgery.passes.base import Context, Effect, Pass, builtin

if TYPE_CHECKING:
    import onnx_ir as ir


@builtin
class ReplaceNmsPlugins(Pass):
    """Replace TensorRT's NMS plugins with standard ops that ONNX Runtime can run.

    Replaces EfficientNMS_TRT, EfficientNMS_ONNX_TRT, BatchedNMS_TRT, BatchedNMSDynamic_TRT and MMDeploy's
    TRTBatchedNMS, whose inputs must have static shapes. The outputs keep their names, their declared types
    and the plugin's padded shapes. The replacement follows the plugin's source code, and later passes are
    verified against it. A plugin that cannot be reproduced stays, and the report says why.

    The results can differ from a plugin's in these cases. Equal scores may be taken in another order. FP16
    boxes are decoded in FP32, and scoreBits does not shorten the scores. EfficientNMS considers only an
    image's 5000 best candidates, and the replacement considers all. With a score_threshold under 0.007,
    EfficientNMS fills spare rows with rejected boxes and counts them, and the replacement pads those rows.
    Before TensorRT 8.6, EfficientNMS ignores class_agnostic. With isNormalized=0, BatchedNMS gives disjoint
    boxes an overlap of one pixel, which matters only for boxes that are a few pixels wide.
    """

    pass_name: ClassVar[str] = "replace-nms-plugins"
    effect: ClassVar[Effect] = "changes"

    def unmet_precondition(self, model: ir.Model, context: Context) -> str | None:
        from surgery.passes.nms.replacing import has_nms_plugin

        return None if has_nms_plugin(model) else "the model has no NMS plugin"

    def run(self, model: ir.Model, context: Context) -> None:
        from surgery.passes.nms.replacing import replace_nms_plugins

        replace_nms_plugins(model, context.report)

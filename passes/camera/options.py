"""The record of the pass that the `camera` key implies. It imports its implementation when it runs."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from surgery.data.declaration import Camera
from surgery.errors import SurgeryError
from surgery.passes.base import Context, Effect, Pass, builtin

if TYPE_CHECKING:
    import onnx_ir as ir


@builtin
class TakeFrames(Pass):
    """Replace each image input with packed pixels, and a 1x1 Conv that does the preprocessing."""

    pass_name: ClassVar[str] = "camera"
    effect: ClassVar[Effect] = "changes"
    may_drop_weights: ClassVar[bool] = True

    camera: Camera

    def run(self, model: ir.Model, context: Context) -> None:
        from surgery.passes.camera.inputs import take_frames

        if self.pass_name in context.history:
            raise SurgeryError("The model was converted with --camera already. Convert the original again.")
        if self.camera.float_frames and not context.gpu_fallback:
            raise SurgeryError(
                "Float frames are packed on the GPU, and this build has no GPU fallback. Leave out --float-frames, "
                "or else --goal no-gpu and --standalone."
            )
        context.cameras = take_frames(model, self.camera, context.report)

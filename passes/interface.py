"""The records of the passes that the keys `constants` and `uint8_outputs` imply. Each imports its code when it runs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from surgery.passes.base import Context, Effect, Pass, builtin

if TYPE_CHECKING:
    import onnx_ir as ir


@builtin
class FixInputs(Pass):
    """Turn inputs into constants, so that `simplify` folds what depends on them."""

    pass_name: ClassVar[str] = "constants"
    effect: ClassVar[Effect] = "changes"

    values: dict[str, Any]

    def run(self, model: ir.Model, context: Context) -> None:
        from surgery.passes.fixing import fix_inputs

        fix_inputs(model, self.values, context.report)


@builtin
class NarrowOutputs(Pass):
    """Give class maps and masks as UINT8, where each of their values is proven to fit."""

    pass_name: ClassVar[str] = "uint8-outputs"
    effect: ClassVar[Effect] = "changes"

    names: tuple[str, ...]

    def run(self, model: ir.Model, context: Context) -> None:
        from surgery.passes.narrowing import narrow_outputs

        narrow_outputs(model, self.names, context.report)

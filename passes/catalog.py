"""The built-in passes: their options, their help and their order. Each imports its code only to run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from surgery.dla.target import Target
from surgery.options import Number, Shape, Texts, Word, type_word
from surgery.passes.base import MAX_STEPS, Context, Effect, Pass, builtin, is_builtin
from surgery.passes.quantizing.options import Int8Options
from surgery.passes.weight_passes import DedupeInitializers, LoadWeights, RenameInitializers

if TYPE_CHECKING:
    import onnx_ir as ir

    from surgery.runtime.ranges import RangeCollector


@builtin
class Simplify(Pass):
    """Remove what an export leaves behind.

    Infers shapes from the pinned inputs, inlines functions, brings the opset into the target's range,
    and folds constants and shape arithmetic without growing the file. Removes dead, duplicate and
    identity nodes. Fuses Pad, and constant scales and shifts, into neighbouring layers where that is
    exact. Writes ops that the target's parser lacks in ops that it has. Gives every node a unique name
    that trtexec can address.
    """

    pass_name: ClassVar[str] = "simplify"
    may_drop_weights: ClassVar[bool] = True

    max_growth: int = Field(default=65536, ge=0)
    """Bytes that folding may add to the model, on top of 5% of its weights."""
    keep_fused: bool = False
    """Leave fused normalizations, Gelu and Mish whole even if the parser lacks them. Set if `approximate` follows."""

    def run(self, model: ir.Model, context: Context) -> None:
        from surgery.passes.simplify import simplify

        simplify(model, context, self.max_growth, keep_fused=self.keep_fused)


@builtin
class FoldBatchnorm(Pass):
    """Fold BatchNormalization into a Conv, ConvTranspose, Gemm or MatMul.

    BatchNormalization(Conv(x, W, B)) becomes Conv(x, W', B'). The new weights are new constants named
    `<old name>.folded`, so shared weights are safe. One that only comes before an unpadded Conv folds too.
    """

    pass_name: ClassVar[str] = "fold-batchnorm"

    def order_error(self, earlier: Sequence[Pass], target: Target) -> str | None:
        types = [each.to for each in earlier if isinstance(each, ConvertDtype) and each.to != "keep"]
        if types and types[-1] != "fp32":
            return "It would round the weights twice and outdate the measured ranges. Move it before convert-dtype."
        return None

    def run(self, model: ir.Model, context: Context) -> None:
        from surgery.passes.batchnorm import fold_batchnorm

        fold_batchnorm(model, context)


@builtin
class ConvertDtype(Pass):
    """Convert between FP32, FP16 and BF16.

    Measures each tensor's range on the data, and keeps in FP32 the nodes that would overflow,
    vanish or lose the digits that they need. If the result still misses the tolerance, it searches for
    further nodes to keep. Casts go only where types meet. DOUBLE becomes the new type too, and INT64
    becomes INT32 where TensorRT needs that and the values fit.
    """

    pass_name: ClassVar[str] = "convert-dtype"
    failure_hint: ClassVar[str] = (
        "The search found no fix short of keeping every convolution in FP32. Give real samples with --data, name "
        "nodes with --keep-fp32, or use --precision keep. To accept this error, set verify.tolerance."
    )
    effect: ClassVar[Effect] = "approximate"
    allowed_error: ClassVar[float] = 0.0  # the types in the result set the tolerance

    to: Annotated[Literal["fp16", "bf16", "fp32", "keep"], Word] = "fp16"
    """The float type to compute in. `keep` changes no float, and only narrows integers."""
    keep_fp32: Texts = ()
    """Patterns for the names of further nodes to keep in FP32."""
    keep_io: bool = True
    """Leave the graph's inputs and outputs in their own types."""

    @field_validator("to", mode="before")
    @classmethod
    def _other_spellings(cls, word: object) -> object:
        if str(word).strip().lower() == "int8":
            raise ValueError("INT8 is not a float type. Add the calibrate pass; 'init --precision int8' shows where")
        return type_word(word) if isinstance(word, str) else word

    def order_error(self, earlier: Sequence[Pass], target: Target) -> str | None:
        if self.to == "bf16" and not target.bf16:
            return f"TensorRT {target.tensorrt}, which {target.name} has, has no BF16. Use fp16."
        return None

    def may_retype_io(self) -> bool:
        return not self.keep_io

    def range_collector(self, model: ir.Model, context: Context) -> RangeCollector | None:
        from surgery.passes.precision.measuring import collector_for

        return collector_for(model, context, self.to) if is_builtin(self) else None

    def run(self, model: ir.Model, context: Context) -> None:
        from surgery.passes.precision import convert_dtype

        convert_dtype(model, context, self.to, self.keep_fp32, keep_io=self.keep_io)


@builtin
class Approximate(Pass):
    """Replace the functions that the DLA lacks by forms that are close to them.

    GELU, Erf, Softplus, Mish and the ELUs are built from Tanh and Sigmoid, and hold for every input.
    Normalizations, fused or spelled out, rescale first, so that no square overflows FP16. Division,
    roots, Exp, Log and the rest become ramps over a range that the data shows or that is proven.
    Only what then runs on the DLA is approximated. The manifest has each range and worst error.
    """

    pass_name: ClassVar[str] = "approximate"
    failure_hint: ClassVar[str] = (
        "Give samples that show the whole range with --data, raise the pass's margin, or name the node before "
        "that tensor in its keep_exact. To accept this error, set verify.tolerance."
    )
    effect: ClassVar[Effect] = "approximate"

    margin: Annotated[Number, Field(ge=1, le=1024)] | None = None
    """The factor by which a measured range is widened. By default 4."""
    tolerance: Annotated[Number, Field(ge=1e-4, le=0.05)] = 1e-3
    """The relative error of a form made of ramps, before rounding. A larger one takes fewer ramps."""
    keep_exact: Texts = ()
    """Patterns for the names of nodes to leave as they are."""

    def order_error(self, earlier: Sequence[Pass], target: Target) -> str | None:
        if any(isinstance(each, Calibrate) for each in earlier):
            return "Its layers would have no INT8 scales. Move it before lower-for-dla."
        return None

    def unmet_precondition(self, model: ir.Model, context: Context) -> str | None:
        return LowerForDla().unmet_precondition(model, context)

    def run(self, model: ir.Model, context: Context) -> None:
        from surgery.passes.approximating import approximate

        approximate(model, context, **dict(self), lowered=LowerForDla.pass_name in context.history)


@builtin
class LowerForDla(Pass):
    """Rewrite what the target's DLA refuses into what it runs.

    Gives every tensor a rank-4 layout, and restates activations, pools, reductions, resizes, moves and
    oversized convolutions as layers that the DLA has. Unrolls recurrent layers, and does logic by
    arithmetic where that is proven the same. Folds scales and orders of channels into the weights beside
    them. A rewrite that joins nothing, or costs more than it saves, is not made.
    """

    pass_name: ClassVar[str] = "lower-for-dla"

    max_steps: int = Field(default=MAX_STEPS, ge=0)
    """The most steps, of both directions together, into which one LSTM, GRU or RNN is unrolled."""
    assume_finite: bool = False
    """Your promise that no input holds NaN or infinity, and that nothing overflows. More logic is then lowered."""

    def unmet_precondition(self, model: ir.Model, context: Context) -> str | None:
        from surgery.passes.lowering import obstacle

        return obstacle(model, context.target)

    def run(self, model: ir.Model, context: Context) -> None:
        from surgery.passes.legalizing import split_ahead_of_placement
        from surgery.passes.lowering import lower_for_dla

        lower_for_dla(model, context, max_steps=self.max_steps, assume_finite=self.assume_finite)
        split_ahead_of_placement(model, context)


@builtin
class Calibrate(Pass, Int8Options):
    """Measure INT8 scales on the data, and choose the layers that stay in FP16.

    A target up to JetPack 6 gets a float model and a calibration cache, and a strongly typed one gets
    Q/DQ. The result is simulated on samples that were not used to calibrate. If it misses the goal,
    the cheapest layers that fix that go back to FP16. With no goal given, it is 20 dB at each output.
    """

    pass_name: ClassVar[str] = "calibrate"

    def order_error(self, earlier: Sequence[Pass], target: Target) -> str | None:
        if target.dla is not None and not target.dla.int8:
            return f"The DLA of target {target.name} computes in FP16 only. Use fp16."
        if any(isinstance(each, Calibrate) for each in earlier):
            return "It is listed twice. Keep one."
        return None

    def run(self, model: ir.Model, context: Context) -> None:
        from surgery.passes.quantizing.calibration import calibrate

        calibrate(model, context, self)


@builtin
class StripQdq(Pass):
    """Turn a Q/DQ model into a float one with the same scales.

    Before TensorRT 11, none of a Q/DQ model runs on the DLA. The scales follow their tensors through
    the later passes, and end in a calibration cache, or in new Q/DQ for a strongly typed target. A
    layer that the model did not have in 8 bits stays in FP16. An asymmetric range becomes symmetric.
    """

    pass_name: ClassVar[str] = "strip-qdq"
    is_simulated: ClassVar[bool] = True
    effect: ClassVar[Effect] = "changes"

    def order_error(self, earlier: Sequence[Pass], target: Target) -> str | None:
        if any(isinstance(each, Calibrate) for each in earlier):
            return "The model's own scales come first. Move it before calibrate."
        return None

    def unmet_precondition(self, model: ir.Model, context: Context) -> str | None:
        from surgery.passes.quantizing.qdq import is_quantized_in_any_way

        return None if is_quantized_in_any_way(model) else "the model has no Q/DQ"

    def run(self, model: ir.Model, context: Context) -> None:
        from surgery.passes.quantizing.stripping import strip_qdq

        strip_qdq(model, context)


@builtin
class PlaceLayers(Pass):
    """Choose each node's device, and say why those on the GPU are there.

    Islands that are not worth a round trip go to the GPU, and so do those with the least work past a
    core's 16 loadables. They and the nodes that `gpu` names are pinned there, in the build script and
    in the engine build. This pass comes after every pass that changes nodes.
    """

    pass_name: ClassVar[str] = "place-layers"

    gpu: Texts = ()
    """Patterns for the names of nodes to keep on the GPU, such as "/head/*"."""
    dla: Texts = ()
    """Patterns for nodes to lower and keep on the DLA wherever it can run them, worth it or not. `gpu` wins."""

    def order_error(self, earlier: Sequence[Pass], target: Target) -> str | None:
        if self.gpu and target.dla is not None and not target.dla.gpu_fallback:
            return f"Target {target.name} has no GPU fallback. Remove 'gpu'."
        return None

    def run(self, model: ir.Model, context: Context) -> None:
        from surgery.passes.placement import place_layers

        place_layers(model, context, self.gpu, self.dla)


@builtin
class Legalize(Pass):
    """Rewrite what the target's TensorRT would misread or refuse.

    Writes ops that its parser lacks in ops that it has, lowers the opset, and splits a pinned node
    that would become several layers. `simplify` does most of this early. This pass need not be
    listed: every run ends with it if anything is left to do.
    """

    pass_name: ClassVar[str] = "legalize"

    keep_qdq: bool = False
    """Leave Q/DQ nodes that TensorRT refuses, such as those of INT32 biases, as they are."""

    def run(self, model: ir.Model, context: Context) -> None:
        from surgery.passes.legalizing import legalize

        legalize(model, context, keep_qdq=self.keep_qdq)


@builtin
class Extract(Pass):
    """Cut the model at named tensors.

    What is left computes `outputs` from `inputs`. An old input that it still needs stays one. The
    passes after it are verified against the cut model.
    """

    pass_name: ClassVar[str] = "extract"
    may_drop_weights: ClassVar[bool] = True
    effect: ClassVar[Effect] = "changes"

    inputs: Texts = ()
    """The tensors that become inputs. By default, the model's own."""
    outputs: Texts = ()
    """The tensors that become the outputs. By default, the model's own."""
    shapes: dict[str, Shape] = Field(default_factory=dict)
    """Sizes for new inputs whose own are dynamic or not known."""

    @model_validator(mode="after")
    def _cuts_somewhere(self) -> Extract:
        if not (self.inputs or self.outputs):
            raise ValueError("it names no tensor. Give inputs or outputs")
        for names in (self.inputs, self.outputs):
            if twice := next((name for name in names if names.count(name) > 1), None):
                raise ValueError(f"it names '{twice}' twice. Keep one")
        return self

    def new_inputs(self) -> Sequence[str]:
        return self.inputs

    def run(self, model: ir.Model, context: Context) -> None:
        from surgery.passes.extraction import extract

        extract(model, context.report, self.inputs, self.outputs, self.shapes)


PASSES: dict[str, type[Pass]] = {
    each.pass_name: each
    for each in (
        LoadWeights, RenameInitializers, DedupeInitializers, Extract, StripQdq, Simplify, FoldBatchnorm, Approximate,
        LowerForDla, Calibrate, ConvertDtype, PlaceLayers, Legalize,
    )
}  # fmt: skip

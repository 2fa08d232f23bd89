"""The built-in passes, with their options, help text and order checks. Each imports its implementation when it runs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from surgery.dla.target import Target
from surgery.options import Number, PathText, Shape, Texts, Word, type_word
from surgery.passes.base import MAX_STEPS, Context, Effect, Pass, PassWithFiles, builtin, is_builtin
from surgery.passes.nms.options import ReplaceNmsPlugins
from surgery.passes.quantizing.options import Int8Options
from surgery.passes.weight_passes import DedupeInitializers, LoadWeights, RenameInitializers

if TYPE_CHECKING:
    import onnx_ir as ir

    from surgery.runtime.ranges import RangeCollector


@builtin
class Simplify(Pass):
    """Clean up an exported model.

    Infers shapes from the pinned input shapes, inlines functions and converts the opset to one that the
    target supports. Folds constants and shape arithmetic, within a limit on the file's growth. Removes
    dead, duplicate and identity nodes. Fuses Pad nodes and constant scales and shifts into neighbouring
    layers where that is exact. Decomposes ops that the target's ONNX parser lacks into ops that it has.
    Gives every node a unique name that trtexec can address.
    """

    pass_name: ClassVar[str] = "simplify"
    may_drop_weights: ClassVar[bool] = True

    max_growth: int = Field(default=65536, ge=0)
    """The number of bytes that constant folding may add to the model, on top of 5% of the size of its weights."""
    keep_fused: bool = False
    """Keep fused normalizations, Gelu and Mish even if the parser lacks them. A later `approximate` pass sets this."""

    def run(self, model: ir.Model, context: Context) -> None:
        from surgery.passes.simplify import simplify

        simplify(model, context, self.max_growth, keep_fused=self.keep_fused)


@builtin
class FoldBatchnorm(Pass):
    """Fold BatchNormalization into a Conv, ConvTranspose, Gemm or MatMul.

    BatchNormalization(Conv(x, W, B)) becomes Conv(x, W', B'). The folded weights are new constants named
    `<old name>.folded`, so other layers that share the old weights are not affected. A BatchNormalization
    that cannot fold into the layer before it folds into the Conv after it, if that Conv has no padding.
    """

    pass_name: ClassVar[str] = "fold-batchnorm"

    def order_error(self, earlier: Sequence[Pass], target: Target) -> str | None:
        types = [each.to for each in earlier if isinstance(each, ConvertDtype) and each.to != "keep"]
        if types and types[-1] != "fp32":
            return "It would round the weights twice and invalidate the measured ranges. Move it before convert-dtype."
        return None

    def run(self, model: ir.Model, context: Context) -> None:
        from surgery.passes.batchnorm import fold_batchnorm

        fold_batchnorm(model, context)


@builtin
class ConvertDtype(Pass):
    """Convert between FP32, FP16 and BF16.

    Measures each tensor's range on the samples, and keeps in FP32 the nodes that would overflow, underflow
    or lose precision that they need. If the result still misses the tolerance, the pass searches for more
    nodes to keep in FP32. Casts are inserted only where two types meet. DOUBLE is converted to the new type
    too. INT64 becomes INT32 where TensorRT needs that and the values fit.
    """

    pass_name: ClassVar[str] = "convert-dtype"
    failure_hint: ClassVar[str] = (
        "The search found no fix other than keeping every convolution in FP32. Give real samples with --data, name "
        "nodes with --keep-fp32, or use --precision keep. To accept this error, set verify.tolerance."
    )
    effect: ClassVar[Effect] = "approximate"
    allowed_error: ClassVar[float] = 0.0  # the tolerance follows from the types in the result

    to: Annotated[Literal["fp16", "bf16", "fp32", "keep"], Word] = "fp16"
    """The float type to compute in. `keep` leaves the float types as they are, and only narrows integers."""
    keep_fp32: Texts = ()
    """Name patterns for additional nodes to keep in FP32."""
    keep_io: bool = True
    """Keep the original types of the model's inputs and outputs."""

    @field_validator("to", mode="before")
    @classmethod
    def _normalize_type(cls, word: object) -> object:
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
        from surgery.passes.placement import keep_on_the_cpu
        from surgery.passes.precision import convert_dtype

        if self.to in ("fp16", "bf16"):
            keep_on_the_cpu(model, context, fp16_follows=True)
        convert_dtype(model, context, self.to, self.keep_fp32, keep_io=self.keep_io)


@builtin
class Approximate(Pass):
    """Replace functions that the DLA does not support with close approximations.

    GELU, Erf, Softplus, Mish and the ELUs are built from Tanh and Sigmoid, and these approximations hold for
    every input. Normalizations, whether fused or decomposed, first rescale their input so that no square
    overflows FP16; in an INT8 build they cover the measured range instead, which takes fewer layers.
    Division, roots, Exp, Log and the other functions become piecewise-linear curves (sums of ramps) over an
    input range that is measured on the samples or proven. A node is approximated only if the result runs on
    the DLA. The manifest records the range and the worst error of each approximation.
    """

    pass_name: ClassVar[str] = "approximate"
    failure_hint: ClassVar[str] = (
        "Give samples that cover the whole range with --data, raise the pass's margin, or add the node before "
        "that tensor to the pass's keep_exact. To accept this error, set verify.tolerance."
    )
    effect: ClassVar[Effect] = "approximate"

    margin: Annotated[Number, Field(ge=1, le=1024)] | None = None
    """The factor by which a measured input range is widened. The default is 4."""
    tolerance: Annotated[Number, Field(ge=1e-4, le=0.05)] = 1e-3
    """The relative error of a piecewise-linear approximation, before rounding. A larger value needs fewer ramps.

    It also chooses the form of GELU, whose error may be 8 times as large in an INT8 build.
    """
    keep_exact: Texts = ()
    """Name patterns for nodes that must not be approximated."""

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
    """Rewrite nodes that the target's DLA does not support into layers that it does.

    Gives every tensor a rank-4 layout. Rewrites activations, pooling, reductions, resizes, data movement
    and oversized convolutions as layers that the DLA supports. Unrolls recurrent layers, and replaces
    logical ops with arithmetic where the result is proven to be the same. Folds scales and channel
    permutations into neighbouring weights. The estimated time chooses between forms, and a rewrite is
    skipped if the pipeline's goal would put its node on the GPU anyway.
    """

    pass_name: ClassVar[str] = "lower-for-dla"

    max_steps: int = Field(default=MAX_STEPS, ge=0)
    """The maximum number of time steps, counting both directions, into which one LSTM, GRU or RNN is unrolled."""
    assume_finite: bool = False
    """Assume that no input holds NaN or infinity and that nothing overflows. More logical ops can then be lowered."""

    def unmet_precondition(self, model: ir.Model, context: Context) -> str | None:
        from surgery.passes.lowering import skip_reason

        return skip_reason(model, context.target)

    def run(self, model: ir.Model, context: Context) -> None:
        from surgery.passes.camera.folding import fold_preprocessing
        from surgery.passes.legalizing import split_ahead_of_placement
        from surgery.passes.lowering import lower_for_dla

        lower_for_dla(model, context, max_steps=self.max_steps, assume_finite=self.assume_finite)
        fold_preprocessing(model, context.report)  # a Focus layer, for one, is a Conv only now
        split_ahead_of_placement(model, context)


@builtin
class Calibrate(Pass, Int8Options):
    """Measure INT8 scales on the samples, and choose the layers that stay in FP16.

    Targets up to JetPack 6 get a float model and a calibration cache. Strongly typed targets get a model
    with Q/DQ nodes. The pass equalizes channels, chooses ranges, and fits the INT8 weights and biases. The
    result is simulated on samples that were not used for that, and measured in the model's own task. If it
    misses the accuracy goal, the layers that win the most accuracy for their time go back to FP16.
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
    """Turn a Q/DQ model into a float model with the same INT8 scales.

    Before TensorRT 11, no part of a Q/DQ model runs on the DLA. This pass removes the Q/DQ nodes and
    records each scale on its tensor, where later passes preserve it. The scales are written to a
    calibration cache, or as new Q/DQ nodes for a strongly typed target. A layer that was not quantized to 8
    bits stays in FP16. An asymmetric range is widened to a symmetric one.
    """

    pass_name: ClassVar[str] = "strip-qdq"
    is_simulated: ClassVar[bool] = True
    effect: ClassVar[Effect] = "changes"

    def order_error(self, earlier: Sequence[Pass], target: Target) -> str | None:
        if any(isinstance(each, Calibrate) for each in earlier):
            return "The model's own scales must be read before any are measured. Move it before calibrate."
        return None

    def unmet_precondition(self, model: ir.Model, context: Context) -> str | None:
        from surgery.passes.quantizing.qdq import is_quantized_in_any_way

        return None if is_quantized_in_any_way(model) else "the model has no Q/DQ"

    def run(self, model: ir.Model, context: Context) -> None:
        from surgery.passes.quantizing.stripping import strip_qdq

        strip_qdq(model, context)


@builtin
class LoadCalibrationCache(PassWithFiles):
    """Take the INT8 scales from a calibration cache that TensorRT wrote for this model.

    Each scale is recorded on the tensor of its name, where later passes preserve it. The pass names the
    tensors that the cache lacks. A later `calibrate` measures those if there are samples; otherwise their
    layers stay in FP16.
    """

    pass_name: ClassVar[str] = "load-calibration-cache"
    file_options: ClassVar[tuple[str, ...]] = ("cache",)

    cache: PathText
    """The cache, which starts with a line such as TRT-8600-EntropyCalibration2."""

    def order_error(self, earlier: Sequence[Pass], target: Target) -> str | None:
        if target.dla is not None and not target.dla.int8:
            return f"The DLA of target {target.name} computes in FP16 only. Use fp16."
        rewriting = (Simplify, FoldBatchnorm, Approximate, LowerForDla, Calibrate, ConvertDtype, LoadCalibrationCache)
        if first := next((each for each in earlier if isinstance(each, rewriting)), None):
            return f"The cache names the tensors as they were exported. Move it before {first.title()}."
        return None

    def run(self, model: ir.Model, context: Context) -> None:
        from surgery.passes.quantizing.importing import load_cache

        load_cache(model, context, Path(self.cache))


@builtin
class PlaceLayers(Pass):
    """Assign each node to the DLA or the GPU, and report why each GPU node is there.

    A node that the DLA supports moves to the GPU if the pipeline's `goal` and `max_latency` prefer it there,
    by the estimated time. If more DLA subgraphs remain than the 16 loadables that a core holds, those that
    gain least move too. The build script and the engine build keep these nodes, and the nodes that `gpu`
    matches, on the GPU. This pass must come after every pass that changes nodes.
    """

    pass_name: ClassVar[str] = "place-layers"

    gpu: Texts = ()
    """Name patterns for nodes to keep on the GPU, such as "/head/*"."""
    dla: Texts = ()
    """Name patterns for nodes to lower and keep on the DLA if it supports them, even if slower. `gpu` has priority."""

    def order_error(self, earlier: Sequence[Pass], target: Target) -> str | None:
        if self.gpu and target.dla is not None and not target.dla.gpu_fallback:
            return f"Target {target.name} has no GPU fallback. Remove 'gpu'."
        return None

    def run(self, model: ir.Model, context: Context) -> None:
        from surgery.passes.placement import place_layers

        place_layers(model, context, self.gpu, self.dla)


@builtin
class Legalize(Pass):
    """Rewrite nodes that the target's TensorRT would misread or reject.

    Decomposes ops that the target's ONNX parser lacks into ops that it has, and lowers the opset. If a node
    has a device or precision constraint and would become several TensorRT layers, the pass splits it so
    that the constraint reaches every layer. `simplify` does most of this work earlier. You need not list
    this pass: it runs at the end of every pipeline if anything is left to do.
    """

    pass_name: ClassVar[str] = "legalize"

    keep_qdq: bool = False
    """Do not repair Q/DQ nodes that TensorRT rejects, such as those of INT32 biases."""

    def run(self, model: ir.Model, context: Context) -> None:
        from surgery.passes.legalizing import legalize

        legalize(model, context, keep_qdq=self.keep_qdq)


@builtin
class Extract(Pass):
    """Cut the model at named tensors.

    The extracted model computes `outputs` from `inputs`. Any original input that it still needs remains an
    input. Later passes are verified against the extracted model.
    """

    pass_name: ClassVar[str] = "extract"
    may_drop_weights: ClassVar[bool] = True
    effect: ClassVar[Effect] = "changes"

    inputs: Texts = ()
    """The tensors that become the inputs. The default is the model's own inputs."""
    outputs: Texts = ()
    """The tensors that become the outputs. The default is the model's own outputs."""
    shapes: dict[str, Shape] = Field(default_factory=dict)
    """The shapes of new inputs whose shape is dynamic or unknown."""

    @model_validator(mode="after")
    def _check_names(self) -> Extract:
        if not (self.inputs or self.outputs):
            raise ValueError("it names no tensor. Give inputs or outputs")
        for names in (self.inputs, self.outputs):
            if twice := next((name for name in names if names.count(name) > 1), None):
                raise ValueError(f"it names '{twice}' twice. Keep one")
        return self

    def tensors_made_inputs(self) -> Sequence[str]:
        return self.inputs

    def run(self, model: ir.Model, context: Context) -> None:
        from surgery.passes.extraction import extract

        extract(model, context.report, self.inputs, self.outputs, self.shapes)


PASSES: dict[str, type[Pass]] = {
    each.pass_name: each
    for each in (
        LoadWeights, RenameInitializers, DedupeInitializers, Extract, StripQdq, LoadCalibrationCache, Simplify,
        FoldBatchnorm, Approximate, LowerForDla, Calibrate, ConvertDtype, PlaceLayers, Legalize, ReplaceNmsPlugins,
    )
}  # fmt: skip

"""The final passes, which follow a pipeline's own as its settings imply. A user never lists them."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx_ir as ir

from surgery.data.sampling import Sampler
from surgery.dla.comparison import Latency
from surgery.dla.io import IoMapping
from surgery.dla.partition import Partition, Policy
from surgery.dla.parts import Part
from surgery.dla.placement import Place, Placement
from surgery.errors import SurgeryError, listing
from surgery.graph.interface import Interface
from surgery.graph.snapshot import Snapshot
from surgery.passes.adapting import adapt_io, require_static, restored
from surgery.passes.base import Context
from surgery.passes.prediction import predict
from surgery.passes.quantizing.options import Int8Options
from surgery.passes.quantizing.qdq import is_quantized_in_any_way
from surgery.passes.splitting import split_model
from surgery.quant.outcome import Quantization
from surgery.report import Observer, PassReport
from surgery.verify.verifier import Verifier
from surgery.weights.freezing import Freezing


@dataclass(kw_only=True)
class RunContext(Context):
    """The context of a whole run, which the final passes and the instruments share."""

    observer: Observer
    data: Sampler
    test_data: Sampler
    interface: Interface  # the inputs and outputs that the model must keep
    reference: Snapshot  # what the result must compute: the original, unless a pass changed that on purpose
    explores: bool = False  # a report wants more points of accuracy against latency than the INT8 goal needs
    reports: list[PassReport] = field(default_factory=list)
    places: dict[ir.Node, Place] = field(default_factory=dict)  # of the nodes that TensorRT does not fold away
    partition: Partition | None = None
    placement: Placement | None = None
    latency: Latency | None = None
    fp32_nodes: frozenset[str] = frozenset()
    int8: Quantization | None = None
    io: IoMapping | None = None
    parts: list[Part] = field(default_factory=list)
    frozen: Freezing | None = None

    def with_its_parts(self, model: ir.Model) -> list[ir.Model]:
        return [model, *(part.model for part in self.parts if part.model is not model)]

    def record_placement(self, model: ir.Model) -> None:
        found = predict(model, self.target, Policy(objective=self.objective))
        self.places = {node: place for node, place in found.places.items() if not place.folded}
        self.partition, self.placement = found.partition, found.placement()


class FinalPass:
    """Unlike a `Pass`, it has no options to validate and no report. Its attributes tell the instruments what to do."""

    follows_verification = True  # the passes before it are verified first
    checks_validity = False  # ONNX's checker runs after it
    edits_model = False  # the same, and the model's record of passes gets its title
    is_verified = False  # its `verify` is called after it has run

    def title(self) -> str:
        return type(self).__name__

    def check_input(self, model: ir.Model, context: RunContext) -> None:
        """Raises, before any pass has run, if it is already certain that this one cannot."""

    def has_work(self, context: RunContext) -> bool:
        return True

    def run(self, model: ir.Model, context: RunContext) -> None:
        raise NotImplementedError

    def verify(self, model: ir.Model, context: RunContext, verifier: Verifier) -> None:
        raise NotImplementedError


@dataclass
class _Int8Pass(FinalPass):
    calibration: Int8Options | None  # the options of the pipeline's calibrate pass, if it has one

    def has_work(self, context: RunContext) -> bool:
        return self.calibration is not None or context.given_scales


@dataclass
class CompleteScales(_Int8Pass):
    """Gives scales to the tensors that passes have made since the scales were measured or taken over."""

    strips_qdq: bool
    loads_cache: bool

    def check_input(self, model: ir.Model, context: RunContext) -> None:
        has_scales = self.loads_cache or (self.strips_qdq and is_quantized_in_any_way(model))
        if self.calibration is not None and not (context.real_data or has_scales):
            raise SurgeryError(
                "INT8 needs real samples: scales measured on noise give a model that builds, runs and is wrong. "
                "Give some with --data or 'data', such as a few hundred of the images that it will see."
            )
        if context.test_data.is_real and self.calibration is None and not has_scales:
            context.observer.notice("verify.test_data is for judging INT8, and this run has none, so it is not used.")

    def run(self, model: ir.Model, context: RunContext) -> None:
        from surgery.passes.quantizing.selection import complete_scales

        context.samples = context.samples or (context.data.of(model) if context.real_data else None)
        complete_scales(model, context, self.calibration)


@dataclass
class SelectInt8(_Int8Pass):
    """Chooses the layers that compute in INT8. The model stays float until ApplyInt8."""

    def run(self, model: ir.Model, context: RunContext) -> None:
        from surgery.passes.quantizing.selection import Int8Selector
        from surgery.passes.quantizing.simulation import Judge

        assert context.partition is not None
        options, observer = self.calibration or Int8Options(), context.observer
        judge = Judge(context, options, observer, context.reference, context.data, context.test_data, context.explores)
        selector = Int8Selector(model, context, context.places, context.partition, options, observer)
        context.int8 = selector.choose(
            context.samples or context.data.of(model), judge if context.judges_int8 else None
        )


@dataclass
class AdaptIO(FinalPass):
    """Makes the inputs and outputs FP16 and rank 4, which the DLA reads and writes by itself."""

    edits_model = True
    is_verified = True
    inputs_may_change: bool

    def title(self) -> str:
        return "io"

    def check_input(self, model: ir.Model, context: RunContext) -> None:
        if not self.inputs_may_change:
            require_static(model)

    def run(self, model: ir.Model, context: RunContext) -> None:
        on_cpu = {node for node, place in context.places.items() if place.device == "cpu"}
        context.io, context.int8 = adapt_io(model, context.target, context.int8, on_cpu)
        context.record_placement(model)
        if unadapted := context.io.unadapted():
            context.observer.notice(
                f"{listing(map(repr, unadapted))} cannot be FP16 in rank 4, because a plugin op makes it, the model "
                "needs it in another type, or its shape is not known. The DLA cannot take it by itself."
            )

    def verify(self, model: ir.Model, context: RunContext, verifier: Verifier) -> None:
        assert context.io is not None
        verifier.record(self.title(), restored(model, context.io), "Use 'io: keep', and please report this.", 0.0)
        verifier.check()


class Split(FinalPass):
    """Cuts the model into a chain of parts: one for each DLA subgraph, and those of the GPU or CPU between them."""

    is_verified = True

    def run(self, model: ir.Model, context: RunContext) -> None:
        context.observer.working("Splitting")
        context.parts = split_model(model, context.target, context.objective)

    def verify(self, model: ir.Model, context: RunContext, verifier: Verifier) -> None:
        verifier.check_chain([restored(part.model, context.io) if context.io else part.model for part in context.parts])


@dataclass
class ApplyInt8(_Int8Pass):
    """Writes the fitted weights of the INT8 layers and any Q/DQ, in the model and in each of its parts."""

    edits_model = True

    name: str  # of the pass that the weights' record names for these changes

    def title(self) -> str:
        return self.name

    def run(self, model: ir.Model, context: RunContext) -> None:
        assert context.int8 is not None
        for each in context.with_its_parts(model):
            context.int8.apply(each, context.target)

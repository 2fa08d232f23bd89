"""The interface of a pass. Importing it does not import onnx."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from surgery.dla.target import Target
from surgery.options import Options
from surgery.report import PassReport

if TYPE_CHECKING:
    import onnx_ir as ir

    from surgery.runtime.ranges import RangeCollector
    from surgery.weights.freezing import Freezer

Effect = Literal["exact", "approximate", "changes"]
MAX_STEPS = 512  # the default limit on the time steps into which one recurrent layer is unrolled


@dataclass
class Context:
    """What a pass may know of the run, and where it says what it did."""

    target: Target
    report: PassReport
    samples: Callable[[], Iterator[Mapping[str, Any]]] | None = None  # None: the model must not be run
    profile_ends: Callable[[], Iterator[Mapping[str, Any]]] | None = None  # samples at the ends of a shape profile
    real_data: bool = False  # the samples are the user's, not noise
    progress: Callable[[int, int | None], None] = lambda _done, _total: None
    fp32_nodes: set[str] = field(default_factory=set)  # names that the build must keep in FP32
    gpu_nodes: dict[str, str] = field(default_factory=dict)  # names that it must keep on the GPU, and why
    off_dla: tuple[str, ...] = ()  # patterns for the nodes that later passes will keep off the DLA
    on_dla: tuple[str, ...] = ()  # and for those that they will keep on it, whatever that costs
    pins_follow: bool = False  # a later pass will pin nodes to the GPU, and each pin must reach all of a node's layers
    max_gpu_nodes: int | None = None  # the user's bound, which outranks the cost model
    fp16_nodes: dict[str, str] = field(default_factory=dict)  # names that must stay out of INT8, and why
    holds_out: bool = False  # INT8 will be judged on some of the samples, so calibration must leave those alone
    history: Sequence[str] = ()  # the passes that the model has been through, in earlier runs too
    freezer: Freezer | None = None
    collector: RangeCollector | None = (
        None  # if it has had runs, they were of the model as this pass gets it, on all the samples
    )
    # Verifies a model that the pass is considering. Gives its error as a multiple of the tolerance: it passes up to 1.
    trial: Callable[[ir.Model], float] | None = None


class Pass(Options):
    """A frozen record whose fields are its options and whose docstring is its help."""

    effect: ClassVar[Effect] = "exact"
    """`exact` and `approximate` passes are verified. One that `changes` the function makes the new reference."""

    allowed_error: ClassVar[float] = 0.05
    """For an approximate pass: the error, over an output's scale, that verification accepts."""

    pass_name: ClassVar[str] = ""
    """What reports call it. By default, the class's name."""

    def title(self) -> str:
        return self.pass_name or type(self).__name__

    def order_error(self, earlier: Sequence[Pass], target: Target) -> str | None:
        """Why this pass cannot follow those passes on this target, with the cure. Asked before any model is read."""
        return None

    def unmet_precondition(self, model: ir.Model, context: Context) -> str | None:
        """Why this pass has nothing to work on in this model. It is then skipped, with this as the notice."""
        return None

    def run(self, model: ir.Model, context: Context) -> None:
        """Edit the model in place. Never edit a tensor's numbers in place: give the value a new tensor."""
        raise NotImplementedError(f"{self.title()} must define run(self, model, context)")

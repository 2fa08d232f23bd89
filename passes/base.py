"""The interface of a pass. Importing it does not import onnx."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal, TypeVar

from surgery.dla.objective import Objective
from surgery.dla.target import Target
from surgery.options import Options
from surgery.report import PassReport

if TYPE_CHECKING:
    import onnx_ir as ir

    from surgery.data.frames import CameraInput
    from surgery.data.samples import Samples
    from surgery.dla.cost import CostModel
    from surgery.runtime.ranges import RangeCollector
    from surgery.weights.freezing import Freezer

Effect = Literal["exact", "approximate", "changes"]
MAX_STEPS = 512  # the default limit on the time steps into which one recurrent layer is unrolled
_BUILTIN: set[type] = set()


@dataclass
class Context:
    """What a pass may know of the run, and where it says what it did."""

    target: Target
    report: PassReport
    precision: Literal["fp16", "int8"] = "fp16"  # what the DLA will compute in, wherever it can
    samples: Samples | None = None  # None if the model must not be run
    profile_bounds: Samples | None = None  # samples at the smallest and largest shapes of an optimization profile
    real_data: bool = False  # the samples are the user's, not noise
    progress: Callable[[int, int | None], None] = lambda _done, _total: None
    off_dla: tuple[str, ...] = ()  # patterns for the nodes that later passes will keep off the DLA
    on_dla: tuple[str, ...] = ()  # and for those that they will keep on it, whatever that costs
    placement_follows: bool = False  # a later pass constrains nodes to the GPU, for a TensorRT build
    objective: Objective = field(default_factory=Objective)
    gpu_fallback: bool = True  # the engine may have GPU layers, and so the GPU reformats the tensors of its loadables
    holds_out: bool = False  # INT8 will be judged on some of the samples, so calibration must leave those alone
    judges_int8: bool = False  # INT8 will be simulated and held to an accuracy goal
    given_scales: bool = False  # some of the INT8 scales come from a calibration cache or from the model's own Q/DQ
    stripped_qdq: bool = False  # the original is a Q/DQ model
    cameras: list[CameraInput] = field(default_factory=list)  # the inputs that now take packed pixels
    history: Sequence[str] = ()  # the passes that the model has been through, in earlier runs too
    freezer: Freezer | None = None
    collector: RangeCollector | None = None  # the pass's own, after verification has run the model through it
    # Verifies a model that the pass is considering. Gives its error as a multiple of the tolerance: it passes up to 1.
    trial: Callable[[ir.Model], float] | None = None

    @property
    def costs(self) -> CostModel:
        from surgery.dla.cost import CostModel

        return CostModel(self.target, self.precision, reformats=self.gpu_fallback)

    @property
    def stays_off_the_dla(self) -> str:
        """What a report says of a node that is not on the DLA."""
        is_named = self.objective.fallback == "cpu" or self.target.dla is None or self.target.dla.gpu_fallback
        return f"stays on the {self.objective.fallback.upper()}" if is_named else "stays off the DLA"


class Pass(Options):
    """A frozen record whose fields are its options and whose docstring is its help."""

    effect: ClassVar[Effect] = "exact"
    """`exact` and `approximate` passes are verified. One that `changes` the function makes the new reference."""
    allowed_error: ClassVar[float] = 0.05
    """For an approximate pass: the error, over an output's scale, that verification accepts."""
    pass_name: ClassVar[str] = ""
    """What reports call it. By default, the class's name."""
    failure_hint: ClassVar[str] = ""
    """What to do if its result fails verification, where there is more to say than to correct the pass."""
    may_drop_weights: ClassVar[bool] = False
    """It removes the weights that no output needs, even frozen ones."""
    renames_weights: ClassVar[bool] = False
    """It is tried on a copy beforehand, because `frozen` also matches the names that it will give."""
    loads_weights: ClassVar[bool] = False
    """It brings new weights, which `frozen` is matched against again."""
    is_simulated: ClassVar[bool] = False
    """Although it `changes` the function, the INT8 simulation is still compared with the model before it."""

    def title(self) -> str:
        return self.pass_name or type(self).__name__

    def order_error(self, earlier: Sequence[Pass], target: Target) -> str | None:
        """Says why this pass cannot follow those passes on this target, and how to fix that. No model is read yet."""
        return None

    def unmet_precondition(self, model: ir.Model, context: Context) -> str | None:
        """Says why this pass has nothing to work on in this model. It is then skipped, with this as the note."""
        return None

    def is_needed_in_run(self, model: ir.Model, context: Context) -> bool:
        """A pass that the user did not list may return False, and is then skipped without a word."""
        return True

    def may_retype_io(self) -> bool:
        return False

    def tensors_made_inputs(self) -> Sequence[str]:
        """Returns the names of the tensors that it turns into inputs. The user's samples are carried to those."""
        return ()

    def range_collector(self, model: ir.Model, context: Context) -> RangeCollector | None:
        """Returns a collector for verification to run the model through, which spares the pass runs of its own."""
        return None

    def run(self, model: ir.Model, context: Context) -> None:
        """Edit the model in place. Never edit a tensor's numbers in place: give the value a new tensor."""
        raise NotImplementedError(f"{self.title()} must define run(self, model, context)")


class PassWithFiles(Pass):
    """A pass whose options name files that it reads. A run never writes over those."""

    file_options: ClassVar[tuple[str, ...]]

    @property
    def files(self) -> dict[str, str]:
        """The paths that the pass reads, by option name."""
        return {option: path for option, path in self if option in self.file_options and path is not None}

    def found_from(self, folder: Path) -> PassWithFiles:
        paths = {option: os.path.join(folder, os.path.expanduser(path)) for option, path in self.files.items()}
        return self.model_copy(update=paths) if paths else self


P = TypeVar("P", bound=type[Pass])


def builtin(kind: P) -> P:
    """Declares that a pass is one of ours, which keeps the graph valid and propagates annotations by itself."""
    _BUILTIN.add(kind)
    return kind


def is_builtin(step: Pass) -> bool:
    """A user's subclass of a built-in pass is not one."""
    return type(step) in _BUILTIN

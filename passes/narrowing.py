"""Gives outputs as UINT8. Each must be proven to hold only whole numbers from 0 to 255, as a Cast would wrap others."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from surgery.errors import SurgeryError, suggest
from surgery.graph.bounds import Bounds, Prover
from surgery.graph.inserting import Inserter, replace_output
from surgery.graph.names import Names
from surgery.passes.prediction import fold_constants
from surgery.report import PassReport

_BYTES = Bounds(0, 255, whole=True, nan=False)


def narrow_outputs(model: ir.Model, names: Sequence[str], report: PassReport) -> None:
    graph, taken, prover = model.graph, Names.of(model.graph), Prover()
    outputs = {value.name or "": value for value in graph.outputs}
    fold_constants(folded := model.clone())  # an ArgMax's number of classes may be known only then
    proven = {value.name: value for value in folded.graph.outputs}
    for name in dict.fromkeys(names):
        if (value := outputs.get(name)) is None:
            raise SurgeryError(
                f"'{name}' is not an output of the model, so it cannot be UINT8. {suggest(name, outputs)}"
            )
        if not (bounds := prover.of(proven[name])).within(_BYTES) or value.is_graph_input():
            seen = f"whole numbers from {bounds.low:g} to {bounds.high:g}" if bounds.whole else "fractions"
            raise SurgeryError(
                f"Output '{name}' ({value.dtype}) cannot be UINT8, because it may hold {seen}. That is for the result "
                "of an ArgMax over at most 256 classes, or of a comparison. Leave this output as it is."
            )
        if value.dtype != ir.DataType.UINT8:
            narrow = Inserter(graph, taken, value).cast(value, ir.DataType.UINT8)
            narrow.shape = value.shape
            replace_output(graph, value, narrow, taken.fresh(f"{name}.wide"))
            report.changed("made an output UINT8")

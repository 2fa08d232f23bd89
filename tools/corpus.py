"""Print a Markdown table of models before and after the default pipeline, and build each result.

Usage: python tools/corpus.py [--target T] [--precision P] [--approximate] MODEL.onnx...

A model with dynamic inputs needs an inputs.json beside it: {"MODEL": {"INPUT": {"shape": [1, 3, 224, 224]}}}.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from typing import Any

import onnx_ir as ir
from benchmark import shapes_for

from surgery import PassManager, Pipeline, VerificationError
from surgery.commands.check.examining import check_model
from surgery.dla.macs import total_macs
from surgery.dla.placement import Placement
from surgery.dla.targets import DEFAULT_TARGET
from surgery.dla.work import elements
from surgery.graph.nodes import VIEWS, is_op
from surgery.pipeline.settings import default_passes

COLUMNS = ("Model", "DLA subgraphs", "GPU nodes", "MACs", "Traffic", "Error", "DLA parts")


def work_of(model: ir.Model) -> tuple[int, int]:
    """Returns the MACs, and the number of elements that nodes other than casts and reshapes write."""
    written = (value for node in model.graph if not is_op(node, "Cast", *VIEWS) for value in node.outputs)
    return total_macs(model.graph), sum(map(elements, written))


def counts(placement: Placement) -> tuple[int, int]:
    return len(placement.loadables), len(placement.on("gpu"))


def row(path: Path, target: str, passes: list[Any], folder: str) -> list[str]:
    shapes = shapes_for(path)
    before = counts(check_model(path, target=target, shapes=shapes).placement)
    settings = {"input": path.absolute(), "output": "out.onnx", "target": target, "shapes": shapes, "passes": passes}
    try:
        result = Pipeline.from_dict({**settings, "split": True, "build": {"device": "gpu"}}, folder).run()
    except VerificationError:
        return [path.stem, *map(str, before), "", "", "fails verification", ""]
    assert result.verification is not None
    plain = PassManager(["simplify", "fold-batchnorm"], target=target, shapes=shapes, verify=False).run(path).model
    return [
        path.stem,
        *(f"{old} → {new}" for old, new in zip(before, counts(result.placement), strict=True)),
        *(f"{new / max(old, 1):.2f}" for old, new in zip(work_of(plain), work_of(result.model), strict=True)),
        f"{max(check.error for check in result.verification.checks):.4f}",
        str(sum(part.device == "dla" for part in result.parts)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--target", default=DEFAULT_TARGET)
    parser.add_argument("--precision", default="fp16")
    parser.add_argument("--approximate", action="store_true")
    arguments = parser.parse_args()
    passes = default_passes(arguments.precision, arguments.target, approximate=arguments.approximate)
    print(f"| {' | '.join(COLUMNS)} |\n|{'---|' * len(COLUMNS)}")
    for path in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {' | '.join(row(path, arguments.target, passes, folder))} |", flush=True)


if __name__ == "__main__":
    main()

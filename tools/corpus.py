"""Print a Markdown table of models before and after the default pipeline, with estimated times. Build each result.

Usage: python tools/corpus.py [--target T] [--precision P] [--approximate] [--goal G] MODEL.onnx...

With --goal no-gpu, the table shows the CPU in place of the GPU, and each DLA part is built.
A model with dynamic inputs needs an inputs.json beside it: {"MODEL": {"INPUT": {"shape": [1, 3, 224, 224]}}}.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from benchmark import shapes_for

from surgery import PassManager, Pipeline, SurgeryError, VerificationError, build_from, load_onnx_model
from surgery.commands.check.examining import check_model
from surgery.commands.milliseconds import figure
from surgery.dla.comparison import Latency
from surgery.dla.placement import Placement
from surgery.dla.targets import DEFAULT_TARGET
from surgery.graph.shapes import static_shape
from surgery.pipeline.settings import default_passes

COLUMNS = (
    "Model", "Latency, ms", "GPU time, ms", "GPU alone, ms", "INT8 latency, ms", "INT8 GPU time, ms", "DLA subgraphs",
    "GPU nodes", "Error",
)  # fmt: skip
NO_GPU_COLUMNS = (
    "Model", "Latency, ms", "CPU time, ms", "INT8 latency, ms", "INT8 CPU time, ms", "Loadables", "CPU nodes", "Error",
)  # fmt: skip


def counts(placement: Placement) -> tuple[int, int]:
    return len(placement.loadables), len(placement.on("gpu"))


def times(latency: Latency | None, goal: str) -> list[str]:
    assert latency is not None
    assert latency.raw is not None
    raw, result = latency.raw, latency.result
    return [
        f"{figure(raw.latency_ms)} → {figure(result.latency_ms)}",
        figure(result.cpu_ms) if goal == "no-gpu" else f"{figure(raw.gpu_ms)} → {figure(result.gpu_ms)}",
    ]


def in_int8(path: Path, settings: dict[str, Any], *, approximate: bool) -> list[str]:
    """Calibrates on one sample of noise and verifies nothing, so that every layer is in INT8 that can be."""
    shapes = {value.name: static_shape(value) for value in load_onnx_model(path).graph.inputs} | settings["shapes"]
    sample = {name: np.random.default_rng(0).standard_normal(shape, np.float32) for name, shape in shapes.items()}
    passes = default_passes("int8", settings["target"], approximate=approximate)
    try:
        result = PassManager(passes, **settings, data=lambda: iter([sample]), verify=False).run(path)
    except SurgeryError:
        return ["", ""]
    return times(result.latency, settings["goal"])


def columns(goal: str) -> tuple[str, ...]:
    return NO_GPU_COLUMNS if goal == "no-gpu" else COLUMNS


def row(path: Path, arguments: argparse.Namespace, folder: str) -> list[str]:
    settings = {"target": arguments.target, "shapes": shapes_for(path), "goal": arguments.goal}
    passes = default_passes(arguments.precision, arguments.target, approximate=arguments.approximate)
    files = {"input": path.absolute(), "output": "out.onnx"}
    try:
        result = Pipeline.from_dict({**settings, **files, "passes": passes}, folder).run()
    except VerificationError:
        return [path.stem, *[""] * (len(columns(arguments.goal)) - 2), "fails verification"]
    assert result.verification is not None
    assert result.latency is not None
    for model in Path(folder).glob("out.*.dla.onnx" if result.parts else "out.onnx"):
        build_from(model, model.with_suffix(".engine"), device="gpu")
    fp16, int8 = times(result.latency, arguments.goal), in_int8(path, settings, approximate=arguments.approximate)
    error = f"{max(check.error for check in result.verification.checks):.4f}"
    if arguments.goal == "no-gpu":
        placement = result.placement
        return [path.stem, *fp16, *int8, str(len(placement.loadables)), str(len(placement.on("cpu"))), error]
    before = counts(check_model(path, target=arguments.target, shapes=settings["shapes"], fixes=False).placement)
    changes = (f"{old} → {new}" for old, new in zip(before, counts(result.placement), strict=True))
    return [path.stem, *fp16, figure(result.latency.gpu_only.latency_ms), *int8, *changes, error]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--target", default=DEFAULT_TARGET)
    parser.add_argument("--precision", default="fp16")
    parser.add_argument("--approximate", action="store_true")
    parser.add_argument("--goal", default="auto")
    arguments = parser.parse_args()
    header = columns(arguments.goal)
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for path in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {' | '.join(row(path, arguments, folder))} |", flush=True)


if __name__ == "__main__":
    main()

"""Times packing beside NumPy's own transposing copy, and a session beside its parts in plain ONNX Runtime.

The two sides of a ratio take turns, and each is its median round.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from surgery import Session
from surgery.commands.application import samples_for
from surgery.deploy.converted import Converted
from surgery.graph.constants import Array
from surgery.inference.deployment import Tensor
from surgery.inference.packing import Packed, packed_size
from surgery.inference.pixels import PIXEL_SCALE, packed_pixels, write_frames

_SIDE = 640
_TYPES = {"tensor(float)": "float32", "tensor(double)": "float64"}


def _milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def compare(title: str, rounds: int, ours: Callable[[], float], *peers: Callable[[], float]) -> None:
    """Each side runs once, and returns its time."""
    times = [[side() for side in (ours, *peers)] for _ in range(rounds + 1)][1:]
    own, *others = map(statistics.median, zip(*times, strict=True))
    print(f"| {title} | {own:.2f} |" + "".join(f" {other:.2f} | {own / other:.2f} |" for other in others))


def packing(rounds: int) -> None:
    random = np.random.default_rng(0)
    frame, image = random.integers(0, 256, (1, _SIDE, _SIDE, 3), np.uint8), random.random((1, 3, _SIDE, _SIDE), "f")
    print(f"| Packing {_SIDE} by {_SIDE} | Ours, ms | NumPy's copy, ms | Ratio | The same with the cast, ms | Ratio |")
    print("|---" * 6 + "|")
    for source, axes, dtype, word in (
        (frame, (0, 3, 1, 2), "int8", "dla_hwc4"),
        (frame, (0, 3, 1, 2), "float16", "dla_hwc4"),
        (image, (0, 2, 3, 1), "float16", "chw16"),
        (image, (0, 2, 3, 1), "int8", "chw32"),
    ):
        shape = (1, 4 if source is frame else 3, _SIDE, _SIDE)
        tensor = Tensor("x", shape, dtype, word, PIXEL_SCALE if dtype == "int8" else None, 64 if source is frame else 1)
        packed = Packed(tensor, shape, np.zeros(packed_size(tensor, shape), np.uint8))
        ours = functools.partial(write_frames if source is frame else Packed.write, packed, source)
        peers = (functools.partial(np.ascontiguousarray, source.transpose(axes), each) for each in (None, dtype))
        sides: list[Callable[[], object]] = [ours, *peers]
        timed = (functools.partial(_milliseconds, each) for each in sides)
        compare(f"{source.dtype} to `{dtype.replace('float', 'fp')}:{word}`", 5 * rounds, *timed)


def _plain_parts(converted: Converted, feeds: dict[str, Array]) -> Callable[[], float]:
    """Returns a function that times only ONNX Runtime's own runs of the parts, on inputs that are prepared once."""
    deployment, runs = converted.deployment, []
    values = feeds | {tensor: packed_pixels(feeds[name]) for name, tensor in deployment.packed_pixels.items()}
    options: Any = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # as the session has it
    options.log_severity_level = 4
    for stage in deployment.stages:
        part = onnxruntime.InferenceSession(converted.path.with_name(stage.model), options)
        given = {
            each.name: values[each.name].astype(_TYPES.get(each.type, each.type[7:-1])).reshape(each.shape)
            for each in part.get_inputs()
        }
        runs.append(functools.partial(part.run, None, given))
        values |= dict(zip((each.name for each in part.get_outputs()), runs[-1](), strict=True))
    return lambda: sum(map(_milliseconds, runs))


def overhead(models: Iterable[Path], rounds: int) -> None:
    print("\n| Converted model | Session, ms | Its parts, ms | Ratio |\n|---|---|---|---|")
    for model in models:
        converted = Converted.open(model)
        with Session(converted, backend="onnxruntime", rounding=False) as session:
            feeds = next(samples_for(converted, None))
            ours = functools.partial(_milliseconds, functools.partial(session.run, feeds))
            compare(str(model), rounds, ours, _plain_parts(converted, feeds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="converted models with static shapes")
    parser.add_argument("--rounds", type=int, default=40)
    arguments = parser.parse_args()
    packing(arguments.rounds)
    overhead(arguments.models, arguments.rounds)


if __name__ == "__main__":
    main()

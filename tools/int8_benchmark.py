"""Compares INT8 accuracy, time and memory with onnxruntime.quantization, on trained models. Linux only.

Each folder holds model.onnx, with one input and a batch of 1; calib.npy, a stack of samples to calibrate on; and
test.npz, whose `x` is a stack of other samples, and whose `labels` are a classifier's classes if they are known.
Both tools use symmetric INT8, with one scale for each activation and for each output channel of a weight.
Plain ONNX Runtime runs every result on the test samples, and the model's task scores it against the FP32 original.
"""

from __future__ import annotations

import argparse
import json
import math
import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from benchmark import measure

# A child's peak memory starts from its parent's, so this process imports no library and makes no model.
T = TypeVar("T")
_PEERS = {  # the calibration method, and the ops to quantize if not all
    "MinMax": ("MinMax",),
    "Percentile": ("Percentile",),
    "Percentile-Conv": ("Percentile", "Conv"),
}
_VARIANTS: dict[str, dict[str, Any]] = {
    "the defaults": {},
    "equalize: false": {"equalize": False},
    "round_weights: false": {"round_weights": False},
    "correct_bias: false": {"correct_bias": False},
    "method: entropy": {"method": "entropy"},
    "method: minmax": {"method": "minmax"},
}


def in_child(work: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def prepare_for_the_peer(model: Path, prepared: Path) -> None:
    """Folds constants and BatchNorms, as ONNX Runtime asks, in an opset that has a scale for each channel."""
    import onnx

    from surgery import PassManager, save_onnx_model

    save_onnx_model(PassManager(["simplify", "fold-batchnorm"], target="gpu").run(model).model, prepared)
    folded = onnx.load(prepared)
    if max(each.version for each in folded.opset_import if not each.domain) < 13:
        onnx.save(onnx.version_converter.convert_version(folded, 13), prepared)


def quantize_with_onnxruntime(model: str, samples: str, method: str, *ops: str) -> None:
    import logging

    import numpy as np
    import onnx
    from onnxruntime.quantization import CalibrationMethod, QuantFormat, quantize_static

    logging.disable(logging.WARNING)
    name, stack = onnx.load(model).graph.input[0].name, np.load(samples, mmap_mode="r")

    class Reader:
        def __len__(self) -> int:
            return len(stack)

        def set_range(self, start_index: int, end_index: int) -> None:
            self.feeds = ({name: np.array(sample[np.newaxis])} for sample in stack[start_index:end_index])

        def get_next(self) -> dict[str, Any] | None:
            return next(self.feeds, None)

    stride = math.gcd(len(stack), 4)  # by default, a histogram method keeps every tensor of every sample in memory
    quantize_static(
        model, "out.onnx", Reader(), QuantFormat.QDQ, list(ops) or None,
        per_channel=True, calibrate_method=CalibrationMethod[method],
        extra_options={"ActivationSymmetric": True, "WeightSymmetric": True, "CalibStridedMinMax": stride},
    )  # fmt: skip


def outputs_of(model: Path, samples: Any) -> Iterator[dict[str, Any]]:
    import onnxruntime as ort
    from cache_as_qdq import as_qdq

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # as written, on any CPU
    options.log_severity_level = 3
    has_cache = model.with_suffix(".calib.cache").exists()
    session = ort.InferenceSession(as_qdq(model).SerializeToString() if has_cache else model, options)
    names, given = [each.name for each in session.get_outputs()], session.get_inputs()[0].name
    if session.get_inputs()[0].type == "tensor(uint8)":  # from RGB planes of 0 to 1, to BGR frames
        samples = ((x[::-1].transpose(1, 2, 0).astype("float32") * 255).round().astype("uint8") for x in samples)
    return (dict(zip(names, session.run(None, {given: x[None]}), strict=True)) for x in samples)


def score(folder: Path, result: Path) -> str:
    import numpy as np

    from surgery import load_onnx_model
    from surgery.data.labels import Label
    from surgery.verify.accuracy import Case, compare
    from surgery.verify.tasks.recognition import task_of
    from surgery.verify.tasks.scoring import Scoreboard

    test, original = dict(np.load(folder / "test.npz")), folder / "model.onnx"
    model, samples = load_onnx_model(original), test["x"]
    pairs = enumerate(zip(outputs_of(original, samples), outputs_of(result, samples), strict=True))
    if (task := task_of(model, ({model.graph.inputs[0].name or "": x[None]} for x in samples[:8]), "auto")) is None:
        return compare((Case(index, {}, want), got) for index, (want, got) in pairs).describe()
    board, labels = Scoreboard(task), test.get("labels", np.zeros(0))
    for index, (want, given) in pairs:
        got = {name: given[name].reshape(array.shape) for name, array in want.items()}  # a loadable's have rank 4
        board.add(index, {}, want, got, [Label(int(labels[index]))] if labels.dtype.kind == "i" else [])
    found = board.result()
    own = (f"{b.name} {a.value:.1f} to {b.value:.1f}" for a, b in zip(found.of_fp32, found.of_int8, strict=True))
    return "; ".join([*(f"{each.name} {each.figure()}" for each in found.measures), *own])


def ours(folder: Path, keys: dict[str, Any] | None = None, **options: Any) -> list[str]:
    """Returns Python's arguments for running what `convert --precision int8` runs."""
    code = (
        "import json, sys; from surgery import Pipeline; from surgery.pipeline.settings import default_passes; "
        "settings, options = map(json.loads, sys.argv[1:]); "
        "Pipeline.from_dict(settings | {'passes': default_passes('int8', **options)}).run()"
    )
    settings = {"input": str(folder / "model.onnx"), "output": "out.onnx", "data": str(folder / "calib.npy")}
    return ["-c", code, json.dumps(settings | (keys or {})), json.dumps(options)]


def compare_tools(folder: Path, scratch: Path, peers: Sequence[str], variants: bool, camera: bool) -> None:
    in_child(prepare_for_the_peer, folder / "model.onnx", prepared := scratch / "prepared.onnx")
    peer = [str(Path(__file__).resolve()), "--peer", str(prepared), str(folder / "calib.npy")]
    contenders = {"dla-surgery": ours(folder), **{f"ONNX Runtime, {name}": [*peer, *_PEERS[name]] for name in peers}}
    if camera:
        contenders["no GPU, from frames"] = ours(folder, {"goal": "no-gpu", "camera": {"order": "bgr", "range": 1}})
    if variants:
        contenders |= {f"all INT8, {title}": ours(folder, fp16_layers=0, **own) for title, own in _VARIANTS.items()}
    base, place = None, scratch / "run"
    for title, arguments in contenders.items():
        seconds, peak = measure(arguments, place)
        base = base or (seconds, peak)
        costs = f"{seconds:.0f} | {seconds / base[0]:.2f} | {peak:.0f} | {peak / base[1]:.2f}"
        print(
            f"| {folder.name} | {title} | {in_child(score, folder, place / 'out.onnx')} | {_choice(place)} | {costs} |"
        )
        sys.stdout.flush()


def _choice(place: Path) -> str:
    if not (path := place / "out.manifest.json").exists():
        return ""
    manifest = json.loads(path.read_text())
    return f"{manifest['int8']['mac_share']:.1%} of the MACs, {manifest['latency']['latency_ms']:.2f} ms"


def main() -> None:
    if sys.argv[1:2] == ["--peer"]:
        return quantize_with_onnxruntime(*sys.argv[2:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--peers", nargs="*", choices=_PEERS, default=list(_PEERS), help="ONNX Runtime's settings")
    parser.add_argument("--variants", action="store_true", help="also score calibrate's other options")
    parser.add_argument(
        "--camera", action="store_true", help="also score --goal no-gpu --camera bgr, for RGB planes of 0 to 1"
    )
    given = parser.parse_args()
    wanted = (folder / name for folder in given.folders for name in ("model.onnx", "calib.npy", "test.npz"))
    if missing := [str(path) for path in wanted if not path.is_file()]:
        parser.error(f"{', '.join(missing)} must exist. See --help.")
    print("| Model | Tool | Accuracy | In INT8 | Seconds | Time ratio | Peak MiB | Memory ratio |\n" + "|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for folder in given.folders:
            compare_tools(folder.resolve(), Path(scratch), given.peers, given.variants, given.camera)
    return None


if __name__ == "__main__":
    main()

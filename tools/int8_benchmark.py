"""Compares INT8 accuracy, time and memory with onnxruntime.quantization, on crops of photographs. Linux only.

It needs scikit-image, which ships the photographs. With no models named, it also needs torch and timm, and
exports pretrained ResNet-18 and ResNet-50. Both tools get the same image files and the same constraints:
symmetric INT8, one scale for each activation and for each output channel of a weight, and every layer in INT8.
Plain ONNX Runtime scores every result against the FP32 original, on other crops than it was calibrated on.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import multiprocessing
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from benchmark import measure

# A child's peak memory starts from its parent's, so this process imports no library and makes no model.
T = TypeVar("T")
_PHOTOGRAPHS = (
    "astronaut.png", "brick.png", "camera.png", "chelsea.png", "clock_motion.png", "coffee.png", "coins.png",
    "grass.png", "gravel.png", "hubble_deep_field.jpg", "motorcycle_left.png", "rocket.jpg",
)  # fmt: skip
_SIDE, _MEAN, _STD = 224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_HISTOGRAMS = ("Entropy", "Percentile")  # run once: they keep every activation, and take minutes
_METHODS = ("MinMax", *_HISTOGRAMS)
_VARIANTS: dict[str, dict[str, Any]] = {
    "method: percentile": {"method": "percentile"},
    "method: entropy": {"method": "entropy"},
    "method: minmax": {"method": "minmax"},
    "equalize: false": {"equalize": False},
    "correct_bias: false": {"correct_bias": False},
    "average_by_conv: false": {"average_by_conv": False},
}


def in_child(work: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def export(name: str, path: Path) -> None:
    import timm
    import torch

    model = timm.create_model(name, pretrained=True).eval()
    torch.onnx.export(model, (torch.zeros(1, 3, _SIDE, _SIDE),), path, opset_version=17, dynamo=False)


def write_crops(folder: Path, number: int, seed: int) -> None:
    """Writes seeded square crops, each 40% to 100% of a photograph's shorter side."""
    import numpy as np
    import skimage
    from PIL import Image

    folder.mkdir()
    draw = np.random.RandomState(seed)
    for index in range(number):
        name = _PHOTOGRAPHS[draw.randint(len(_PHOTOGRAPHS))]
        photograph = Image.open(Path(skimage.__file__).parent / "data" / name).convert("RGB")
        side = int(min(photograph.size) * draw.uniform(0.4, 1))
        left, top = (draw.randint(size - side + 1) for size in photograph.size)
        crop = photograph.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, (left, top, left + side, top + side))
        crop.save(folder / f"{index:04}.png")


def images(folder: Path) -> Iterator[Any]:
    import numpy as np
    from PIL import Image

    for file in sorted(folder.iterdir()):
        pixels = (np.asarray(Image.open(file)) / 255 - _MEAN) / _STD
        yield np.ascontiguousarray(pixels.transpose(2, 0, 1)[np.newaxis], np.float32)


def quantize_with_onnxruntime(model: str, folder: str, name: str, method: str) -> None:
    import logging
    from types import SimpleNamespace

    from onnxruntime.quantization import CalibrationMethod, QuantFormat, quantize_static

    logging.disable(logging.WARNING)
    feeds = ({name: image} for image in images(Path(folder)))
    symmetric = {"ActivationSymmetric": True, "WeightSymmetric": True}
    quantize_static(
        model, "out.onnx", SimpleNamespace(get_next=lambda: next(feeds, None)), QuantFormat.QDQ, per_channel=True,
        calibrate_method=CalibrationMethod[method], extra_options=symmetric,
    )  # fmt: skip


def input_name(model: Path) -> str:
    import onnx

    return str(onnx.load(model).graph.input[0].name)


def logits(model: Path, folder: Path) -> list[list[float]]:
    import onnxruntime as ort
    from cache_as_qdq import as_qdq

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # as written, on any CPU
    options.log_severity_level = 3
    has_cache = model.with_suffix(".calib.cache").exists()
    session = ort.InferenceSession(as_qdq(model).SerializeToString() if has_cache else model, options)
    return [session.run(None, {session.get_inputs()[0].name: image})[0].ravel().tolist() for image in images(folder)]


def score(expected: Sequence[Sequence[float]], actual: Sequence[Sequence[float]]) -> str:
    import numpy as np

    want, got = np.array(expected), np.array(actual)
    snr = 10 * np.log10((want**2).sum() / ((want - got) ** 2).sum())
    return f"{(want.argmax(1) == got.argmax(1)).mean():.1%} | {snr:.1f}"


def ours(model: Path, data: Path | None, *, verify: bool, **options: Any) -> list[str]:
    """Returns Python's arguments for running what `convert --precision int8` runs."""
    code = (
        "import json, sys; from surgery import Pipeline; from surgery.pipeline.settings import default_passes; "
        "settings, options = map(json.loads, sys.argv[1:]); "
        "Pipeline.from_dict(settings | {'passes': default_passes('int8', **options)}).run()"
    )
    samples = data and {"path": str(data), "mean": _MEAN, "std": _STD}
    settings = {"input": str(model), "output": "out.onnx", "data": samples, "verify": verify}
    return ["-c", code, json.dumps(settings), json.dumps(options)]


def compare(model: Path, folder: Path, peers: Sequence[str], rounds: int, variants: bool) -> None:
    calibration, test, name = folder / "calibration", folder / "test", in_child(input_name, model)
    peer = [str(Path(__file__).resolve()), "--peer", str(model), str(calibration), name]
    contenders = {
        "dla-surgery, `--no-verify`": ours(model, calibration, verify=False),
        "dla-surgery, verified and simulated": ours(model, calibration, verify=True),
        **{f"ONNX Runtime, {method}": [*peer, method] for method in peers},
    }
    places = {title: folder / f"run{index}" for index, title in enumerate(contenders)}
    runs: dict[str, list[tuple[float, float]]] = {title: [] for title in contenders}
    for number in range(rounds):
        for title, arguments in contenders.items():
            if not (number and arguments[-1] in _HISTOGRAMS):
                runs[title].append(measure(arguments, places[title]))
    medians = {title: list(map(statistics.median, zip(*each, strict=True))) for title, each in runs.items()}
    expected = in_child(logits, model, test)

    def scored(place: Path) -> str:
        return in_child(score, expected, in_child(logits, place / "out.onnx", test))

    print(f"\n{model.name}\n\n| Tool | Top-1 agreement | SNR, dB | Seconds | Time ratio | Peak MiB | Memory ratio |")
    print("|---|---|---|---|---|---|---|")
    base_seconds, base_peak = next(iter(medians.values()))
    for title, (seconds, peak) in medians.items():
        costs = f"{seconds:.1f} | {seconds / base_seconds:.2f} | {peak:.0f} | {peak / base_peak:.2f}"
        print(f"| {title} | {scored(places[title])} | {costs} |", flush=True)

    measure(ours(places[f"ONNX Runtime, {peers[-1]}"] / "out.onnx", None, verify=True), place := folder / "other")
    manifest = json.loads((place / "out.manifest.json").read_text())
    off = sum(node["device"] == "gpu" for node in manifest["placement"]["nodes"])
    print(
        f"\nstrip-qdq of the last: {scored(place)}. Predicted: {manifest['placement']['loadables']} DLA subgraph(s), "
        f"{off} GPU nodes, {manifest['int8']['mac_share']:.1%} of the MACs in INT8.\n"
    )
    for title, options in _VARIANTS.items() if variants else ():
        measure(ours(model, calibration, verify=False, **options), place)
        print(f"| `{title}` | {scored(place)} |", flush=True)


def main() -> None:
    if sys.argv[1:2] == ["--peer"]:
        return quantize_with_onnxruntime(*sys.argv[2:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="ImageNet classifiers that take 1x3x224x224")
    parser.add_argument("--calibration", type=int, default=128, help="crops to calibrate on")
    parser.add_argument("--test", type=int, default=400, help="crops to score on")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peers", nargs="+", choices=_METHODS, default=_METHODS, help="ONNX Runtime's methods")
    parser.add_argument("--variants", action="store_true", help="also score calibrate's other options")
    given = parser.parse_args()
    needed = ("skimage",) if given.models else ("skimage", "torch", "timm")
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        parser.error(f"Python cannot import {', '.join(missing)}. Run: pip install scikit-image torch timm")
    with tempfile.TemporaryDirectory() as scratch:
        folder, models = Path(scratch), [model.resolve() for model in given.models]
        for name in () if models else ("resnet18.a1_in1k", "resnet50.a1_in1k"):
            models.append(folder / f"{name}.onnx")
            in_child(export, name, models[-1])
        in_child(write_crops, folder / "calibration", given.calibration, 0)
        in_child(write_crops, folder / "test", given.test, 1)
        for model in models:
            compare(model, folder, given.peers, max(given.rounds, 1), given.variants)
    return None


if __name__ == "__main__":
    main()

"""Prints the example model's accuracy on its 360 test digits, in FP32 and in simulated INT8. Needs scikit-learn.

The digits are "Optical Recognition of Handwritten Digits", by E. Alpaydin, from the UCI Machine Learning Repository.
"""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray
from sklearn.datasets import load_digits

from surgery import Pipeline
from surgery.pipeline.settings import default_passes

MODEL = Path(__file__).parents[1] / "examples" / "digits.onnx"
_HELD_OUT, _CALIBRATION = 360, 256


def digits() -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Returns the calibration images, the test images and their labels, split as in make_example.py."""
    pixels, labels = load_digits(return_X_y=True)
    order = np.arange(len(labels))
    # torch.randperm after torch.manual_seed(0): the same generator, and one swap for each place.
    for place, word in enumerate(np.random.RandomState(0).randint(0, 2**32, len(order) - 1, np.uint32)):
        other = place + int(word) % (len(order) - place)
        order[[place, other]] = order[[other, place]]
    images = (pixels / 16).astype(np.float32).reshape(-1, 1, 8, 8)[order]
    return images[_HELD_OUT:][:_CALIBRATION], images[:_HELD_OUT], labels[order][:_HELD_OUT]


def accuracies(folder: Path, target: str = "orin-jp6") -> tuple[float, float]:
    """Returns the FP32 and INT8 accuracy. The goal is zero, so the test digits do not affect which layers are INT8."""
    calibration, test, labels = digits()
    np.save(folder / "calibration.npy", calibration)
    np.save(folder / "test.npy", test)

    def right(_: Any, simulated: Mapping[str, NDArray[Any]], index: int) -> bool:
        return bool(simulated["logits"].argmax() == labels[index])

    settings = {"input": MODEL, "output": "digits.onnx", "target": target, "shapes": {"image": [1, 1, 8, 8]}}
    passes = default_passes("int8", target, metric=right, min_metric=0)
    data = {"data": "calibration.npy", "verify": {"test_data": "test.npy"}}
    int8 = Pipeline.from_dict({**settings, **data, "passes": passes}, folder).run().int8
    assert int8 is not None
    assert int8.simulation is not None
    logits = ort.InferenceSession(MODEL).run(None, {"image": test})[0]
    return float((logits.argmax(1) == labels).mean()), int8.simulation.outputs.metric or 0


if __name__ == "__main__":
    print("| Target | FP32 | Simulated INT8 |\n|---|---|---|")
    for name in ("orin-jp6", "orin-jp7", "gpu"):
        with tempfile.TemporaryDirectory() as scratch:
            print(f"| `{name}` |", *(f"{share:.2%} |" for share in accuracies(Path(scratch), name)))

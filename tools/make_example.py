"""Train and export the example model, and write its samples.

Needs torch, onnx and scikit-learn. It trains on scikit-learn's digits: "Optical Recognition of
Handwritten Digits", by E. Alpaydin, from the UCI Machine Learning Repository.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import onnx
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

_HELD_OUT = 360
_EPOCHS = 30


class SqueezeExcitation(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.gate = nn.Sequential(
            nn.Conv2d(channels, channels // 4, 1), nn.ReLU(), nn.Conv2d(channels // 4, channels, 1), nn.Sigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(self.pool(x))


def block(inputs: int, outputs: int, activation: nn.Module, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), activation)


class Digits(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = block(1, 16, nn.Hardswish())
        self.body = nn.Sequential(block(16, 32, nn.ReLU(), 2), SqueezeExcitation(32), block(32, 32, nn.ReLU()))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))

    def forward(self, image: Tensor) -> Tensor:
        return self.head(self.body(self.stem(image)))


class Wrapper(nn.Module):
    """Wraps the network as a training framework does, which gives every weight the prefix `model_.`."""

    def __init__(self) -> None:
        super().__init__()
        self.model_ = Digits()

    def forward(self, image: Tensor) -> Tensor:
        return self.model_(image)


def train(images: Tensor, labels: Tensor) -> nn.Module:
    model = Wrapper()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _EPOCHS)
    for _ in range(_EPOCHS):
        for batch in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(__file__).parents[1] / "examples")
    folder = parser.parse_args().folder
    torch.manual_seed(0)
    torch.set_num_threads(1)
    pixels, digits = load_digits(return_X_y=True)
    order = torch.randperm(len(digits))
    images = torch.tensor(pixels / 16, dtype=torch.float32).reshape(-1, 1, 8, 8)[order]
    labels = torch.tensor(digits)[order]
    model = train(images[_HELD_OUT:], labels[_HELD_OUT:])
    right = int((model(images[:_HELD_OUT]).argmax(1) == labels[:_HELD_OUT]).sum())
    print(f"{right} of {_HELD_OUT} held-out digits are right")

    path = folder / "digits.onnx"
    torch.onnx.export(
        model,
        (images[:1],),
        path,
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        do_constant_folding=False,  # or PyTorch would fold BatchNorm itself
        dynamo=False,
    )
    exported = onnx.load(path)
    onnx.helper.set_model_props(exported, {"held_out_accuracy": f"{right}/{_HELD_OUT}"})
    onnx.save(exported, path)
    np.savez_compressed(folder / "samples.npz", image=drawn_digits())


def drawn_digits() -> np.ndarray:
    """Returns the digits 0 to 9 in the data's format, drawn with seven-segment strokes."""
    strokes = {
        "a": np.s_[0, 2:6], "b": np.s_[0:4, 5], "c": np.s_[3:8, 5], "d": np.s_[7, 2:6],
        "e": np.s_[3:8, 2], "f": np.s_[0:4, 2], "g": np.s_[3, 2:6],
    }  # fmt: skip
    images = np.zeros((10, 1, 8, 8), np.float32)
    glyphs = ["abcdef", "bc", "abdeg", "abcdg", "bcfg", "acdfg", "acdefg", "abc", "abcdefg", "abcdfg"]
    for digit, lit in enumerate(glyphs):
        for stroke in lit:
            images[digit, 0][strokes[stroke]] = 1
    return images


if __name__ == "__main__":
    main()

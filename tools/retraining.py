"""Load a second checkpoint into PyTorch exports, and compare each with a fresh export of that checkpoint.

Usage: retraining.py [NAME...], where a name is 'example' or one of torchvision's models.
Needs torch and onnxscript, and torchvision for its models. The baseline writes each tensor over the
initializer of its name, as a script would.
"""

from __future__ import annotations

import argparse
import logging
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import torch
from make_example import Wrapper
from torch import nn

from surgery import PassManager

EXPORTS: dict[str, dict[str, Any]] = {
    "TorchScript, folded": {"dynamo": False, "opset_version": 17},
    "TorchScript, unfolded": {"dynamo": False, "opset_version": 17, "do_constant_folding": False},
    "dynamo, folded": {"dynamo": True},
    "dynamo, unfolded": {"dynamo": True, "optimize": False},
}


def redraw(model: nn.Module, seed: int) -> nn.Module:
    """Gives every parameter and statistic new values, such that a signal still gets through."""
    torch.manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim > 1 and name.endswith("weight"):
            tensor.normal_(std=tensor[0].numel() ** -0.5)
        elif tensor.is_floating_point() and name.endswith(("weight", "running_var")):
            tensor.uniform_(0.6, 1.4)
        elif tensor.is_floating_point():
            tensor.normal_(std=0.2)
    return model.eval()


def export(model: nn.Module, shape: tuple[int, ...], kind: str, stem: Path) -> Path:
    """Writes the model and its checkpoint."""
    torch.save(model.state_dict(), stem.with_suffix(".pt"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (torch.zeros(shape),), stem.with_suffix(".onnx"), verbose=False, **EXPORTS[kind])
    return stem.with_suffix(".onnx")


def error(model: onnx.ModelProto, wanted: onnx.ModelProto) -> float:
    """Returns the largest difference between their outputs on noise, relative to the second's largest value."""
    sessions = [ort.InferenceSession(each.SerializeToString()) for each in (model, wanted)]
    (model_input,) = sessions[1].get_inputs()
    feeds = {model_input.name: np.random.default_rng(0).standard_normal(model_input.shape, np.float32)}
    got, want = (session.run(None, feeds)[0] for session in sessions)
    return float(np.abs(got - want).max() / np.abs(want).max())


def by_name(path: Path, checkpoint: Path) -> onnx.ModelProto:
    model, tensors = onnx.load(path), torch.load(checkpoint)
    for each in (each for each in model.graph.initializer if each.name in tensors):
        each.CopyFrom(onnx.numpy_helper.from_array(tensors[each.name].numpy(), each.name))
    return model


def _build(name: str) -> tuple[nn.Module, tuple[int, ...]]:
    if name == "example":
        return Wrapper(), (1, 1, 8, 8)
    from torchvision.models import get_model

    return get_model(name), (1, 3, 224, 224)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["example", "resnet18"])
    logging.disable(logging.WARNING)
    print("| Model | Export | Error by name | Error with `--base` | Time over an export's |\n|---|---|---|---|---|")
    for name in parser.parse_args().names:
        model, shape = _build(name)
        for kind in EXPORTS:
            with tempfile.TemporaryDirectory() as folder:
                old = export(redraw(model, 1), shape, kind, Path(folder, "old"))
                started = time.perf_counter()
                new = export(redraw(model, 2), shape, kind, Path(folder, "new"))
                exported = time.perf_counter()
                options = {"checkpoint": new.with_suffix(".pt"), "base": old.with_suffix(".pt")}
                loaded = ir.to_proto(PassManager([{"load-weights": options}], verify=False).run(old).model)
                ratio = (time.perf_counter() - exported) / (exported - started)
                naive, ours = (error(each, onnx.load(new)) for each in (by_name(old, options["checkpoint"]), loaded))
                print(f"| {name} | {kind} | {naive:.2g} | {ours:.2g} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()

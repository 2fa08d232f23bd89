"""Real exports and checkpoints. These need the `exports` extra."""

import argparse
import importlib
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from surgery import SurgeryError
from surgery.storage.checkpoint import open_checkpoint
from tests.models import weights
from tests.weights.nets import through

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
sys.path.append(str(Path(__file__).parents[2] / "tools"))
tool, nn = importlib.import_module("retraining"), torch.nn


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*shortcut * (stride > 1))

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        stages = (nn.Sequential(Block(max(n // 2, 64), n), Block(n, n)) for n in (64, 128, 256, 512))
        self.layers, self.fc = nn.Sequential(*stages), nn.Linear(512, 1000)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        return self.fc(self.layers(x).mean((2, 3)))


class Oddities(nn.Module):
    """What exporters reshape, cut, reorder, tie or fold in other ways."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Sequential(nn.Conv1d(4, 8, 1), nn.BatchNorm1d(8, eps=1e-3), nn.PReLU(8), nn.GroupNorm(2, 8))
        self.up = nn.Sequential(nn.ConvTranspose1d(8, 8, 2, 2, groups=2), nn.BatchNorm1d(8, affine=False))
        self.first, self.tied = nn.Linear(8, 8), nn.Linear(8, 8)
        self.tied.weight = self.first.weight
        self.attention, self.lstm = nn.MultiheadAttention(8, 2), nn.LSTM(8, 4, bidirectional=True)
        self.gain = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        x = self.first(self.up(self.conv(x)).permute(2, 0, 1))
        return self.lstm(self.attention(self.tied(x), x, x)[0])[0] * self.gain


NETS = {"example": (tool.Wrapper, (1, 1, 8, 8)), "resnet18": (ResNet18, (1, 3, 64, 64)), "odd": (Oddities, (1, 4, 3))}


@pytest.mark.parametrize("form", tool.EXPORTS)
@pytest.mark.parametrize("net", NETS)
def test_a_second_checkpoint_gives_a_fresh_export(surgery, net, form):
    build, shape = NETS[net]
    for seed, stem in enumerate(("old", "new")):
        tool.export(tool.redraw(build(), seed), shape, form, Path(stem))
    wanted = onnx.load("new.onnx")
    assert tool.error(onnx.load("old.onnx"), wanted) > 0.1
    done = surgery("weights", "load", "old.onnx", "new.pt", "--base", "old.pt", "-o", "out.onnx")
    assert done.status == 0, done.err
    assert tool.error(onnx.load("out.onnx"), wanted) < 1e-5
    got, fresh = weights(onnx.load("out.onnx")), weights(wanted)
    assert got.keys() == fresh.keys()
    for name, array in fresh.items():
        np.testing.assert_allclose(got[name], array, rtol=1e-6, atol=1e-6)

    done = surgery("weights", "load", "old.onnx", "new.pt", "-o", "raw.onnx")
    if "unfolded" in form:
        assert tool.error(onnx.load("raw.onnx"), wanted) == 0
    else:
        assert tool.error(tool.by_name("old.onnx", "new.pt"), wanted) > 0.01
        assert (done.status, "--base" in done.err) == (2, True)


@pytest.mark.parametrize("form", tool.EXPORTS)
@pytest.mark.parametrize("net", ["example", "odd"])
def test_an_untrained_export_loads_rightly_or_not_at_all(net, form):
    """Its BatchNorms are all alike, and the exporters merge or drop its ones and zeros."""
    build, shape = NETS[net]
    tool.export(build().eval(), shape, form, Path("old"))
    wanted = onnx.load(tool.export(tool.redraw(build(), 1), shape, form, Path("new")))
    step = {"load-weights": {"checkpoint": "new.pt", "base": "old.pt"}}
    if "unfolded" in form or (net, form) == ("example", "dynamo, folded"):
        assert tool.error(through("old.onnx", step), wanted) < 1e-5
    else:
        with pytest.raises(SurgeryError, match="Untrained weights look alike"):
            through("old.onnx", step)


def test_the_dynamo_exporters_fold_shows_with_no_batchnorm_in_the_checkpoint():
    model = tool.redraw(nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4)), 1)
    tool.export(model, (1, 2, 5, 5), "dynamo, folded", Path("old"))
    torch.save(model[:1].state_dict(), "new.pt")
    with pytest.raises(SurgeryError, match="The exporter folded a BatchNorm"):
        through("old.onnx", {"load-weights": {"checkpoint": "new.pt"}})


def contents(path, key=None):
    with open_checkpoint(path, key) as checkpoint:
        return {name: checkpoint.read(name).astype(float).tolist() for name in checkpoint.tensors}


def numbers(state):
    return {name: tensor.double().tolist() for name, tensor in state.items()}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 4])
def test_tensors_are_read_as_pytorch_reads_them(zipped, protocol):
    whole = torch.randn(4, 6)
    types = (torch.half, torch.bfloat16, torch.double, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool)
    state = {str(dtype): (whole.abs() * 9).to(dtype) for dtype in types} | {
        "turned": whole.T,
        "view": whole[1:, ::2],
        "spread": whole[0].expand(3, 6),
        "channels last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "parameter": nn.Parameter(whole),
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 3),
    }
    torch.save(state, "w.pt", _use_new_zipfile_serialization=zipped, pickle_protocol=protocol)
    assert contents("w.pt") == numbers(state)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("key", ["state_dict", "model", "model_state_dict"])
def test_the_weights_are_found_in_a_training_checkpoint(zipped, key):
    model = nn.DataParallel(nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)))
    model.module[1].register_buffer("scratch", torch.ones(2), persistent=False)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 2)).sum().backward()
    optimizer.step()
    rest = {"optimizer": optimizer.state_dict(), "loss": torch.tensor(0.1), "best": np.float64(0.9), "epoch": 3}
    rest |= {"args": argparse.Namespace(data=Path("here")), "rng_state": torch.get_rng_state()}
    for held in (model.state_dict(), model):
        torch.save({key: held, **rest}, "w.pt", _use_new_zipfile_serialization=zipped)
        assert contents("w.pt") == numbers(model.state_dict())
    torch.save({key: model.state_dict(), "ema": model.module.state_dict(), **rest}, "w.pt")
    assert contents("w.pt", "ema") == numbers(model.module.state_dict())
    assert {name.partition(".")[0] for name in contents("w.pt")} == {key, "ema"}


@pytest.mark.parametrize("zipped", [True, False])
def test_a_damaged_file_is_rejected_or_read_and_never_crashes(zipped):
    torch.save({"state_dict": nn.Linear(3, 2).state_dict()}, "w.pt", _use_new_zipfile_serialization=zipped)
    whole, rejected = Path("w.pt").read_bytes(), 0
    for place in range(0, len(whole), 3):
        Path("w.pt").write_bytes(whole[:place])
        with pytest.raises(SurgeryError):
            contents("w.pt")
        Path("w.pt").write_bytes(whole[:place] + bytes([whole[place] ^ 0x15]) + whole[place + 1 :])
        try:
            contents("w.pt")
        except SurgeryError:
            rejected += 1
    assert rejected > 50

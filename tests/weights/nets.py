"""A small network's checkpoints, and its exports in the forms that PyTorch's exporters give them."""

import numpy as np
import onnx
import onnx_ir as ir

from surgery import PassManager
from tests.models import feeds_for, noise, parse, run

NORM = ("weight", "bias", "running_mean", "running_var")


def norm(name, channels, seed):
    scale, shift, mean, variance = noise(4, channels, seed=seed)
    numbers = 1 + scale / 4, shift, mean, variance * variance + np.float32(0.05)
    return {f"{name}.{word}": each for word, each in zip(NORM, numbers, strict=True)}


def fresh_norm(name, channels):
    return {f"{name}.{word}": np.full(channels, n, np.float32) for word, n in zip(NORM, (1, 0, 0, 1), strict=True)}


def state(seed):
    """Two Conv and BatchNorm pairs of one shape, of which the second Conv has a bias, and a square Linear."""
    seed *= 100
    return {
        "conv1.weight": noise(4, 4, 3, 3, seed=seed) / 6,
        **norm("bn1", 4, seed + 1),
        "bn1.num_batches_tracked": np.array(seed),
        "conv2.weight": noise(4, 4, 3, 3, seed=seed + 2) / 6,
        "conv2.bias": noise(4, seed=seed + 3),
        **norm("bn2", 4, seed + 4),
        "fc.weight": noise(5, 5, seed=seed + 5),
        "fc.bias": noise(5, seed=seed + 6),
    }


def named(model, names):
    """With its weights renamed, since ONNX's text takes no dots."""
    for tensor in model.graph.initializer:
        tensor.name = names.get(tensor.name, tensor.name)
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    return model


def fold(tensors, conv, bn, epsilon):
    scale, shift, mean, variance = (tensors[f"{bn}.{word}"] for word in NORM)
    gain = scale / np.sqrt(variance + scale.dtype.type(epsilon))
    return tensors[f"{conv}.weight"] * gain[:, None, None, None], (tensors.get(f"{conv}.bias", 0) - mean) * gain + shift


def export(tensors, form="plain", epsilon=1e-5, dtype=np.float32):
    """`torchscript` makes up names for what it folds and transposes. `dynamo` keeps them for what it folds."""
    tensors = {name: array.astype(dtype) for name, array in tensors.items() if array.dtype.kind == "f"}
    kind = {np.float32: "float", np.float16: "float16"}[dtype]
    if form == "plain":
        short = {name: name.replace(".", "_") for name in tensors}
        bn1, bn2 = (", ".join(f"{bn}_{word}" for word in NORM) for bn in ("bn1", "bn2"))
        body = f"""a = Conv <pads=[1,1,1,1]> (x, conv1_weight)
            b = BatchNormalization <epsilon={epsilon:.9f}> (a, {bn1})
            c = Relu(b)
            d = Conv <pads=[1,1,1,1]> (c, conv2_weight, conv2_bias)
            e = BatchNormalization <epsilon={epsilon:.9f}> (d, {bn2})
            w = Transpose(fc_weight)  f = MatMul(e, w)  y = Add(f, fc_bias)"""
        stored, names = (
            {short[name]: array for name, array in tensors.items()},
            {new: old for old, new in short.items()},
        )
    else:
        body = """b = Conv <pads=[1,1,1,1]> (x, w1, b1)  c = Relu(b)  e = Conv <pads=[1,1,1,1]> (c, w2, b2)
            f = MatMul(e, w3)  y = Add(f, b3)"""
        arrays = (*fold(tensors, "conv1", "bn1", epsilon), *fold(tensors, "conv2", "bn2", epsilon))
        keys = ("w1", "b1", "w2", "b2", "w3", "b3")
        stored = dict(zip(keys, (*arrays, tensors["fc.weight"].T, tensors["fc.bias"]), strict=True))
        given = {
            "torchscript": ("onnx::Conv_9", "onnx::Conv_10", "onnx::Conv_12", "onnx::Conv_13", "onnx::MatMul_14"),
            "dynamo": ("conv1.weight", "conv1.weight_bias", "conv2.weight", "conv2.bias", "val_7"),
        }
        names = dict(zip(keys, (*given[form], "fc.bias"), strict=True))
    model = named(parse(f"({kind}[1,4,5,5] x) => ({kind}[1,4,5,5] y) {{ {body} }}", **stored), names)
    model.producer_name = "pytorch"
    return model


def chain(op="Add", /, **weights):
    """x[2,4] through one op for each weight. Two underscores in a name stand for a dot."""
    steps = "  ".join(f"t{index + 1} = {op}(t{index}, {name})" for index, name in enumerate(weights))
    model = parse(f"(float[2,4] t0) => (float[2,4] t{len(weights)}) {{ {steps} }}", **weights)
    return named(model, {name: name.replace("__", ".") for name in weights})


def saved(name, tensors):
    np.savez(f"{name}.npz", **tensors)
    return f"{name}.npz"


def loading(new, base=None, **options):
    return {"load-weights": {"checkpoint": saved("new", new), "base": base and saved("base", base), **options}}


def through(model, *passes, **settings):
    return ir.to_proto(PassManager(list(passes), **{"verify": False} | settings).run(model).model)


def load(model, new, base=None, frozen=(), **options):
    return through(model, loading(new, base, **options), frozen=frozen)


def error(model, wanted):
    """Between two models' outputs, over the second's scale."""
    onnx.checker.check_model(model, full_check=True)
    feeds = feeds_for(wanted)
    pairs = zip(run(model, feeds), run(wanted, feeds), strict=True)
    return max(np.abs(got.astype(float) - want).max() / np.abs(want).max() for got, want in pairs)

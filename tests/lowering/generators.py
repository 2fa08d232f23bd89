"""Families of models, each with shapes and attributes drawn from a seed."""

import math

import numpy as np

from tests.lowering.properties import exercises

PRIMES = [11, 13, 17, 37, 67]
UNARY = ["Relu", "Sigmoid", "Tanh", "LeakyRelu", "Abs"]


def any_rank(net, low=1, high=4):
    """Returns an input, and its sizes after the batch."""
    shape = net.sizes(net.randint(low, high))
    return net.input(*shape), shape


@exercises("hard sigmoid as clip", "hard swish as clip", "negation as scale", "brought to rank 4")
def activations(net):
    net.opset = max(net.opset, 14)
    x, _ = any_rank(net, 0)
    for op in net.sample(["HardSigmoid", "HardSwish", "Neg", *UNARY], 4):
        x = net.node(op, x, **({"alpha": net.uniform(-1, 1), "beta": net.random()} if op == "HardSigmoid" else {}))
    return x


@exercises("clip as max and min")
def clips(net):
    low, high = net.choice([None, 0.0, -1.0, 0.5, -3.4028e38]), net.choice([None, 0.25, 6.0, 200.0, -2.0])
    return net.Clip(net.Tanh(any_rank(net)[0]) if low is None else any_rank(net)[0], low, high)


@exercises("division as product", "affine as scale", "folded a scale backward")
def decomposed_hard_swish(net):
    x = net.conv(net.input(3, *net.sizes(2)), 3, 4)
    gate = net.Clip(net.Add(x, 3.0), 0.0, 6.0)
    return net.Div(net.Mul(x, gate), 6.0) if net.random() < 0.5 else net.Mul(net.Div(gate, [6.0]), x)


@exercises("folded a scale forward", "folded a scale backward")
def scales_between_layers(net):
    x = net.Tanh(net.input(4, *net.sizes(2, 4)))
    for step in net.choices(["gain", "sign", "shift", "Relu", "MaxPool", "AveragePool", "conv", "Neg"], k=6):
        if step in ("gain", "sign", "shift"):
            numbers = abs(net.noise(4, 1, 1)) + 0.1 if step == "gain" else net.noise(4, 1, 1)
            x = net.Sub(*net.sample([x, numbers], 2)) if step == "shift" else net.Mul(x, numbers)
        elif step == "conv":
            x = net.conv(x, 4, 4, (3, 3), net.choice([1, 2, 4]), pads=[1] * 4)
        else:
            x = net.node(step, x, **({"kernel_shape": [3, 3], "pads": [1] * 4} if "Pool" in step else {}))
    return net.conv(x, 4, 2)


@exercises("power as products")
def powers(net):
    exponent = net.randint(1, 8)
    return net.Pow(net.Tanh(any_rank(net)[0]), net.choice([float(exponent), [float(exponent)], np.int64(exponent)]))


def operand_for(net, shape):
    sizes = [net.choice([1, size]) for size in shape]
    if net.random() < 0.5:
        return net.input(*sizes)
    return net.noise(*sizes[net.randint(0, len(sizes)) :]) + 4


@exercises("broadcast spelled out")
def broadcasts(net):
    shape = net.sizes(net.choice([1, 2, 3, 3, 3]), 2)
    x, other = net.input(*(net.choice([1, size, size]) for size in shape)), operand_for(net, shape)
    if not isinstance(other, str) and net.random() < 0.6:
        return net.Div(x, other)
    return net.node(net.choice(["Add", "Sub", "Mul", "Max", "Min"]), *net.sample([x, other], 2))


@exercises("many inputs in pairs")
def many_inputs(net):
    x, shape = any_rank(net, 1, 3)
    terms = [x, *(operand_for(net, shape) for _ in range(net.randint(1, 4)))]
    return net.node(net.choice(["Sum", "Mean", "Max", "Min"]), *net.sample(terms, len(terms)))


@exercises("slope of rank 4")
def slopes(net):
    x, shape = any_rank(net, 1, 3)
    return net.PRelu(x, net.noise(*(net.choice([1, size]) for size in shape[net.randint(0, len(shape)) :])))


@exercises("dropped an expand")
def expanded_gates(net):
    net.batch, shape = 1, net.sizes(3, 2)
    gate, copy = net.input(shape[0], 1, 1), net.choice(["Expand", "Tile", "Resize"])
    arguments = {"Expand": [[1, *shape]], "Tile": [[1, 1, *shape[1:]]], "Resize": [None, None, [1, *shape]]}
    return net.Mul(net.input(*shape), net.node(copy, gate, *arguments[copy]))


@exercises("reduction as pools")
def reductions(net):
    shape = [net.choice([*PRIMES, 1, 2, 7, 12, 20, 33]) for _ in range(net.choice([1, 2, 3, 3, 3]))]
    x, op = net.input(*shape), net.choice(["ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "Global"])
    if op == "Global" and len(shape) > 1:
        return net.node(net.choice(["GlobalAveragePool", "GlobalMaxPool"]), net.Sub(x, 20.0))
    axes = [
        axis - net.choice([0, len(shape) + 1])
        for axis in net.sample(range(1, len(shape) + 1), net.randint(1, len(shape)))
    ]
    return net.reduce(op.replace("Global", "ReduceMean"), x, axes, net.randint(0, 1))


def pool(net, op_type, **attributes):
    rank = net.choice([1, 2, 2, 2])
    kernel = [net.choice([1, 2, 3, 5, 8, 9, 12, 13, 16, 20, 37]) for _ in range(rank)]
    strides = [net.choice([1, 1, 2, 3, size, size, 17, 18]) for size in kernel]
    dilations = [net.choice([1, 1, 1, 1, 2]) if size < 9 and net.opset >= 19 else 1 for size in kernel]
    sizes = [(k - 1) * d + 1 + net.choice([0, 1, 5, k, 2 * k + 1]) for k, d in zip(kernel, dilations, strict=True)]
    if max(dilations) > 1:
        attributes["dilations"] = dilations
    if net.random() < 0.25 and max(dilations) == 1:
        strides = list(map(min, strides, kernel))
        attributes["auto_pad"] = net.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
    else:
        attributes |= {
            "pads": [net.choice([0, k // 2, net.randrange(k)]) for k in kernel * 2],
            "ceil_mode": net.randint(0, 1)
            * all(map(int.__le__, strides, kernel)),  # else ONNX itself misjudges the shape
        }
    x = net.Sub(net.input(net.randint(1, 3), *sizes), 20.0)  # padding with zeros would show
    return net.node(op_type, x, kernel_shape=kernel, strides=strides, **attributes)


@exercises("large maximum as a chain")
def max_pools(net):
    return pool(net, "MaxPool")


@exercises("large average as a chain")
def average_pools(net):
    return pool(net, "AveragePool", count_include_pad=net.randint(0, 1))


@exercises("large maximum as a chain")
def pyramids(net):
    x = net.Sub(net.input(2, *net.sizes(2, 1, 20)), 20.0)
    pools = [net.MaxPool(x, kernel_shape=[k, k], pads=[k // 2] * 4) for k in net.sample([3, 5, 9, 13, 17], 3)]
    return net.Concat(x, *pools, axis=1)


@exercises("pad by slices")
def pads(net):
    x, shape = any_rank(net, 1, 3)
    mode = net.choice(["constant", "constant", "reflect", "edge", *["wrap"] * (net.opset >= 19)])
    room = {"constant": lambda size: net.choice([0, 1, 3, 40, -(size // 3)]), "edge": lambda _: net.randint(0, 40)}
    sides = [[0, *(net.choice([0, room.get(mode, net.randrange)(size)]) for size in shape)] for _ in range(2)]
    fill = [net.choice([0.0, 0.0, -2.5])] if mode == "constant" else []
    return net.Pad(net.Abs(x), sides[0] + sides[1], *fill, mode=mode)


@exercises("folded a pad", "folded a scale forward")
def channels_last_stems(net):
    x = net.Mul(net.input(*net.sizes(2, 3), 3), 1 / 255)
    x = net.Pad(x, [0, *net.sizes(2, 0, 2), 0] * 2) if net.random() < 0.6 else x
    return net.Relu(net.conv(net.Transpose(x, perm=[0, 3, 1, 2]), 3, 4, (3, 3), strides=[2, 2]))


@exercises("slice by whole steps")
def slices(net):
    shape = [net.choice([2, 5, 8, 40, 70]) for _ in range(net.choice([1, 2, 3, 3, 3]))]
    cuts = []
    for axis in net.sample(range(1, len(shape) + 1), net.randint(1, len(shape))):
        size, step = shape[axis - 1], net.choice([1, 2, 2, 3, 17, 20, -1, -2])
        start = net.randrange(size)
        end = (
            net.choice([2**63 - 1, net.randint(start + 1, size)])
            if step > 0
            else net.choice([-(2**63), start - size - 1])
        )
        cuts.append((start - net.choice([0, size]), end, axis - net.choice([0, len(shape) + 1]), step))
    return net.Slice(net.input(*shape), *map(list, zip(*cuts, strict=True)))


@exercises("constant gather")
def gathers(net):
    shape = [net.choice([1, 3, 8, 50]) for _ in range(net.randint(1, 3))]
    axis = net.randint(1, len(shape))
    size = shape[axis - 1]
    scattered = net.numbers.randint(-size, size, net.choice([(), (1,), (5,), (2, 3), (60,)]))
    index = net.choice([scattered, scattered, np.arange(size).repeat(3)[net.randint(0, 2) :], np.arange(0, size, 2)])
    return net.Gather(net.input(*shape), np.asarray(index, net.choice([np.int32, np.int64])), axis=axis)


@exercises("tile by concat", "expand by resize")
def repeats(net):
    shape = [net.choice([1, 1, 2, 5]) for _ in range(net.choice([1, 2, 3, 3]))]
    x = net.Abs(net.input(*shape))
    if net.random() < 0.5:
        return net.Tile(x, [1, *net.sizes(len(shape), 1, 4)])
    return net.Expand(x, [net.choice([3, 37, 64]) if size == 1 else net.choice([1, size]) for size in shape])


@exercises("concat along channels")
def concats(net):
    shape, parts = net.sizes(net.choice([1, 2, 3, 3, 3, 4])), []
    axis = net.randrange(len(shape))
    for live in net.sample([True, True, net.random() < 0.5, net.random() < 0.7], 3):
        own = [*shape[:axis], net.randint(1, 5), *shape[axis + 1 :]]
        parts.append(net.input(*own) if live else net.noise(net.batch, *own))
    return net.Concat(*parts, axis=axis + 1)


@exercises("resize by whole scales")
def resizes(net):
    shape = [net.randint(1, 3), *(net.choice([1, 2, 5, 8, 12]) for _ in range(net.choice([1, 2, 2, 2])))]
    mode = net.choice(["nearest", "linear", "linear", *["cubic"] * (len(shape) == 3)])
    grid = net.choice(["half_pixel", "half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"])
    rounding = net.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
    factors = [
        net.choice([1, 2, 3, 4, 5, 8, 10, 12, 16, 37, 40, 1.5, *[0.5, 0.25, 0.7] * (size > 3)]) for size in shape[1:]
    ]
    factors = [factors[0]] * len(factors) if net.random() < 0.5 and factors[0] >= 1 else factors
    sizes = [net.batch, shape[0], *(int(size * factor) for size, factor in zip(shape[1:], factors, strict=True))]
    arguments = net.choice([[None, sizes], [[1.0, 1.0, *factors]]])
    attributes = {"mode": mode, "coordinate_transformation_mode": grid, "nearest_mode": rounding}
    attributes |= (
        {"antialias": 1} if net.opset >= 18 and mode == "linear" and len(shape) == 3 and net.random() < 0.3 else {}
    )
    return net.Resize(net.Abs(net.input(*shape)), None, *arguments, **attributes)


@exercises("convolution within limits")
def convolutions(net):
    rank, group = net.choice([1, 2, 2]), net.choice([1, 1, 2])
    kernel = [net.choice([1, 2, 3, 3, 5, 16, 40]) for _ in range(rank)]
    dilations = [net.choice([1, 1, 2, 36]) if size < 4 else 1 for size in kernel]
    reaches = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    strides = [net.choice([1, 1, 2, 9, 11, 16]) for _ in kernel]
    padding = [
        net.choice([0, (k - 1) // 2 * d, r + 1]) for k, d, r in zip(kernel * 2, dilations * 2, reaches * 2, strict=True)
    ]
    strides = [1 if pad > reach else stride for stride, pad, reach in zip(strides, padding, reaches, strict=False)]
    sizes = [max(r - padding[i] - padding[i + rank], 1) + net.choice([0, 2, 20, 50]) for i, r in enumerate(reaches)]
    attributes = {"pads": padding, "dilations": dilations}
    if max(dilations) == 1 and net.random() < 0.3:
        attributes = {"auto_pad": net.choice(["SAME_UPPER", "SAME_LOWER"])}
        strides = list(map(min, strides, kernel))
    return net.conv(net.input(2, *sizes), 2, 4, kernel, group, strides=strides, **attributes)


@exercises("convolution within limits")
def convolutions_past_the_buffer(net):
    channels, width, dilation = net.choice([(512, 170, 1), (96, 120, 12), (8, 6000, 1), (2048, 130, 1), (24, 700, 6)])
    height, group = net.randint(2 * dilation + 1, 2 * dilation + 3), net.choice([1, 1, 2, channels])
    attributes = {
        "dilations": [dilation, 1],
        "pads": [net.randint(0, 1) for _ in range(4)],
        "strides": net.sizes(2, 1, 2),
    }
    return net.conv(
        net.input(channels, height, width), channels, max(group, 2), (3, net.choice([2, 3])), group, **attributes
    )


@exercises("deconvolution within limits")
def deconvolutions(net):
    rank, group = net.choice([1, 2, 2]), net.choice([1, 1, 2, 40])
    kernel, strides = (
        [net.choice(sizes) for _ in range(rank)] for sizes in ([1, 2, 3, 4, 4, 34 if group < 40 else 5], [1, 2, 2, 3])
    )
    dilations = [net.choice([1, 1, 2]) for _ in kernel]
    attributes = {"output_padding": [net.randrange(stride) for stride in strides]}
    if net.random() < 0.25:
        strides = list(map(min, strides, kernel))
        attributes = {"auto_pad": net.choice(["SAME_UPPER", "SAME_LOWER"])}
    else:
        attributes["pads"] = [net.randint(0, size // 2) for size in kernel * 2]
    channels, filters = group * net.randint(1, 2), net.randint(1, 2)
    weights = [net.noise(channels, filters, *kernel), *[net.noise(filters * group)] * net.randint(0, 1)]
    x = net.input(channels, *net.sizes(rank, 2, 6))
    return net.ConvTranspose(x, *weights, group=group, strides=strides, dilations=dilations, **attributes)


@exercises("brought to rank 4", "folded a rearrangement forward")
def dense_layers(net):
    shape = [net.randint(1, 6), *(net.choice([1, 3, 7, 40]) for _ in range(2))]
    x, features, out = net.Relu(net.input(*shape)), math.prod(shape), net.randint(1, 6)
    x = net.Flatten(net.Transpose(x, perm=[0, 2, 3, 1]) if net.random() < 0.4 else x)
    if net.random() < 0.5:
        x = net.Add(net.MatMul(x, net.noise(features, out)), net.noise(out))
    else:
        flipped, bias = net.randint(0, 1), net.noise(*net.choice([(), (out,), (1, out)]))
        weight = net.noise(*((out, features) if flipped else (features, out)))
        x = net.Gemm(x, weight, bias, transB=flipped, alpha=net.choice([1.0, 0.5]), beta=net.choice([1.0, 2.0]))
    return net.Gemm(net.node(net.choice(UNARY), x), net.noise(out, 3))


@exercises("brought to rank 4")
def matrix_products(net):
    x, shape = any_rank(net, 1, 4)
    if len(shape) > 1 and net.random() < 0.4:
        return net.MatMul(net.noise(*net.choice([(), (3,), (1, 3)]), shape[-2]), x)
    return net.MatMul(x, net.noise(shape[-1], *net.choice([(), (4,)])))


@exercises("wide convolution in pieces", "wide layer in pieces", "wide concat as a stack")
def wide_layers(net):
    wide, kind = net.choice([8194, 9000, 25088]), net.choice(["in", "out", "between", "between", "map"])
    if kind == "map":
        return net.conv(net.Relu(net.input(wide, 2, 3)), wide, 2, (2, 2))
    if kind == "in":
        return net.Gemm(net.input(wide), net.noise(wide, 3))
    wide = net.choice([wide, 8209]) if kind == "between" else wide
    x = net.Relu(net.Gemm(net.input(3), net.noise(3, wide), net.noise(wide)))
    return x if kind == "out" else net.Gemm(x, net.noise(wide, 2))


def shuffled(net, x, shape):
    """Shuffles x through any rank, and back to the rank of the input."""
    for _ in range(net.randint(1, 2)):
        factors = [
            each for size in shape for each in ([2, size // 2] if size % 2 == 0 and net.random() < 0.6 else [size])
        ]
        order = net.sample(range(len(factors)), len(factors))
        x = net.Transpose(net.Reshape(x, [0, *factors]), perm=[0, *(axis + 1 for axis in order)])
        shape = net.sample(shape, len(shape))
        x = net.Reshape(x, [0, *shape])
    return x, shape


@exercises("shuffles in rank 4")
def shuffles(net):
    shape = [net.choice([1, 3, 4, 6, 10, 96]) for _ in range(3)]
    return net.Tanh(shuffled(net, net.Relu(net.input(*shape)), shape)[0])


@exercises("shuffles in rank 4")
def pixel_shuffles(net):
    block, channels, sides = net.randint(2, 3), net.randint(1, 4), net.choice([net.sizes(2), [97, 101]])
    if net.random() < 0.5:
        return net.SpaceToDepth(net.input(channels, *(side * block for side in sides)), blocksize=block)
    return net.DepthToSpace(net.input(channels * block**2, *sides), blocksize=block, mode=net.choice(["DCR", "CRD"]))


@exercises("folded a rearrangement forward")
def focus_layers(net):
    x, kind = net.input(3, *(2 * side for side in net.sizes(2, 3))), net.choice(["slices", "op", "stride"])
    corners = net.sample([[0, 0], [1, 0], [0, 1], [1, 1]], 4)
    parts = [net.Slice(x, corner, [99, 99], [2, 3], [2, 2]) for corner in corners]
    x = {"slices": net.Concat(*parts, axis=1), "op": net.SpaceToDepth(x, blocksize=2), "stride": parts[0]}[kind]
    attributes = {"pads": net.sizes(4, 0, 1), "strides": net.sizes(2, 1, 2), "dilations": [1, net.randint(1, 2)]}
    return net.conv(x, 3 if kind == "stride" else 12, 5, (3, 2), **attributes)


@exercises("folded a rearrangement forward", "folded a rearrangement backward")
def channel_shuffles(net):
    groups, each, sides = net.randint(2, 3), net.randint(2, 4), net.sizes(2, 2)
    channels = groups * each

    def channelwise(x):
        for op in net.sample(["Relu", "MaxPool", "depthwise", "BatchNormalization"], net.randint(0, 2)):
            if op == "depthwise":
                x = net.conv(x, channels, channels, (3, 3), channels, pads=[1] * 4)
            elif op == "BatchNormalization":
                x = net.BatchNormalization(x, *(abs(net.noise(channels)) + 0.5 for _ in range(4)))
            else:
                x = net.node(op, x, **({"kernel_shape": [3, 3], "pads": [1] * 4} if op == "MaxPool" else {}))
        return x

    kind = net.choice(["conv before", "conv after", "between slices"])
    x = net.Concat(*(net.input(each, *sides) for _ in range(groups)), axis=1)
    x = channelwise(net.conv(x, channels, channels)) if kind == "conv before" else x
    if net.random() < 0.3:
        x = net.Gather(x, net.sample(range(channels), channels), axis=1)
    else:
        x = net.Reshape(net.Transpose(net.Reshape(x, [0, groups, each, *sides]), perm=[0, 2, 1, 3, 4]), [0, -1, *sides])
    if kind == "between slices":
        return net.Split(x, [1, channels - 1], axis=1, outputs=2)
    return net.conv(channelwise(x), channels, 3, (1, 2)) if kind == "conv after" else x


@exercises("reshape apart from slices")
def reshapes_between_slices(net):
    x = net.Concat(net.conv(net.input(3, 4, 6), 3, 2), net.input(4, 4, 6), axis=1)
    x, y = net.Split(net.Reshape(x, net.choice([[0, 12, 2, 6], [0, 12, 3, 4]])), [5, 7], axis=1, outputs=2)
    return [net.conv(x, 5, 2), y]


@exercises("folded channel moves")
def tangles_of_channels(net):
    """A random walk through moves of channels and the layers that they fold into, with earlier tensors used again."""
    sides = net.sizes(2, 2, 5)
    made = [(net.Relu(net.conv(net.Tanh(net.input(3, *sides)), 3, 12)), 12)]
    steps = ["shuffle", "shuffle", "gather", "slice", "split", "concat", "conv", "conv", "depthwise", "gate", "add"]
    for step in net.choices(steps, k=12):
        x, size = made[-1] if net.random() < 0.8 else net.choice(made)
        group = net.choice([each for each in (1, 2, 3) if size % each == 0])
        if step == "shuffle":
            x = net.Transpose(net.Reshape(x, [0, group, -1, *sides]), perm=[0, 2, 1, 3, 4])
            x = net.Reshape(x, [0, size, *sides])
        elif step == "gather":
            x, size = net.Gather(x, net.choices(range(-size, size), k=6), axis=1), 6
        elif step == "slice":
            x, size = net.Slice(x, [size // 4], [size], [1], [group]), len(range(size // 4, size, group))
        elif step == "split" and size > 1:
            rest, x = net.Split(x, [size // 2, size - size // 2], axis=1, outputs=2)
            made.append((rest, size // 2))
            size -= size // 2
        elif step == "concat":
            other, more = net.choice(made)
            x, size = net.Concat(x, other, axis=1), size + more
        elif step == "conv":
            x, size = net.Tanh(net.conv(x, size, 12, group=group)), 12
        elif step == "depthwise":
            x = net.conv(x, size, size, (3, 3), size, pads=[1] * 4)
        elif step == "gate":
            x = net.Mul(net.Mul(x, net.noise(size, 1, 1)), net.Sigmoid(net.GlobalAveragePool(x)))
        else:
            x = net.Add(x, net.choice([other for other, channels in made if channels == size]))
        made.append((x, size))
    return [net.conv(*made[-1], 2), *(x for x, _ in net.sample(made, net.randint(0, 1)))]


@exercises("merged siblings")
def sibling_convolutions(net):
    x, kernel, strides = net.input(5, *net.sizes(2, 3)), net.sizes(2, 1, 3), net.sizes(2, 1, 2)
    tails = [lambda y: y, net.Relu, net.HardSwish if net.opset > 13 else net.Tanh, lambda y: net.Mul(y, net.Sigmoid(y))]
    tails = net.sample(tails, 2)
    return [net.choice(tails)(net.conv(x, 5, net.randint(1, 6), kernel, strides=strides)) for _ in range(4)]


@exercises("dilated taps apart")
def atrous_convolutions(net):
    sides, kernel = net.sizes(2, 12, 15), net.sample([3, net.choice([1, 2, 3])], 2)
    dilations = net.sizes(2, 7, 11)
    pads = [dilations[axis] * (kernel[axis] - 1) // 2 + net.choice([0, 0, -1]) * (kernel[axis] > 1) for axis in (0, 1)]
    x = net.conv(net.Tanh(net.input(2, *sides)), 2, 256)
    return net.conv(x, 256, 96, kernel, dilations=dilations, pads=pads * 2)


@exercises("convolved before a resize")
def feature_pyramids(net):
    sides, scale = net.sizes(2, 6, 10), net.randint(2, 3)
    x = net.Resize(net.input(96, *sides), None, [1.0, 1.0, scale, scale], mode=net.choice(["nearest", "linear"]))
    parts = [x, *(net.input(8, *(side * scale for side in sides)) for _ in range(net.randint(0, 2)))]
    x = net.Concat(*net.sample(parts, len(parts)), axis=1) if len(parts) > 1 else x
    return net.conv(x, 88 + 8 * len(parts), 32)


@exercises("cast before a transpose")
def integer_images(net):
    x = net.input(*net.sizes(2, 2), 3)
    net.inputs[0].type.tensor_type.elem_type = net.choice([2, 6])
    return net.conv(net.Cast(net.Transpose(x, perm=[0, 3, 1, 2]), to=1), 3, 4)


@exercises("brought to rank 4", "shuffles in rank 4")
def networks_of_any_rank(net):
    """A random walk through views, transposes and ops, with a skip connection wherever shapes allow one."""
    x, shape = any_rank(net, 1, 3)
    earlier = {}
    for step in net.choices(
        ["turn", "turn", "view", "unary", "bias", "dense", "conv", "softmax", "mean", "join", "split"], k=9
    ):
        axis = net.randrange(len(shape))
        if step == "turn":
            order = net.sample(range(len(shape)), len(shape))
            x, shape = net.Transpose(x, perm=[0, *(each + 1 for each in order)]), [shape[each] for each in order]
        elif step == "view":
            merged = [*shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :]]
            inner = next(each for each in (3, 2, 1) if shape[axis] % each == 0)
            divided = [*shape[:axis], shape[axis] // inner, inner, *shape[axis + 1 :]]
            shape = merged if len(shape) > 3 or (net.random() < 0.5 and max(merged) < 500) else divided
            x = net.Reshape(x, [0, *shape])
        elif step == "unary":
            x = net.node(net.choice(UNARY), x)
        elif step == "bias":
            x = net.Add(x, net.noise(shape[axis], *[1] * (len(shape) - axis - 1)))
        elif step == "dense":
            x, shape = net.MatMul(x, net.noise(shape[-1], 4) / shape[-1]), [*shape[:-1], 4]
        elif step == "conv" and len(shape) in (2, 3):
            x = net.Tanh(net.conv(x, shape[0], 3, [3] * (len(shape) - 1), pads=[1, 1] * (len(shape) - 1)))
            shape = [3, *shape[1:]]
        elif step == "mean":
            keep = int(len(shape) == 1 or net.random() < 0.5)
            x, shape = net.reduce("ReduceMean", x, [axis + 1], keep), [*shape[:axis], *[1] * keep, *shape[axis + 1 :]]
        elif step == "join":
            x, shape = net.Concat(x, net.Neg(x), axis=axis + 1), [*shape[:axis], 2 * shape[axis], *shape[axis + 1 :]]
        elif step == "split" and shape[axis] % 2 == 0:
            shape = [*shape[:axis], shape[axis] // 2, *shape[axis + 1 :]]
            x = net.Max(*net.Split(x, [shape[axis]] * 2, axis=axis + 1, outputs=2))
        elif step == "softmax" and net.has_softmax:
            x = net.Softmax(x, axis=axis + 1)
        x = net.Add(x, earlier[tuple(shape)]) if tuple(shape) in earlier and net.random() < 0.4 else x
        earlier[tuple(shape)] = x
    return net.Relu(x)

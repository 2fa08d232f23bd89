"""Generators for the rules that lower volumes, and the assignments that fill them."""

import numpy as np

from tests.lowering.properties import exercises

PLANES, ASSIGNMENTS = "volume as planes", "assignments as a concat"


def _windows(net, *, dilated=True):
    """Draws a kernel, its other attributes, and an input size that holds one window or more."""
    kernel = net.choice([[3, 3, 3], [1, 3, 3], [3, 1, 1], net.sizes(3, 1, 4)])
    dilations = net.sizes(3, 1, 2) if dilated and net.random() < 0.3 else [1, 1, 1]
    pads = [net.randrange(size) for size in kernel * 2]
    sizes = [(size - 1) * gap + net.randint(1, 6) for size, gap in zip(kernel, dilations, strict=True)]
    return kernel, {"strides": net.sizes(3, 1, 2), "pads": pads} | ({"dilations": dilations} if dilated else {}), sizes


def _volume(net, channels, sizes):
    """Returns the result of a 3-D Conv that no infinity can reach."""
    return net.conv(net.Tanh(net.input(2, *sizes)), 2, channels, (3, 1, 1), pads=[1, 0, 0] * 2)


@exercises(PLANES)
def volume_convolutions(net):
    kernel, attributes, sizes = _windows(net)
    groups = net.choice([1, 1, 2, 5])
    channels, filters = (groups * net.choice([1, 3, 16]) for _ in range(2))
    x = net.Tanh(net.input(channels, *sizes)) if net.random() < 0.6 else net.input(channels, *sizes)
    if net.random() < 0.7:
        return net.conv(x, channels, filters, kernel, groups, **attributes)
    attributes["strides"] = [min(pair) for pair in zip(attributes["strides"], kernel, strict=True)]
    attributes |= {"dilations": [1, 1, 1], "pads": [side // 2 for side in attributes["pads"]], "group": groups}
    extras = [
        min(net.randrange(stride), side)
        for stride, side in zip(attributes["strides"], attributes["pads"][3:], strict=True)
    ]
    weight = net.noise(channels, filters // groups, *kernel)
    return net.ConvTranspose(x, weight, net.noise(filters), output_padding=extras, **attributes)


@exercises(PLANES)
def volume_pools(net):
    kernel, attributes, sizes = _windows(net, dilated=False)
    x, kind = _volume(net, net.randint(1, 4), sizes), net.randrange(6)
    if kind < 2:
        return net.MaxPool(x, kernel_shape=kernel, **attributes)
    if kind < 4:
        return net.AveragePool(x, kernel_shape=kernel, count_include_pad=kind % 2, **attributes)
    if kind == 4:
        return net.node(net.choice(["GlobalAveragePool", "GlobalMaxPool"]), x)
    op_type = net.choice(["ReduceMean", "ReduceSum", "ReduceMax"])
    return net.reduce(op_type, x, net.choice([[2], [2, 3, 4], [2, 4], [3, 4]]), net.randint(0, 1))


def _between(net, x, channels, sizes):
    """Adds one of the ops that stand between 3-D layers. Returns its result and its number of channels."""
    axis, other = net.randint(1, 4), _volume(net, channels, sizes)
    full, pads = [channels, *sizes], [0, 0, *net.sizes(3, 0, 1), 0, 0, *net.sizes(3, 0, 1)]
    broadcast = [net.choice([1, size]) for size in full]
    steps = [
        lambda: net.node(net.choice(["Relu", "HardSigmoid", "Sigmoid"]), x),
        lambda: net.BatchNormalization(x, *net.noise(3, channels), net.noise(channels) ** 2 + 0.5),
        lambda: net.PRelu(x, net.noise(channels, 1, 1, 1)),
        lambda: net.node(net.choice(["Add", "Max"]), x, other),
        lambda: net.Sub(net.noise(*broadcast), x),
        lambda: net.Mul(x, net.Sigmoid(_volume(net, broadcast[0], broadcast[1:]))),
        lambda: net.Concat(x, other, axis=axis),
        lambda: net.Split(net.Concat(x, other, axis=axis), [1, 2 * full[axis - 1] - 1], axis=axis, outputs=2)[1],
        lambda: net.Slice(x, [0, 1, 0], [9, 9, -1], [2, 3, 4], [2, 1, 1]),
        lambda: net.Gather(x, [1, 0, -1], axis=2),
        lambda: net.Pad(x, pads, mode=net.choice(["constant", "edge", "reflect"])),
        lambda: net.Resize(x, None, [1.0, 1, 2, 2, 2], mode=net.choice(["nearest", "linear"])),
        lambda: net.Softmax(x, axis=2) if net.has_softmax else x,
    ]
    chosen = net.randrange(len(steps))
    return steps[chosen](), {6: 2 * channels, 7: 2 * channels - 1}.get(chosen, channels) if axis == 1 else channels


@exercises(PLANES)
def ops_between_volume_layers(net):
    channels, sizes = net.choice([1, 3, 16]), net.sizes(3, 2, 5)
    x, channels = _between(net, _volume(net, channels, sizes), channels, sizes)
    return net.conv(x, channels, 2, (3, 1, 1), pads=[1, 0, 0] * 2)


def assigned(net, data, shape, region, update):
    """Adds data[region] = update, as PyTorch's TorchScript exporter writes it."""
    index = np.moveaxis(np.indices(shape), 0, -1)[region]
    return net.ScatterND(data, index, net.Reshape(update, list(index.shape[:-1])))


@exercises(PLANES, ASSIGNMENTS)
def cost_volumes(net):
    channels, depth, height = net.choice([2, 16]), net.randint(2, 4), net.randint(1, 3)
    width, kind = depth + net.randint(1, 4), net.choice(["Sub", "Mul", "Concat"])
    left, right = (net.Tanh(net.input(channels, height, width)) for _ in range(2))
    shape, stacks = [net.batch, channels * (1 + (kind == "Concat")), depth, height, width], net.random() < 0.4
    volume, planes = net.ConstantOfShape(shape), []
    for shift in range(depth):
        pair = net.Slice(left, [shift], [width], [3]), net.Slice(right, [0], [width - shift], [3])
        cost = net.Concat(*pair, axis=1) if kind == "Concat" else net.node(kind, *pair)
        if stacks:
            planes.append(net.Unsqueeze(net.Pad(cost, [0, 0, 0, shift, 0, 0, 0, 0]), [2]))
        else:
            volume = assigned(net, volume, shape, np.s_[:, :, shift : shift + 1, :, shift:], cost)
    volume = net.Concat(*planes, axis=2) if stacks else volume
    cost = net.Squeeze(net.conv(volume, shape[1], 1, (3, 3, 3), pads=[1] * 6), [1])
    return net.Softmax(cost, axis=1) if net.has_softmax else cost


@exercises(ASSIGNMENTS)
def slice_assignments(net):
    shape = [net.batch, *net.sizes(net.randint(2, 3), 2, 5)]
    x = net.Tanh(net.input(*shape[1:])) if net.random() < 0.6 else np.full(shape, net.choice([0.0, 0.5]))
    for _ in range(net.randint(1, 2)):
        starts = [net.randrange(size) for size in shape[1:]]
        spans = [slice(start, net.randint(start + 1, size)) for start, size in zip(starts, shape[1:], strict=True)]
        update = net.Tanh(net.input(*(each.stop - each.start for each in spans)))
        x = assigned(net, x, shape, (slice(None), *spans), update)
    return net.Relu(x)

"""Families of models with recurrent layers, logic and elementwise indexing."""

import numpy as np

from tests.lowering.generators import any_rank
from tests.lowering.properties import exercises

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
ORDERS = ["Greater", "Less", "GreaterOrEqual", "LessOrEqual"]


def recurrent_attributes(net, op, directions):
    attributes = {"LSTM": {"input_forget": net.choice([0, 0, 1])}, "GRU": {"linear_before_reset": net.randint(0, 1)}}
    attributes = attributes.get(op, {})
    if op != "LSTM" and net.random() < 0.3:
        attributes["clip"] = 0.7
    if op != "RNN" and net.random() < 0.3:
        names = ["HardSigmoid", net.choice(["Relu", "Tanh"]), *["ScaledTanh"] * (op == "LSTM")]
        alphas, betas = ([0.3, 1.5], [0.4, 0.6]) if op == "LSTM" else ([0.3], [0.4])
        attributes |= {
            "activations": names * directions,
            "activation_alpha": alphas * directions,
            "activation_beta": betas * directions,
        }
    return attributes


@exercises("recurrence unrolled")
def recurrent_layers(net):
    op, direction = net.choice(list(GATES)), net.choice(["forward", "reverse", "bidirectional"])
    (steps, features, hidden), directions = net.sizes(3, 1, 5), 1 + (direction == "bidirectional")
    sequences, rows, net.batch = net.randint(1, 3), GATES[op] * hidden, 1

    def optional(*shape):
        return net.choice([None, net.noise(*shape) / 2])

    def state():
        shape = (directions, sequences, hidden)
        return net.bare_input(*shape) if net.random() < 0.4 else optional(*shape)

    inputs = [
        net.bare_input(steps, sequences, features),
        net.noise(directions, rows, features) / 2,
        net.noise(directions, rows, hidden) / 2,
        optional(directions, 2 * rows),
        net.choice([None, np.full(sequences, steps, np.int32)]),
        state(),
        *([state(), optional(directions, 3 * hidden)] if op == "LSTM" else []),
    ]
    attributes = recurrent_attributes(net, op, directions)
    results = net.node(op, *inputs, outputs=2 + (op == "LSTM"), hidden_size=hidden, direction=direction, **attributes)
    return net.sample(results, net.randint(1, len(results)))


@exercises("recurrence unrolled")
def recurrent_layers_in_a_batch(net):
    """As PyTorch exports batch_first: the features come from a Conv, and go on to a dense layer."""
    op, (steps, hidden) = net.choice(list(GATES)), net.sizes(2, 2, 5)
    x = net.Transpose(net.conv(net.input(3, steps), 3, 4, (1,)), perm=[2, 0, 1])
    weights = (net.noise(2, GATES[op] * hidden, columns) / 2 for columns in (4, hidden))
    y = net.node(op, x, *weights, hidden_size=hidden, direction="bidirectional")
    y = net.Reshape(net.Transpose(y, perm=[2, 0, 1, 3]), [net.batch, steps, 2 * hidden])
    return net.MatMul(y, net.noise(2 * hidden, 3))


def pixels(net, shape):
    """Returns floats that are proven finite, as they come from integers."""
    return net.Cast(net.input(*shape, kind=np.int8), to=1)


@exercises("logic as arithmetic", "mask carried as floats")
def logic(net):
    shape = net.sizes(net.randint(1, 3), 2)
    mask = net.input(*shape, kind=bool)
    for op in net.choices(["Not", "And", "Or", "Xor"], k=3):
        other = net.input(*shape, kind=bool) if net.random() < 0.7 else net.noise(shape[-1]) > 0
        mask = net.Not(mask) if op == "Not" else net.node(op, mask, other)
    return mask if net.random() < 0.3 else net.Mul(net.Cast(mask, to=1), net.input(*shape))


@exercises("comparison as a step", "choice as products")
def comparisons(net):
    shape, kind = net.sizes(net.randint(1, 3), 2), net.choice(["integers", "whole", "fractions"])
    if kind == "integers":
        sides = [net.input(*shape, kind=np.int64), np.int64(net.randint(-1, 1))]
    else:
        sides = [pixels(net, shape), net.choice([pixels(net, shape), 0.0, 1.0])]
        sides[0] = net.Mul(sides[0], 0.25) if kind == "fractions" else sides[0]
    mask = net.node(net.choice(["Equal", *ORDERS]), *net.sample(sides, 2))
    branches = [pixels(net, shape), net.choice([0.0, -7.5, net.noise(shape[-1])])]
    return mask if net.random() < 0.3 else net.Where(mask, *net.sample(branches, 2))


@exercises("integers as a mask")
def attention_masks(net):
    length = net.randint(2, 9)
    mask = net.Unsqueeze(net.input(length, kind=np.int64), [1, 2])
    mask = net.Expand(net.Cast(mask, to=9), [net.batch, 1, length, length])
    return net.Add(net.input(2, length, length), net.Where(mask, 0.0, -1000.0))


@exercises("choice as an activation")
def decomposed_activations(net):
    x, bound = any_rank(net)[0], net.choice([0.0, 0.0, 0.5])
    other = net.Mul(x, 0.1) if not bound and net.random() < 0.5 else bound
    op, flipped = net.choice(ORDERS), net.random() < 0.5
    mask = net.node(op, *[x, bound][:: -1 if flipped else 1])
    if isinstance(other, str):
        return net.Where(mask, *[x, other][:: 1 if ("Greater" in op) != flipped else -1])
    return net.Where(mask, other, x)  # a NaN fails the test, and so stays


@exercises("constant choice as slices")
def constant_choices(net):
    shape = net.sizes(net.randint(1, 3), 2)
    axis = net.randrange(len(shape))
    return net.Where(net.noise(shape[axis], *[1] * (len(shape) - 1 - axis)) > 0, net.input(*shape), net.input(*shape))


def element_indices(net, shape, axis, *, unique):
    """Returns indices that are the same for each sample, and for each place along some other axes."""
    sizes = [net.choice([size, size, net.randint(1, size)]) for size in shape]
    sizes[axis] = net.randint(1, shape[axis] + 2 * (not unique))
    own = [size if a == axis or net.random() < 0.6 else 1 for a, size in enumerate(sizes)]
    if unique:
        ranks = net.noise(*own[:axis], shape[axis], *own[axis + 1 :]).argsort(axis).take(range(sizes[axis]), axis)
    else:
        ranks = net.numbers.randint(0, shape[axis], own)
    return np.broadcast_to(ranks - net.choice([0, shape[axis]]), (net.batch, *sizes))


@exercises("constant gather of elements")
def gathers_of_elements(net):
    x, shape = any_rank(net, 1, 3)
    axis = net.randrange(len(shape))
    index = element_indices(net, shape, axis, unique=False)
    return net.GatherElements(x, index, axis=net.choice([axis + 1, axis - len(shape)]))


@exercises("constant scatter of elements")
def scatters_of_elements(net):
    net.opset = max(net.opset, 18)
    shape, reduction = net.sizes(net.randint(1, 3), 1, 5), net.choice(["none", "none", "add", "mul", "max", "min"])
    axis = net.randrange(len(shape))
    index = element_indices(net, shape, axis, unique=reduction == "none")
    return net.ScatterElements(
        net.input(*shape), index, net.input(*index.shape[1:]), axis=axis + 1, reduction=reduction
    )


@exercises("running sum by doubling")
def running_sums(net):
    shape = net.sizes(net.randint(1, 3), 2)
    x, axis = net.choice([net.input(*shape), pixels(net, shape)]), np.int64(net.randint(1, len(shape)))
    return net.CumSum(x, axis, exclusive=net.randint(0, 1), reverse=net.randint(0, 1))

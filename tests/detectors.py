"""Small detectors with the heads that exporters write."""

import numpy as np

from tests.models import f32, i64, noise, parse

BINS, CLASSES = 4, 3
DFL = """
    d1 = Reshape(box, bins)  d2 = Transpose <perm=[0,2,1,3]> (d1)  d3 = Softmax <axis=1> (d2)  d4 = Conv(d3, steps)
    d5 = Reshape(d4, sides)  lt, rb = Split <axis=1> (d5)  p1 = Sub(anchors, lt)  p2 = Add(anchors, rb)
    sum = Add(p1, p2)  xy = Div(sum, two)  wh = Sub(p2, p1)  xywh = Concat <axis=1> (xy, wh)
    boxes = Mul(xywh, strides)  scores = Sigmoid(cls)"""
TAILS = {
    "detect": f"{DFL}  y = Concat <axis=1> (boxes, scores)",
    "segment": f"{DFL}  y = Concat <axis=1> (boxes, scores, more)",
    "pose": f"""{DFL}
        k1 = Reshape(more, points)  at, seen = Split <axis=2> (k1, two_and_one)  k2 = Mul(at, two)
        k3 = Add(k2, anchors)  k4 = Mul(k3, strides)  k5 = Sigmoid(seen)  k6 = Concat <axis=2> (k4, k5)
        k7 = Reshape(k6, six)  y = Concat <axis=1> (boxes, scores, k7)""",
    "oriented": f"""{DFL}
        a1 = Gather <axis=1> (more, first)  a2 = Sigmoid(a1)  a3 = Mul(a2, two)  a4 = Cos(a3)  turned = Mul(boxes, a4)
        y = Concat <axis=1> (turned, scores, a3)""",
}


def detector(tail="detect", size=96, batch=1, **more):
    """Three scales, with strides of 1, 2 and 4. At the default size, their anchors are more than the DLA allows."""
    sides, channels = [size, size // 2, size // 4], 4 * BINS + CLASSES + 6
    stem = "r0 = Conv <pads=[1,1,1,1]> (x, stem)" + "".join(
        f" r{i} = MaxPool <kernel_shape=[2,2], strides=[2,2]> (r{i - 1})" for i in (1, 2)
    )
    maps = "".join(f" c{i} = Conv(r{i}, w{i})  f{i} = Reshape(c{i}, flat)" for i in range(3))
    joined = "all = Concat <axis=2> (f0, f1, f2)  box, cls, more = Split <axis=1> (all, fields)"
    grids = [np.indices((side, side))[::-1].reshape(2, -1) + 0.5 for side in sides]
    constants = {
        "stem": noise(8, 3, 3, 3) / 4,
        **{f"w{i}": noise(channels, 8, 1, 1, seed=i) / 2 for i in range(3)},
        "flat": i64([batch, channels, -1]),
        "fields": i64([4 * BINS, CLASSES, 6]),
        "bins": i64([batch, 4, BINS, -1]),
        "sides": i64([batch, 4, -1]),
        "points": i64([batch, 2, 3, -1]),
        "six": i64([batch, 6, -1]),
        "two_and_one": i64([2, 1]),
        "first": i64([0]),
        "steps": f32(np.arange(BINS).reshape(1, BINS, 1, 1)),
        "two": f32(2),
        "anchors": f32(np.concatenate(grids, 1)[None]),
        "strides": f32(np.repeat([1, 2, 4], np.square(sides))[None]),
    } | more
    body = f"{stem} {maps} {joined} {TAILS.get(tail, tail)}"
    used = {name: array for name, array in constants.items() if name in body}
    return parse(f"(float[{batch},3,{size},{size}] x) => (float[?,?,?] y) {{ {body} }}", **used)

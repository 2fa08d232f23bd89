"""Makes a model of one layer from its op type and its traits, and varies those traits one at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from surgery.deploy.board.pieces import Piece
from surgery.deploy.board.sketches import Sketch
from surgery.dla.entries import Traits
from surgery.dla.target import Target
from surgery.dla.traits import BINARY, CONTEXT, traits_of
from surgery.graph.nodes import connected
from surgery.graph.rewrite import MatchFailure, known, need
from surgery.graph.shapes import InvalidNodeError, sizes_of, static_shape
from surgery.inference.packing import padded

_Given = Mapping[str, Any]
_Maker = Callable[[Sketch, str, ir.Value, _Given], ir.Value]
_MAKERS: dict[str, _Maker] = {}
_SMALL = 16  # channels, rows and columns
_USUAL: _Given = {
    "batch": 1, "channels": _SMALL, "height": _SMALL, "width": _SMALL, "window": 3, "square": 1, "stride": 1,
    "padding": 0, "dilation": 1, "groups": 1, "ceil_mode": 0, "count_include_pad": 0, "mode": "nearest", "scale": 2,
    "low": 0, "high": 6, "operand": "tensor", "broadcast": "none", "pieces": 2, "rank": 4, "int64": False,
}  # fmt: skip
_OTHERS: Mapping[str, tuple[Any, ...]] = {  # the values that a variation gives to a trait
    "window": (1, 2, 3, 4, 5, 6, 7, 8), "square": (0, 1), "stride": (1, 2, 3, 4), "padding": (0, 1, 2),
    "dilation": (1, 2, 4), "ceil_mode": (0, 1), "count_include_pad": (0, 1), "mode": ("nearest", "linear"),
    "scale": (2, 3, 4, 8), "high": (1, 6, 127), "operand": ("constant", "same", "tensor"),
    "broadcast": ("none", "channels", "scalar"), "pieces": (2, 3, 4, 5, 8),
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Specimen:
    """A layer in a model of its own."""

    piece: Piece
    node: ir.Node
    traits: Traits  # those that it really has


def specimen(op_type: str, traits: _Given, target: Target, *, in_int8: bool = False) -> Specimen | None:
    """Returns None if there is no valid layer like that. The traits that are not given have their usual values."""
    given, sketch = {**_USUAL, **traits}, Sketch(target)
    given["channels"] = padded(given["channels"], given["groups"])
    with contextlib.suppress(MatchFailure, InvalidNodeError):
        need(given["rank"] == 4, "only layers of rank 4 are made")
        x = sketch.input(*(given[key] for key in ("batch", "channels", "height", "width")))
        y = _MAKERS.get(op_type, _unary)(sketch, op_type, x, given)
        if given.get("before") == "Concat":
            sketch.add("Concat", y, sketch.add("Relu", sketch.input(*sizes_of(y))), axis=1)
        node = known(y.producer(), "")
        need(all(min(static_shape(value) or (1,)) > 0 for value in connected(node)) and static_shape(y), "it is empty")
        piece = sketch.piece(in_int8=in_int8)
        return Specimen(piece, node, traits_of(node))
    return None


def variations(op_type: str, traits: Traits) -> Iterator[_Given]:
    """Yields the traits themselves, then with smaller sizes, and then small ones with each other trait changed."""
    own: dict[str, Any] = {key: value for key, value in traits.items() if key not in CONTEXT}
    if "channels" not in own:
        return
    is_depthwise = own.get("groups", 1) == own["channels"] > 1

    def with_channels(channels: int, filters: int) -> dict[str, int]:
        groups = {"groups": channels if is_depthwise else min(own["groups"], channels)} if "groups" in own else {}
        return {"channels": channels, "filters": channels if is_depthwise else filters, **groups}

    side = max(_SMALL, (own.get("window", 1) - 1) * own.get("dilation", 1) + 1 + own.get("stride", 1))
    narrow, low = with_channels(_SMALL, _SMALL), {"height": side, "width": side}
    halved = {key: -(-own[key] // 2) for key in ("channels", "filters", "height", "width")}
    yield own
    yield (small := own | narrow | low | {"batch": 1})
    yield from (
        own | each for each in (narrow, low, {"batch": 1}, {"height": halved["height"]}, {"width": halved["width"]})
    )
    yield own | with_channels(halved["channels"], own["filters"])
    yield own | with_channels(own["channels"], halved["filters"])
    others = dict(
        _OTHERS, groups=(1, 2, _SMALL), axes=("NHWC", "NCWH", "NWHC") if op_type == "Transpose" else tuple("CHW")
    )
    for key in (key for key in others if key in own):
        less = (own[key] - 1,) if key in ("window", "stride", "scale", "pieces") and own[key] > 2 else ()
        for value in (*others[key], *less):
            changed = small | {key: value}
            changed |= {"padding": min(own["padding"], value // 2)} if key == "window" and "padding" in own else {}
            yield {name: each for name, each in changed.items() if (key, name) != ("mode", "grid")}


def _maker(*op_types: str) -> Callable[[_Maker], _Maker]:
    def register(maker: _Maker) -> _Maker:
        _MAKERS.update(dict.fromkeys(op_types, maker))
        return maker

    return register


def _unary(s: Sketch, op_type: str, x: ir.Value, _: _Given) -> ir.Value:
    return s.add(op_type, s.add("Sigmoid", x) if op_type in ("Sqrt", "Log", "Reciprocal") else x)


def _axes(given: _Given, usual: str) -> list[int]:
    letters = given.get("axes") or usual
    need(set(letters) <= set("NCHW"), "those are not axes")
    return ["NCHW".index(letter) for letter in letters]


def _window(given: _Given) -> dict[str, list[int]]:
    rows, padding = given["window"] if given["square"] else 1, given["padding"]
    need(padding <= (given["window"] - 1) * given["dilation"], "a window would see only padding")
    window = {"kernel_shape": [rows, given["window"]], "strides": [given["stride"]] * 2}
    return (
        window
        | {"pads": [padding * (rows > 1), padding] * 2}
        | ({"dilations": [given["dilation"]] * 2} if given["dilation"] > 1 else {})
    )


@_maker("Conv", "ConvTranspose")
def _conv(s: Sketch, op_type: str, x: ir.Value, given: _Given) -> ir.Value:
    window, groups, channels = _window(given), given["groups"], given["channels"]
    filters = padded(given.get("filters", channels), groups)
    shape = (filters, channels // groups) if op_type == "Conv" else (channels, filters // groups)
    return s.add(op_type, x, s.weights(*shape, *window["kernel_shape"]), s.positive(filters), group=groups, **window)


@_maker("MaxPool", "AveragePool")
def _pool(s: Sketch, op_type: str, x: ir.Value, given: _Given) -> ir.Value:
    counted = {"count_include_pad": given["count_include_pad"]} if op_type == "AveragePool" else {}
    return s.add(op_type, x, ceil_mode=given["ceil_mode"], **counted, **_window(given))


@_maker("Resize")
def _resize(s: Sketch, _: str, x: ir.Value, given: _Given) -> ir.Value:
    grid = given.get("grid", "asymmetric" if given["mode"] == "nearest" else "half_pixel")
    rounding = {"nearest_mode": "floor"} if grid == "asymmetric" else {}
    scales = np.array([1, 1, given["scale"], given["scale"]], np.float32)
    return s.add("Resize", x, None, scales, mode=given["mode"], coordinate_transformation_mode=grid, **rounding)


@_maker(*BINARY, "MatMul")
def _binary(s: Sketch, op_type: str, x: ir.Value, given: _Given) -> ir.Value:
    batch, channels, height, width = sizes_of(x)
    shapes = {"channels": (channels, 1, 1), "scalar": (1, 1, 1), "plane": (1, height, width)}
    shape = (
        (channels, width, width) if op_type == "MatMul" else shapes.get(given["broadcast"], (channels, height, width))
    )
    if given["operand"] == "constant":
        return s.add(op_type, x, s.floats(np.full((1, *shape), 2)) if op_type == "Pow" else s.positive(1, *shape))
    other = x if given["operand"] == "same" else s.input(batch, *shape)
    return s.add(op_type, x, s.add("Sigmoid", other) if op_type == "Div" else other)


@_maker("Clip")
def _clip(s: Sketch, _: str, x: ir.Value, given: _Given) -> ir.Value:
    need(max(-given["low"], given["high"]) <= np.finfo(np.float16).max, "it lacks a bound")
    return s.add("Clip", x, s.floats(given["low"]), s.floats(given["high"]))


@_maker("BatchNormalization", "InstanceNormalization", "PRelu")
def _per_channel(s: Sketch, op_type: str, x: ir.Value, given: _Given) -> ir.Value:
    if op_type == "PRelu":
        return s.add(op_type, x, s.positive(1, given["channels"], 1, 1))
    return s.add(
        op_type, x, *(s.positive(given["channels"]) for _ in range(4 if op_type == "BatchNormalization" else 2))
    )


@_maker("Softmax", "LayerNormalization")
def _along_an_axis(s: Sketch, op_type: str, x: ir.Value, given: _Given) -> ir.Value:
    axis = _axes(given, "C" if op_type == "Softmax" else "W")[0]
    return s.add(op_type, x, *([] if op_type == "Softmax" else [s.positive(*sizes_of(x)[axis:])]), axis=axis)


@_maker("ReduceMax", "ReduceMin", "ReduceMean", "ReduceSum")
def _reduction(s: Sketch, op_type: str, x: ir.Value, given: _Given) -> ir.Value:
    axes = _axes(given, "HW")
    is_an_input = s.opset >= 18 or op_type == "ReduceSum"
    return s.add(op_type, x, np.array(axes, np.int64)) if is_an_input else s.add(op_type, x, axes=axes)


@_maker("LRN")
def _lrn(s: Sketch, _: str, x: ir.Value, given: _Given) -> ir.Value:
    need(given["window"] % 2, "ONNX Runtime has only odd windows")
    return s.add("LRN", x, size=given["window"], alpha=0.5)


@_maker("Concat")
def _concat(s: Sketch, _: str, x: ir.Value, given: _Given) -> ir.Value:
    others = (s.input(*sizes_of(x)) for _ in range(given["pieces"] - 1))
    return s.add("Concat", x, *others, axis=_axes(given, "C")[0])


@_maker("Split")
def _split(s: Sketch, _: str, x: ir.Value, given: _Given) -> ir.Value:
    axis = _axes(given, "C")[0]
    sizes = np.array([len(each) for each in np.array_split(np.arange(sizes_of(x)[axis]), given["pieces"])], np.int64)
    return s.several("Split", len(sizes), x, sizes, axis=axis)[0]


@_maker("Slice")
def _slice(s: Sketch, _: str, x: ir.Value, given: _Given) -> ir.Value:
    cuts = [(sizes_of(x)[axis] // 2, sizes_of(x)[axis], axis, given["stride"]) for axis in _axes(given, "C")]
    return s.add("Slice", x, *np.array(cuts, np.int64 if given["int64"] else np.int32).T.copy())


@_maker("Transpose")
def _transpose(s: Sketch, _: str, x: ir.Value, given: _Given) -> ir.Value:
    return s.add("Transpose", x, perm=_axes(given, "NHWC"))


@_maker("Reshape")
def _reshape(s: Sketch, _: str, x: ir.Value, given: _Given) -> ir.Value:
    batch, channels, height, width = sizes_of(x)
    filters, size = given.get("filters", channels * 2), channels * height * width
    filters = filters if size % filters == 0 else channels
    rows = next(
        each
        for each in range(height, 0, -1)
        if size // filters % each == 0 and (filters != channels or each < height or each == 1)
    )
    return s.add("Reshape", x, np.array([batch, filters, rows, size // filters // rows], np.int64))


@_maker("Pad")
def _pad(s: Sketch, _: str, x: ir.Value, __: _Given) -> ir.Value:
    return s.add("Pad", x, np.array([0, 0, 1, 1] * 2, np.int64))

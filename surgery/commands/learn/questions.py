"""The layers that `probe` tries on a board. Those about which the documents are silent or disagree come first."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from surgery.dla.support import cbuf_banks
from surgery.dla.target import Dla


@dataclass(frozen=True)
class Question:
    op: str
    traits: Mapping[str, Any] = field(default_factory=dict)
    needs: tuple[str, int | bool] | None = None  # a key of `dla`, and the value that the layer needs
    strict: bool = False  # it is asked with no GPU fallback
    in_int8: bool = False

    def __str__(self) -> str:
        conditions = [f"{key} {value}" for key, value in self.traits.items()]
        conditions += ["no GPU fallback"] * self.strict + ["in INT8"] * self.in_int8
        return self.op + f" ({', '.join(conditions)})" * bool(conditions)


def _ask(op: str, needs: tuple[str, int | bool] | None = None, **traits: Any) -> Question:
    return Question(op, traits, needs)


def _unconfirmed(dla: Dla) -> Iterator[Question]:
    yield from (_ask("Clip", low=low, high=high) for low, high in ((-1, 1), (0, 255), (0, 0.5)))
    yield from (_ask("ConvTranspose", window=window, stride=2) for window in (2, 3, 4))
    yield _ask("ConvTranspose", window=4, stride=2, padding=1)
    yield from (_ask(op, operand="same") for op in ("Mul", "Add"))
    yield from (_ask(op, ceil_mode=1, stride=2) for op in ("MaxPool", "AveragePool"))
    yield _ask("AveragePool", ("exclusive_average", True), padding=1)
    yield _ask("Reshape", ("shuffle_beside_slice", True), before="Concat")
    yield from (_ask("Reshape"), _ask("Transpose"), _ask("Slice"), _ask("Slice", axes="W"), _ask("Split"))
    yield from (_ask("Mul", broadcast=kind) for kind in ("channels", "scalar", "plane"))
    yield from (_ask("Div"), _ask("Div", operand="constant", broadcast="scalar"))
    yield _ask("Pow", operand="constant", broadcast="scalar")
    yield _ask("Softmax", ("softmax", True))
    yield _ask("ReduceMax", ("reduce_max", True))
    yield from map(_ask, ("MatMul", "LayerNormalization", "GlobalAveragePool", "ReduceMean", "Gelu", "HardSwish"))
    for banks in (dla.cbuf_banks - 1, dla.cbuf_banks):
        widths = [width for width in range(4, 1024, 4) if cbuf_banks(512, width, (512, 3, 3), 3) == banks]
        needs = ("cbuf_banks", banks + 1) if banks == dla.cbuf_banks else None
        for width in widths[-1:]:
            sizes = {"channels": 512, "height": 4, "width": width, "padding": 1}
            yield from (_ask("Conv", needs, filters=16, **sizes), _ask("Conv", needs, groups=512, **sizes))
    for op, broadcast in (("Add", "none"), ("Mul", "scalar")):
        yield Question(op, {"operand": "constant", "broadcast": broadcast}, strict=True)
    yield Question("Slice", strict=True)


def _usual(dla: Dla) -> Iterator[Question]:
    yield from (_ask("Conv", window=1), _ask("Conv", window=7, stride=2, padding=3, channels=3, filters=16))
    yield from (
        _ask("Conv", dilation=2, padding=2),
        _ask("Conv", window=7, square=0, padding=3),
        _ask("Conv", groups=2),
    )
    yield from (_ask("Conv", groups=16, padding=1), _ask("Conv", groups=16, window=5, stride=2, padding=2))
    yield _ask("Conv", window=1, channels=1024, height=2, width=2)
    for op in ("MaxPool", "AveragePool"):
        yield from (_ask(op, window=2, stride=2), _ask(op, window=dla.max_pool_window))
    yield from (_ask("MaxPool", stride=2, padding=1), _ask("AveragePool", padding=1, count_include_pad=1))
    yield from map(_ask, ("Sigmoid", "Tanh", "Clip", "PRelu", "BatchNormalization", "Add", "Sub", "Mul", "Max", "Min"))
    yield from (_ask("Add", operand="constant"), _ask("Concat"), _ask("Concat", pieces=5, channels=24))
    yield from (_ask("Resize"), _ask("Resize", scale=8), _ask("Resize", mode="linear"))


def _limits(dla: Dla) -> Iterator[Question]:
    """Asks for each limit and for one more. A yes to that raises the limit by one, as nothing beyond it was tried."""
    sizes = {"height": 40, "width": 40}
    for op, key, trait, more in (
        ("Conv", "max_kernel", "window", sizes),
        ("Conv", "max_conv_stride", "stride", {}),
        ("MaxPool", "max_pool_window", "window", {}),
        ("AveragePool", "max_pool_window", "window", {}),
        ("MaxPool", "max_pool_stride", "stride", sizes),
        ("AveragePool", "max_pool_stride", "stride", sizes),
        ("Resize", "max_nearest_scale", "scale", {"height": 2, "width": 2}),
        ("Resize", "max_linear_scale", "scale", {"mode": "linear"}),
        ("Relu", "max_dim", "channels", {"height": 1, "width": 1}),
        ("Relu", "max_dim", "width", {"channels": 1, "height": 1}),
    ):
        limit = getattr(dla, key)
        yield Question(op, {trait: limit, **more})
        yield Question(op, {trait: limit + 1, **more}, (key, limit + 1))


def _rarer(dla: Dla) -> Iterator[Question]:
    functions = "Elu Selu Softplus HardSigmoid Mish Erf Exp Log Sqrt Reciprocal Neg Sin Cos Floor Ceil Round Sign"
    yield from map(_ask, (*functions.split(), "LRN", "Pad", "InstanceNormalization", "ReduceSum", "ReduceMin"))
    yield _ask("GlobalMaxPool", ("reduce_max", True))
    yield from (_ask("Softmax", ("softmax", True), axes=axis) for axis in "HW")
    yield from (
        _ask("Concat", axes="H"),
        _ask("Concat", axes="W"),
        _ask("Split", axes="W"),
        _ask("Slice", stride=2, axes="W"),
    )
    yield from (_ask("Transpose", axes="NCWH"), _ask("Transpose", axes="NHCW"), _ask("MatMul", operand="constant"))
    yield from (
        _ask("ConvTranspose", window=2, stride=2, groups=16),
        _ask("Conv", batch=2),
    )
    yield _ask("Resize", mode="linear", grid="align_corners")
    for op, broadcast in (("Add", "channels"), ("Mul", "none"), ("Max", "scalar")):
        yield Question(op, {"operand": "constant", "broadcast": broadcast}, strict=True)
    yield from (Question("Split", strict=True), Question("PRelu", strict=True))
    yield Question("Slice", {"int64": True}, ("int64_slices", True), strict=True)
    for op in ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "Add", "Mul", "Concat", "Resize") * dla.int8:
        yield Question(op, in_int8=True)
    yield from [Question("Conv", {"groups": 16, "padding": 1}, in_int8=True)] * dla.int8


def questions_for(dla: Dla, *, full: bool) -> list[Question]:
    return [question for ask in (_unconfirmed, _usual, *[_limits, _rarer] * full) for question in ask(dla)]

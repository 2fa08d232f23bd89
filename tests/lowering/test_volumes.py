"""The forms that volumes and assignments are lowered to, and what is declined."""

import numpy as np
import onnx_ir as ir
import pytest

from surgery.graph.constraints import KEEP_FP16
from surgery.reasons import as_reason
from tests.lowering.properties import lowered
from tests.models import f32, feeds_for, forced, i64, noise, ops, parse, run, transform, weights

LOWER = "lower-for-dla"
SAME = "pads=[1,1,1,1,1,1]"


def model_of(body, shape="1,2,4,4,4", more="", **constants):
    model = parse(f"(float[{shape}] x{more}) => (float y) {{ {body} }}", opset=19, ir_version=9, **constants)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def whole(model):
    """Returns the lowered model, which must equal the original and be one DLA subgraph."""
    done = lowered(model)
    result = ir.to_proto(done.model)
    for want, got in zip(run(model, feeds_for(model)), run(result, feeds_for(model)), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=2e-5 * np.abs(want).max())
    assert not done.placement.on("gpu")
    assert done.placement.segments == 1
    return result


def hourglass(batch=1):
    """Its input has the depth before the channels, as a stack of feature maps has."""
    return model_of(
        f"""t = Transpose <perm=[0,2,1,3,4]> (x)  a = Conv <{SAME}> (t, u)  r = Relu(a)
        b = Conv <{SAME}, strides=[2,2,2]> (r, v)  s = Relu(b)
        c = ConvTranspose <{SAME}, strides=[2,2,2], output_padding=[1,1,1]> (s, w)  j = Add(c, r)
        d = Conv <{SAME}> (j, k)  y = Squeeze(d, one)""",
        f"{batch},6,16,32,32",
        **{name: noise(16, 16, 3, 3, 3, seed=seed) / 20 for seed, name in enumerate("uvw")},
        k=noise(1, 16, 3, 3, 3), one=i64([1]),
    )  # fmt: skip


def test_an_hourglass_needs_no_transpose_and_keeps_its_batch():
    result = whole(hourglass(batch=2))
    assert "Transpose" not in ops(result)
    assert {
        value.type.tensor_type.shape.dim[0].dim_value
        for value in result.graph.value_info
        if value.name not in weights(result)
    } == {2}


def test_full_planes_share_one_kernel_and_a_single_filter_gets_a_band():
    made = {name: array.shape for name, array in weights(whole(hourglass())).items()}
    first = sorted(shape for name, shape in made.items() if name.startswith("u."))
    assert first == [(16, 32, 3, 3), (16, 32, 3, 3), (16, 48, 3, 3)]
    assert [shape for name, shape in made.items() if name.startswith("k.")] == [(6, 96, 3, 3)]


def test_an_infinity_stays_within_its_window():
    model = model_of(f"a = Conv <{SAME}> (x, k)  y = Tanh(a)", "1,1,8,4,4", k=noise(1, 1, 3, 3, 3))
    feeds = feeds_for(model)
    feeds["x"][0, 0, 0, 0, 0] = np.inf
    np.testing.assert_allclose(run(whole(model), feeds)[0], run(model, feeds)[0], atol=1e-5, equal_nan=False)


def test_planes_that_do_not_fit_one_tensor_stay_apart():
    body = f"a = Conv(x, u)  r = Relu(a)  p = MaxPool <kernel_shape=[3,1,1]> (r)  b = Conv <{SAME}> (p, v)  y = Relu(b)"
    whole(model_of(body, "1,1,12,2,2", u=noise(1024, 1, 1, 1, 1), v=noise(1, 1024, 3, 3, 3)))


def test_a_constraint_does_not_spread_to_later_layers():
    def constrain(model):
        KEEP_FP16.set(model.graph.node("r"), as_reason("it was asked for"))

    done = lowered(hourglass(), passes=[constrain, LOWER])
    assert {node.op_type for node in done.model.graph if KEEP_FP16.get(node)} & {"Relu", "Conv"} == {"Relu"}


def test_a_volume_stays_as_it_is_if_the_gpu_is_faster():
    assert ops(transform(hourglass(), LOWER, goal="fastest")[0]) == ops(hourglass())


def test_transposed_assignments_become_one_stack():
    """PyTorch's dynamo exporter selects a plane, assigns along its first axis between Transposes, and puts it back."""
    steps = [
        f"""s{d} = Slice(x, at{d}, end, three)  g{d} = Gather <axis=2> (v{d - 1}, d{d})
        u{d} = Transpose <perm=[3,1,2,0]> (s{d})  t{d} = Transpose <perm=[3,1,2,0]> (g{d})
        n{d} = ScatterND(t{d}, rows{d}, u{d})  p{d} = Transpose <perm=[3,1,2,0]> (n{d})  q{d} = Unsqueeze(p{d}, two)
        i{d} = Expand(d{d}, plane)  v{d} = ScatterElements <axis=2> (v{d - 1}, i{d}, q{d})"""
        for d in (1, 2)
    ]
    numbers = {f"at{d}": i64([d]) for d in (1, 2)} | {f"d{d}": i64(d) for d in (1, 2)}
    model = model_of(
        f"v0 = ConstantOfShape(full) {' '.join(steps)} y = Conv(v2, k)", "2,4,3,5",
        **numbers, **{f"rows{d}": np.arange(d, 5)[:, None] for d in (1, 2)}, end=i64([5]), two=i64([2]), three=i64([3]),
        full=i64([2, 4, 3, 3, 5]), plane=i64([2, 4, 1, 3, 5]), k=noise(1, 4, 3, 1, 1),
    )  # fmt: skip
    result, report = forced(model, LOWER)
    assert report.changes["assignments as a concat"] == 1
    assert not {"ScatterND", "ScatterElements", "ConstantOfShape", "Expand"} & set(ops(result))
    whole(model)


def test_a_long_shift_needs_no_transpose():
    body = "a = Tanh(x)  y = Pad(a, k)"
    assert ops(whole(model_of(body, "1,32,16,24", k=i64([0, 0, 0, 40, 0, 0, 0, 0])))) == ["Tanh", "Conv", "Conv"]


def after_a_conv(body, shape="1,2,4,4,4", **constants):
    return model_of(f"c = Conv(x, unit) {body}", shape, unit=noise(2, 2, 1, 1, 1), **constants)


def assigning(index, data="x", updates="u", **constants):
    shape = np.shape(index)[:-1] + (1, 40, 2, 2)[np.shape(index)[-1] :]
    more = f", float[{','.join(map(str, shape))}] u"
    return model_of(f"y = ScatterND({data}, i, {updates})", "1,40,2,2", more, i=i64(index), **constants)


KERNEL = noise(2, 2, 1, 1, 1)
DECLINED = [
    ("weights are not constant", model_of("y = Conv(x, x)")),
    ("sees only padding", model_of("y = Conv <pads=[9,0,0,0,0,0], strides=[20,1,1]> (x, k)", k=KERNEL)),
    ("sees only padding", model_of("y = MaxPool <kernel_shape=[2,1,1], pads=[2,0,0,0,0,0]> (x)")),
    ("disagree on its auto_pad", model_of('y = Conv <strides=[4,1,1], auto_pad="SAME_UPPER"> (x, k)', k=KERNEL)),
    ("disagree on its padding", model_of("y = ConvTranspose <output_shape=[9,4,4]> (x, k)", k=KERNEL)),
    ("depth is over the limit", model_of("y = Conv(x, k)", "1,2,9000,1,1", k=KERNEL)),
    ("the limit is 512", model_of("y = MaxPool <kernel_shape=[600,1,1]> (x)", "1,2,600,1,1")),
    ("indices are used", model_of("m, i = MaxPool <kernel_shape=[2,2,2]> (x) y = Cast <to=1> (i)")),
    (
        "what its last window counts",
        model_of("y = AveragePool <kernel_shape=[3,1,1], strides=[2,1,1], ceil_mode=1, count_include_pad=1> (x)"),
    ),
    ("multiplies by 0", model_of('a = Resize <mode="linear"> (x, , k) y = Tanh(a)', k=f32([1, 1, 2, 2, 2]))),
    ("too large a matrix", model_of('y = Resize <mode="linear"> (x, , k)', "1,999,4,1,1", k=f32([1, 1, 2, 2, 2]))),
    ("out of range", after_a_conv("y = Gather <axis=2> (c, k)", k=i64([4]))),
    ("wider than its input", after_a_conv('y = Pad <mode="reflect"> (c, k)', k=i64([0, 0, 4] + [0] * 7))),
    ("out of range", assigning([[0, 40]])),
    ("in an undefined order", assigning([[0, 1], [0, 1]])),
    ("not a few whole blocks", assigning([[0, channel] for channel in range(0, 40, 2)])),
    ("whose elements differ", assigning([[0, 1]], data="k", k=noise(1, 40, 2, 2))),
    ("result is constant", assigning([[0]], updates="k", k=np.zeros((1, 40, 2, 2), np.float32))),
    ("too large to be traced", model_of("y = ScatterND(x, i, x)", "1,64,2048,1024", i=i64([[0]]))),
]


@pytest.mark.parametrize(("reason", "model"), DECLINED, ids=[reason for reason, _ in DECLINED])
def test_declines(reason, model):
    declines = forced(model, LOWER)[1].declines
    assert any(reason in sentence for sentence in declines.values()), declines


def test_a_frozen_kernel_keeps_its_layer_in_three_dimensions():
    model = after_a_conv("y = Relu(c)")
    result, report = forced(model, LOWER, frozen="unit")
    assert "frozen weight 'unit'" in report.declines["c"]
    assert weights(result)["unit"].ndim == 5

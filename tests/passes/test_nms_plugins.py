"""replace-nms-plugins gives what the plugins' kernels give, or declines."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper

from surgery import PassManager
from surgery.passes import ConvertDtype, FoldBatchnorm, LowerForDla, PlaceLayers, ReplaceNmsPlugins, Simplify
from surgery.passes.nms.replacing import has_nms_plugin
from tests.models import f32, i64, noise, ops, parse, run, transform
from tests.passes.plain_nms import PLUGINS

EFFICIENT, INDICES, BATCHED, DYNAMIC, MMDEPLOY = PLUGINS
COUNT, CLASSES, MOST = 24, 3, 10
_BATCHED = {"scoreThreshold": 0.25, "iouThreshold": 0.5, "numClasses": CLASSES, "topK": 40, "keepTopK": MOST}
_BATCHED |= {"shareLocation": 1, "backgroundLabelId": -1}
_THRESHOLDS = {"score_threshold": 0.25, "iou_threshold": 0.5}
USUAL = {
    EFFICIENT: _THRESHOLDS | {"max_output_boxes": MOST},
    INDICES: _THRESHOLDS | {"max_output_boxes_per_class": MOST},
    BATCHED: _BATCHED,
    DYNAMIC: _BATCHED,
    MMDEPLOY: _THRESHOLDS | {"num_classes": CLASSES, "topk": -1, "keep_topk": MOST, "background_label_id": -1},
}


def plugin_model(op, given, *arrays, domain="TRT", opset=17, outputs=None):
    """A model of one plugin, whose outputs have no declared type."""
    inputs = [
        helper.make_tensor_value_info(f"in{index}", helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for index, array in enumerate(arrays)
    ]
    outputs = outputs or {INDICES: 1, MMDEPLOY: 2 + given.get("return_index", 0)}.get(op, 4)
    names = [f"out{index}" for index in range(outputs)]
    node = helper.make_node(op, [each.name for each in inputs], names, "nms", domain=domain, **given)
    graph = helper.make_graph([node], "g", inputs, [onnx.ValueInfoProto(name=name) for name in names])
    imports = [helper.make_opsetid(*each) for each in ({domain: 1} | {"": opset}).items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=8)


def replaced(model):
    result, report = transform(model, ReplaceNmsPlugins())
    assert not report.declines
    assert "not compared with the plugin" in report.notes[0]
    onnx.checker.check_model(result, full_check=True)
    assert [each.domain for each in result.opset_import] == [""]
    assert [each.name for each in result.graph.output] == [each.name for each in model.graph.output]
    return result


def check(result, op, given, *arrays):
    gots = run(result, {f"in{index}": array for index, array in enumerate(arrays)})
    for want, got, declared in zip(PLUGINS[op](given, *arrays), gots, result.graph.output, strict=True):
        assert tuple(dim.dim_value for dim in declared.type.tensor_type.shape.dim) == want.shape
        error = 2e-3 if want.dtype == np.float16 else 1e-5
        np.testing.assert_allclose(got, want, rtol=error, atol=error, strict=True)
    return gots


def drawn_attributes(op, rng, shares):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    background, top_k = pick(-1, 0, 2), pick(MOST, 12, 40)
    if op == EFFICIENT:
        switches = {name: pick(0, 1) for name in ("score_activation", "class_agnostic", "box_coding")}
        return switches | {"background_class": background}
    if op == INDICES:
        return {"center_point_box": pick(0, 1)}
    if op == MMDEPLOY:
        switches = {name: pick(0, 1) for name in ("is_normalized", "clip_boxes", "return_index")}
        return switches | {"background_label_id": background, "topk": pick(-1, top_k)}
    switches = {name: pick(0, 1) for name in ("isNormalized", "clipBoxes")}
    return switches | {"backgroundLabelId": background, "topK": top_k, "shareLocation": int(shares)}


def drawn_boxes(rng, shape, centered):
    """Boxes that overlap often. Some have their corners swapped, or a negative size, and some have no area."""
    center, size = rng.uniform(0.3, 0.7, (*shape, 2)), rng.uniform(0.5, 0.9, (*shape, 2))
    size *= rng.choice([1, -1, 0], size.shape, p=[0.9, 0.07, 0.03])
    return np.concatenate([center, size] if centered else [center - size / 2, center + size / 2], -1)


@pytest.mark.parametrize(("op", "seed"), [(op, seed) for op in PLUGINS for seed in range(32 if op == EFFICIENT else 8)])
def test_the_replacement_equals_a_plain_nms(op, seed):
    rng = np.random.default_rng([seed, len(op)])
    batch, shares, dtype = 1 + seed % 2, op == INDICES or seed % 4 < 2, rng.choice([np.float32, np.float16])
    given = USUAL[op] | drawn_attributes(op, rng, shares)
    centered = given.get("box_coding") or given.get("center_point_box")
    boxes, anchors = drawn_boxes(rng, (batch, COUNT, 1 if shares else CLASSES), centered), []
    if given.get("isNormalized") == 0:
        boxes *= 12
    if op == EFFICIENT and seed % 8 < 4:
        anchors = [drawn_boxes(rng, (rng.choice([1, batch]), COUNT), centered).astype(dtype)]
    if op == EFFICIENT and shares and rng.integers(2):
        boxes = boxes[:, :, 0]
    shape = (batch, COUNT, CLASSES, 1)[: 3 if op == MMDEPLOY else rng.choice([3, 4])]
    scores = (rng.permutation(batch * COUNT * CLASSES).reshape(shape) + 0.5) / (batch * COUNT * CLASSES)
    settings = {"domain": str(rng.choice(["", "TRT", "mmdeploy"])), "opset": 11 + (seed + len(op)) % 10}
    result = replaced(plugin_model(op, given, boxes.astype(dtype), scores.astype(dtype), *anchors, **settings))
    for tops in ([0.2, 0.2], [0.27, 0.28], [0.2, 1], [1, 0.2]):  # no detections, a few, and more than the maximum
        scaled = (scores.T * tops[:batch]).T
        scaled = np.log(scaled / (1 - scaled)) if given.get("score_activation") else scaled
        check(result, op, given, boxes.astype(dtype), scaled.astype(dtype), *anchors)


@pytest.mark.parametrize(("op", "classes"), [(EFFICIENT, [0, 2]), (DYNAMIC, [0, 0])])
def test_only_efficient_nms_includes_its_thresholds(op, classes):
    boxes, scores = f32([[[[0, 0, 1, 1]], [[0, 0, 1, 0.5]]]]), f32([[[0.9, 0, 0.25], [0.8, 0, 0]]])
    count, _, _, labels = check(replaced(plugin_model(op, USUAL[op], boxes, scores)), op, USUAL[op], boxes, scores)
    assert (count.item(), labels[0, :2].tolist()) == (2, classes)


def test_only_a_class_s_top_k_take_part():
    boxes, scores = f32([[[[0, 0, 1, 1]], [[0, 0, 1, 1]], [[2, 2, 3, 3]]]]), f32([[[0.9], [0.8], [0.7]]])
    given = _BATCHED | {"numClasses": 1, "topK": 2, "keepTopK": 2}
    assert check(replaced(plugin_model(BATCHED, given, boxes, scores)), BATCHED, given, boxes, scores)[0] == 1


def zeros(*shapes, dtype=np.float32):
    return [np.zeros(shape, dtype) for shape in shapes]


BOXES, SCORES = (1, COUNT, 1, 4), (1, COUNT, CLASSES)


@pytest.mark.parametrize(
    ("op", "change", "reason"),
    [
        (EFFICIENT, {"rotated": 1}, "does not define: rotated"),
        (EFFICIENT, {"plugin_version": "2"}, "plugin_version is '2'"),
        (EFFICIENT, {"iou_threshold": [0.5, 0.6]}, "iou_threshold is not a number"),
        (EFFICIENT, {"max_output_boxes": 2.5}, "not a whole number"),
        (EFFICIENT, {"max_output_boxes": 0}, "keeps 0 boxes"),
        (EFFICIENT, {"box_coding": 2}, "neither 0 nor 1"),
        (EFFICIENT, {"iou_threshold": 0.0}, "outside the plugin's range"),
        (EFFICIENT, {"score_threshold": -1.0}, "is negative"),
        (EFFICIENT, {"score_threshold": 1.0, "score_activation": 1}, "no sigmoid reaches"),
        (INDICES, {"max_output_boxes_per_class": None}, "lacks the attribute"),
        (BATCHED, {"shareLocation": 0}, "shareLocation does not fit"),
        (BATCHED, {"numClasses": 4}, "numClasses does not fit"),
        (BATCHED, {"isNormalized": 0, "caffeSemantics": 0}, "not the IoU"),
        (BATCHED, {"isNormalized": 0, "iouThreshold": 0.01}, "suppresses disjoint boxes"),
        (BATCHED, {"scoreThreshold": -1.0}, "negative scoreThreshold"),
        (BATCHED, {"topK": 5}, "writes no results"),
        (MMDEPLOY, {"topk": 100, "keep_topk": 50}, "writes no results"),
    ],
)
def test_it_declines_attributes(op, change, reason):
    assert_declined(plugin_model(op, USUAL[op] | change, *zeros(BOXES, SCORES)), reason)


@pytest.mark.parametrize(
    ("op", "arrays", "settings", "reason"),
    [
        (EFFICIENT, zeros(BOXES, SCORES), {"opset": 10}, "needs opset 11"),
        (EFFICIENT, zeros(BOXES, SCORES), {"outputs": 5}, "has 5 outputs"),
        (EFFICIENT, zeros(BOXES, SCORES, dtype=np.float64), {}, "neither FP32 nor FP16"),
        (EFFICIENT, zeros(BOXES, (1, COUNT)), {}, "its scores are"),
        (EFFICIENT, zeros(BOXES, (1, CLASSES, COUNT)), {}, "its boxes are"),
        (EFFICIENT, zeros(BOXES, SCORES, (COUNT, 4)), {}, "its anchors are"),
        (BATCHED, zeros(BOXES, SCORES, BOXES), {}, "does not take 3 inputs"),
        (INDICES, zeros((*SCORES, 4), SCORES), {}, "wrong indices"),
    ],
)
def test_it_declines_inputs_and_outputs(op, arrays, settings, reason):
    assert_declined(plugin_model(op, USUAL[op], *arrays, **settings), reason)


def assert_declined(model, reason):
    result, report = transform(model, ReplaceNmsPlugins())
    assert reason in report.declines["nms"]
    assert (ops(result), result.opset_import, report.notes) == (ops(model), model.opset_import, [])


@pytest.mark.parametrize("op", PLUGINS)
def test_tensorrt_parses_the_replacement(op, parsed):
    change = {EFFICIENT: {"class_agnostic": 1}, BATCHED: {"topK": 12, "backgroundLabelId": 0}}.get(op, {})
    assert "NMS" in parsed(replaced(plugin_model(op, USUAL[op] | change, *zeros(BOXES, SCORES))))


def test_it_declines_a_dynamic_shape():
    model = plugin_model(EFFICIENT, USUAL[EFFICIENT], *zeros(BOXES, SCORES))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "N"
    assert_declined(model, "must have a static shape")


def test_a_local_function_is_not_a_plugin():
    model = parse("(float[4] x) => (float[4] y) { y = custom.EfficientNMS_TRT(x) }")
    assert has_nms_plugin(ir.from_proto(model))
    body = [helper.make_node("Relu", ["x"], ["y"])]
    model.functions.append(helper.make_function("custom", EFFICIENT, ["x"], ["y"], body, model.opset_import))
    assert not has_nms_plugin(ir.from_proto(model))
    assert "no NMS plugin" in transform(model, ReplaceNmsPlugins())[1].notes[0]


def test_a_plugin_s_results_may_feed_another():
    model = parse(
        """(float[1,24,4] boxes, float[1,24,3] scores) => (float[1,4,4] y) {
            n, b, s, c = custom.EfficientNMS_TRT <max_output_boxes=8> (boxes, scores)
            column = Unsqueeze(s, last)
            m, y, t, d = custom.EfficientNMS_TRT <max_output_boxes=4> (b, column)
        }""",
        last=i64([2]),
    )
    assert ops(replaced(model)).count("NonMaxSuppression") == 2


def test_an_exported_detector_converts_and_is_verified():
    """As YOLO exporters write it: a computed shape, lists for single numbers, and outputs with symbolic shapes."""
    model = parse(
        """(float[N,3,16,16] x) => (int32[N,1] num, float[N,K,4] boxes, float[N,K] scores, int64[N,K] classes) {
            c = Conv <pads=[1,1,1,1]> (x, w)
            s = Sigmoid(c)
            batch = Shape <end=1> (x)
            shape = Concat <axis=0> (batch, rest)
            flat = Reshape(s, shape)
            rows = Transpose <perm=[0,2,1]> (flat)
            b, p = Split <axis=2> (rows, sizes)
            shared = Unsqueeze(b, axes)
            num, boxes, scores, classes = custom.EfficientNMS_TRT <
                background_class=[-1], box_coding=[1], iou_threshold=0.45, max_output_boxes=50, plugin_version="1",
                score_activation=0, score_threshold=0.25
            > (shared, p)
        }""",
        w=noise(7, 3, 3, 3) / 5,
        rest=i64([7, -1]),
        sizes=i64([4, 3]),
        axes=i64([2]),
    )
    passes = [ReplaceNmsPlugins(), Simplify(), FoldBatchnorm(), LowerForDla(), ConvertDtype(), PlaceLayers()]
    result = PassManager(passes, shapes={"x": (2, 3, 16, 16)}).run(model)
    converted = ir.to_proto(result.model)
    onnx.checker.check_model(converted, full_check=True)
    types = [each.type.tensor_type.elem_type for each in converted.graph.output]
    assert types == [TensorProto.INT32, TensorProto.FLOAT, TensorProto.FLOAT, TensorProto.INT64]
    assert [each.shape for each in run(converted, {"x": noise(2, 3, 16, 16)})] == [(2, 1), (2, 50, 4), (2, 50), (2, 50)]
    assert result.verification.checks[-1].choices
    assert not result.verification.left_out

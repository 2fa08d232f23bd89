"""With `camera`, the image input takes bytes, and the preprocessing is folded into the first convolution."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from PIL import Image

from surgery import PassManager
from surgery.pipeline.settings import default_passes
from tests.int8.nets import as_built, quantizing_in_fp32
from tests.models import f32, i64, noise, ops, parse, run

MEAN, STD = f32([0.485, 0.456, 0.406]).reshape(1, 3, 1, 1), f32([0.229, 0.224, 0.225]).reshape(1, 3, 1, 1)
FRAMES = np.random.default_rng(0).integers(0, 256, (8, 9, 14, 3), dtype=np.uint8)
PADDED = "Conv <pads=[1,2,2,1], strides=[2,1]> (x, w, b)"
KEEP = default_passes("keep")


def net(body=f"y = {PADDED}", inputs="float[1,3,9,14] x", **constants):
    constants = {"w": noise(6, 3, 3, 3), "b": noise(6)} | constants
    return parse(f"({inputs}) => (float[?,?,?,?] y) {{ {body} }}", **constants)


def imagenet(frames, order="rgb"):
    return (planes(frames, order) / np.float32(255) - MEAN) / STD


def planes(frames, order="rgb"):
    return (frames[..., ::-1] if order == "bgr" else frames).transpose(0, 3, 1, 2).astype(np.float32)


def converted(model, camera, passes=KEEP, **settings):
    result = ir.to_proto(PassManager(passes, camera=camera, **settings).run(model).model)
    onnx.checker.check_model(result, full_check=True)
    return result


def assert_same(model, feeds, result, frames=FRAMES[:1]):
    want, got = run(model, feeds)[0], run(result, dict.fromkeys(feeds, frames))[0]
    np.testing.assert_allclose(got, want, atol=1e-5 * np.abs(want).max())


def manifest():
    return json.loads(Path("out/net.manifest.json").read_text())


@pytest.mark.parametrize("order", ["rgb", "bgr"])
@pytest.mark.parametrize(
    ("first", "weight"),
    [
        (PADDED, noise(6, 3, 3, 3)),
        ('Conv <auto_pad="SAME_UPPER"> (x, w)', noise(6, 3, 2, 4)),
        ("Conv <pads=[2,2,2,2], dilations=[2,2], group=3> (x, w, b)", noise(6, 1, 3, 3)),
        ("Conv(x, w)", noise(6, 3, 1, 1)),
    ],
)
def test_the_fold_is_exact_at_the_borders(first, weight, order):
    model = net(f"y = {first}", w=weight)
    result = converted(model, {"order": order, "preset": "imagenet"})
    assert ops(result) == ["Cast", "Transpose", "Conv", "Conv"]
    assert_same(model, {"x": imagenet(FRAMES[:1], order)}, result)


@pytest.mark.parametrize("opset", [11, 22])
def test_the_fold_survives_a_change_of_opset(opset):
    model = net()
    model.opset_import[0].version, model.ir_version = opset, 10
    assert ops(converted(model, {"order": "rgb", "preset": "unit"})) == ["Cast", "Transpose", "Conv", "Conv"]


def test_a_model_of_bgr_with_its_own_numbers():
    camera, model = {"order": "rgb", "channels": "bgr", "range": 255, "mean": [104, 117, 123]}, net()
    assert_same(model, {"x": planes(FRAMES[:1], "bgr") - f32([104, 117, 123])[:, None, None]}, converted(model, camera))


def test_a_grey_model():
    model = net(inputs="float[1,1,9,14] x", w=noise(6, 1, 3, 3))
    grey = (FRAMES[:1] @ f32([0.114, 0.587, 0.299]))[:, None] / 255
    assert_same(model, {"x": f32(grey)}, converted(model, {"order": "bgr", "channels": "gray", "preset": "unit"}))


@pytest.mark.parametrize(
    ("body", "inputs", "arranged"),
    [
        ("p = MaxPool <kernel_shape=[2,2]> (x)  y = Conv(p, w)", "float[1,3,9,14] x", lambda x: x),
        ("c = Conv(x, w)  s = Sigmoid(x)  t = Conv(s, w)  y = Add(c, t)", "float[1,3,9,14] x", lambda x: x),
        ("t = Transpose <perm=[0,3,1,2]> (x)  y = Conv(t, w)", "float[1,9,14,3] x", lambda x: x.transpose(0, 2, 3, 1)),
        ("t = Transpose <perm=[0,3,2,1]> (x)  y = Conv(t, w)", "float[1,9,14,3] x", lambda x: x.transpose(0, 2, 3, 1)),
        ("u = Unsqueeze(x, zero)  y = Conv(u, w)", "float[3,9,14] x", lambda x: x[0]),
        ("a = Add(x, map)  y = Conv(a, w)", "float[1,3,9,14] x", lambda x: x),
        ("y = Mul(x, half)", "float[1,3,9,14] x", lambda x: x),
    ],
)
def test_other_first_layers(body, inputs, arranged):
    model = net(body, inputs, zero=i64([0]), map=noise(9, 14), half=f32(0.5))
    result = converted(model, {"order": "bgr", "preset": "imagenet"})
    assert_same(model, {"x": np.ascontiguousarray(arranged(imagenet(FRAMES[:1], "bgr")))}, result)


OWN = """t = Transpose <perm=[0,3,1,2]> (frame)  g = Gather <axis=1> (t, order)  c = Cast <to=1> (g)  d = Div(c, white)
    s = Sub(d, mean)  x = Div(s, std)"""


def with_its_own(order):
    constants = {"order": i64(order), "white": f32(255), "mean": MEAN, "std": STD}
    return net(f"{OWN}  y = {PADDED}", "uint8[1,9,14,3] frame", **constants)


@pytest.mark.parametrize(
    ("own", "camera", "swaps"),
    [
        ([2, 1, 0], "bgr", False),
        ([2, 1, 0], {"order": "rgb", "channels": "bgr"}, True),
        ([0, 1, 2], "rgb", False),
        ([0, 1, 2], "bgr", True),
        ([0, 1, 2], {"order": "bgr", "channels": "bgr"}, False),
    ],
)
def test_a_model_with_its_own_preprocessing_gets_the_same_result(own, camera, swaps):
    model = with_its_own(own)
    result = converted(model, camera)
    assert ops(result) == ["Cast", "Transpose", "Conv", "Conv"]
    assert_same(model, {"frame": np.ascontiguousarray(FRAMES[:1, ..., :: -1 if swaps else 1])}, result)


def test_bytes_that_the_model_reads_as_bytes_stay_exact():
    body = "m = Mod(frame, seven)  t = Transpose <perm=[0,3,1,2]> (m)  x = Cast <to=1> (t)  y = Conv(x, w)"
    model = net(body, "uint8[1,9,14,3] frame", seven=np.uint8(7))
    assert_same(model, {"frame": FRAMES[:1]}, converted(model, "rgb", ["simplify"], for_tensorrt=False))


def test_both_images_of_a_stereo_pair_take_frames():
    model = net(
        "x = Sub(left, right)  a = Conv(left, w)  c = Conv(x, w)  y = Add(a, c)",
        "float[1,3,9,14] left, float[1,3,9,14] right",
    )
    both = converted(model, {"order": "rgb", "preset": "imagenet"})
    assert_same(model, dict.fromkeys(("left", "right"), imagenet(FRAMES[:1])), both)
    one = converted(model, {"order": "rgb", "preset": "imagenet", "inputs": "right"})
    assert [value.type.tensor_type.elem_type for value in one.graph.input] == [1, 2]


@pytest.fixture
def photos(folder):
    Path("photos").mkdir()
    for index, frame in enumerate(FRAMES):
        Image.fromarray(frame).save(f"photos/{index}.png")


def int8(target="orin-jp6", **options):
    return {"target": target, "passes": default_passes("int8", target, **options), "goal": "no-gpu"}


TWO_LAYERS = net(f"c = {PADDED}  r = Relu(c)  y = Conv(r, v)", v=noise(4, 6, 1, 1))
UNIT = {"order": "bgr", "preset": "unit"}


@pytest.mark.parametrize("target", ["orin-jp6", "xavier", "orin-jp7"])
def test_the_int8_loadable_takes_every_bit_of_the_pixels(convert, photos, parsed, target):
    text = convert(TWO_LAYERS, camera=UNIT, data="photos", **int8(target))
    assert "B, G, R, each XOR 0x80, and then the byte 0x7F" in text
    (camera,), (engine,) = manifest()["camera"], manifest()["build"]["engines"]
    assert (engine["inputs"][0]["dtype"], engine["inputs"][0]["format"]) == ("int8", "dla_hwc4")
    assert (camera["packed"]["row_bytes"], camera["packed"]["scale"]) == (64, 1 / 128)

    written = np.concatenate([FRAMES[:1, ..., ::-1] ^ 0x80, np.full((1, 9, 14, 1), 0x7F, np.uint8)], 3).view(np.int8)
    levels, part = np.ascontiguousarray(written.transpose(0, 3, 1, 2)), onnx.load("out/net.0.dla.onnx")
    if target == "orin-jp7":
        parsed(part)
        got = run(part, {"x.packed": levels})[0]
    else:
        assert "x.packed: 3c000000" in Path("out/net.calib.cache").read_text()
        got = run(part, {"x.packed": f32(levels / 128)})[0]
        np.testing.assert_allclose(run(as_built("out/net.onnx"), {"x": FRAMES[:1, ..., ::-1].copy()})[0], got, atol=0.3)
    want = run(TWO_LAYERS, {"x": planes(FRAMES[:1]) / 255})[0]
    assert np.linalg.norm(got - want) < 0.03 * np.linalg.norm(want)


def test_a_first_conv_in_fp16_gets_fp16_pixels(convert, photos):
    text = convert(TWO_LAYERS, camera=UNIT, data="photos", **int8(keep_fp16="c"))
    assert "in fp16:dla_hwc4" in text
    assert manifest()["camera"][0]["packed"]["row_bytes"] == 128


def test_photographs_the_originals_arrays_and_frames_calibrate_alike(convert, photos):
    np.save("floats.npy", planes(FRAMES) / 255)
    np.save("frames.npy", FRAMES[..., ::-1])
    caches = set()
    for keys in (
        {"camera": UNIT, "data": "photos"},
        {"camera": "bgr", "data": {"path": "photos", "preset": "unit"}},
        {"camera": UNIT, "data": "floats.npy"},
        {"camera": UNIT, "data": "frames.npy"},
    ):
        convert(TWO_LAYERS, **keys, **int8())
        caches.add(Path("out/net.calib.cache").read_text())
    assert len(caches) == 1


def test_the_manifest_says_what_remains_and_the_golden_inputs_are_frames(convert, surgery, parsed):
    convert(TWO_LAYERS, camera={"order": "rgb", "preset": "yolo"}, golden=True, split=True)
    (camera,), parts = manifest()["camera"], manifest()["parts"]
    assert camera["resize"] == {"size": [9, 14], "fit": "letterbox", "interpolation": "opencv", "fill": 114}
    assert (camera["shape"], "packed" in camera) == ([1, 9, 14, 3], False)
    assert (parts[0]["device"], parts[0]["inputs"]) == ("gpu", ["x"])
    assert set(camera["packing_nodes"][1:]) <= set(manifest()["build"]["gpu_nodes"])
    assert surgery("compare", "out/net.onnx", "out/net.outputs.json", "--data", "out/net.inputs.json").status == 0
    parsed(onnx.load("out/net.onnx"))


def test_a_standalone_build_gets_a_part_without_the_packing(convert, surgery):
    convert(TWO_LAYERS, camera=UNIT, build={"standalone": True, "script_only": True})
    assert [(part["device"], part["inputs"]) for part in manifest()["parts"]] == [("dla", ["x.packed"])]
    estimate = json.loads(surgery("estimate", "out/net.onnx", "--json").out)
    assert (estimate["gpu_ms"], estimate["latency_ms"]) == (0, manifest()["latency"]["latency_ms"])


def test_float_frames_need_a_camera_and_the_gpu(surgery):
    flags = "convert", "net.onnx", "-o", "out.onnx", "--float-frames"
    assert "Add --camera" in surgery(*flags).err
    assert "no GPU fallback" in surgery(*flags, "--camera", "rgb", "--preprocess", "unit", "--goal", "no-gpu").err


def test_the_engine_for_the_golden_check_has_no_formats_that_trtexec_8_lacks(convert):
    said = convert(TWO_LAYERS, camera=UNIT, goal="no-gpu", golden=True, target="orin-jp6.0")
    assert ("-o net.engine --no-standalone" in said, "--input-format" in said) == (True, False)


def test_the_flags_of_convert_init_and_run_agree(surgery, files):
    onnx.save(TWO_LAYERS, "net.onnx")
    flags = "--camera", "BGR", "--preprocess", "unit", "--preprocess", "mean=0.5"
    assert surgery("convert", "net.onnx", "-o", "a.onnx", *flags).status == 0
    Path("b.yaml").write_text(surgery("init", "net.onnx", "-o", "b.onnx", *flags).out)
    Path("c.yaml").write_text(surgery("init", "net.onnx", "-o", "c.onnx").out)
    assert (surgery("run", "b.yaml").status, surgery("run", "c.yaml", *flags).status) == (0, 0)
    assert files()["a.onnx"] == files()["b.onnx"] == files()["c.onnx"]


def test_a_limit_among_the_preprocessing_flags_goes_to_the_samples(surgery):
    onnx.save(TWO_LAYERS, "net.onnx")
    np.save("frames.npy", FRAMES)
    flags = "--camera", "bgr", "--data", "frames.npy", "--preprocess", "unit", "--preprocess", "Limit=3"
    Path("p.yaml").write_text(surgery("init", "net.onnx", "-o", "b.onnx").out)
    for command in (("convert", "net.onnx", "-o", "a.onnx"), ("run", "p.yaml")):
        assert "Verified on 3 samples" in surgery(*command, *flags).out


def test_an_export_by_ultralytics_needs_no_preset():
    model = net()
    onnx.helper.set_model_props(model, {"author": "Ultralytics", "task": "detect"})
    assert_same(model, {"x": planes(FRAMES[:1]) / 255}, converted(model, "rgb"))


@pytest.mark.parametrize(
    ("model", "keys", "message"),
    [
        (net("y = Conv(x, w)", "float[1,5,9,14] x", w=noise(2, 5, 1, 1)), {}, "needs an image input with 3 channels"),
        (net(inputs="float[N,3,9,14] x"), {}, "Add --shape"),
        (net(), {"camera": "bgr"}, "but none is declared"),
        (net(), {"camera": "yuv"}, "cannot be 'yuv'"),
        (net(), {"camera": UNIT | {"inputs": "xx"}}, "Did you mean 'x'"),
        (net(), {"data": {"path": "a", "preset": "yolo"}}, "different preprocessing"),
        (net(), {"data": "normal.npy"}, "but the camera's preprocessing gives 0 to 1"),
        (net(), {"camera": {"order": "rgb", "preset": "raw"}, "data": "unit.npy"}, "gives 0 to 255"),
        (with_its_own([2, 1, 0]), {"camera": "rgb"}, "not clear which order"),
        (with_its_own([0, 1, 2]), {}, "cannot hold the scaled pixels"),
        (with_its_own([0, 1, 2]), {"camera": "bgr", "output": "net.onnx", "passes": KEEP}, "cannot be undone"),
    ],
)
def test_bad_combinations(convert, model, keys, message):
    np.save("normal.npy", noise(1, 3, 9, 14))
    np.save("unit.npy", planes(FRAMES) / 255)
    assert message in convert(model, status=2, **{"camera": UNIT} | keys)
    assert not Path("out").exists()


def test_xavier_pads_its_rows_less(convert):
    model = net(inputs="float[1,3,9,12] x")
    for target, row in (("orin-jp6", 128), ("xavier", 96)):
        convert(model, camera=UNIT, goal="no-gpu", target=target, verify=False)
        assert manifest()["camera"][0]["packed"]["row_bytes"] == row


def test_a_result_is_not_given_a_camera_twice(convert):
    convert(net(), camera=UNIT)
    assert "with --camera already" in convert(status=2, input="out/net.onnx", output="again.onnx", camera="rgb")


def test_a_focus_layer_takes_the_preprocessing_too():
    corners = "".join(f"s{i} = Slice(x, b{i}, ends, axes, twos) " for i in range(4))
    constants = {f"b{i}": i64([i % 2, i // 2]) for i in range(4)} | {"ends": i64([8, 14]), "axes": i64([2, 3])}
    body = f"{corners} f = Concat <axis=1> (s0, s1, s2, s3)  y = Conv <pads=[1,1,1,1]> (f, w)"
    model = net(body, "float[1,3,8,14] x", **constants, twos=i64([2, 2]), w=noise(6, 12, 3, 3))
    result = converted(model, {"order": "rgb", "preset": "imagenet"})
    assert ops(result) == ["Cast", "Transpose", "Conv", "Conv"]
    assert_same(model, {"x": imagenet(FRAMES[:1, :8])}, result, FRAMES[:1, :8])


@pytest.mark.parametrize("target", ["orin-jp6", "orin-jp7"])
def test_a_model_in_fp16_and_one_with_qdq(convert, photos, target):
    floats = {"x": planes(FRAMES[:1]) / 255}
    np.save("floats.npy", planes(FRAMES) / 255)
    for passes in ([{"convert-dtype": {"keep_io": False}}], default_passes("int8", "gpu")):
        convert(TWO_LAYERS, target="gpu", passes=passes, data="floats.npy", output="first.onnx")
        convert(input="first.onnx", camera=UNIT, data="photos", **int8(target))
        got = run(quantizing_in_fp32(onnx.load("out/net.onnx")), {"x": FRAMES[:1, ..., ::-1].copy()})[0]
        want = run(TWO_LAYERS, floats)[0]
        assert np.linalg.norm(got - want) < 0.05 * np.linalg.norm(want)
        assert "int8:dla_hwc4" in manifest()["build"]["shared"].values()

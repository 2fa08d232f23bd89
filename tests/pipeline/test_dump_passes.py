"""--dump-passes saves the model after each pass."""

from pathlib import Path

import onnx

from tests.models import ops

DEFAULT = ["00-input", "01-simplify", "02-fold-batchnorm", "03-lower-for-dla", "04-convert-dtype", "05-place-layers"]


def dumps(folder):
    return sorted(path.stem for path in Path(folder).glob("*.onnx"))


def test_each_pass_leaves_its_model_and_the_output_is_the_same(surgery, files):
    surgery("convert", "net.onnx", "-o", "out/net.onnx", "--dla-io")
    plain = files()
    assert surgery("convert", "net.onnx", "-o", "out/net.onnx", "--dla-io", "--dump-passes", "dumps").status == 0
    assert dumps("dumps") == [*DEFAULT, "06-io"]
    assert ops(onnx.load("dumps/01-simplify.onnx")) == ["Conv", "BatchNormalization", "Relu"]
    assert ops(onnx.load("dumps/02-fold-batchnorm.onnx")) == ["Conv", "Relu"]
    assert plain.items() <= files().items()


def test_a_second_run_replaces_nothing(surgery, files):
    surgery("convert", "net.onnx", "-o", "out.onnx", "--dump-passes", "dumps")
    first = files()
    done = surgery("convert", "dumps/01-simplify.onnx", "-o", "other.onnx", "--dump-passes", "dumps")
    assert "dumps/run-2" in done.out + done.err
    assert (dumps("dumps/run-2"), first.items() <= files().items()) == (DEFAULT, True)


def test_the_model_that_fails_verification_is_there_to_look_at(convert):
    Path("mine.py").write_text("def wrong(model):\n    model.graph[-1].op_type = 'Tanh'\n")
    convert(status=1, passes=["mine.py:wrong"], dump_passes="dumps", verify={"each_pass": True})
    assert (ops(onnx.load("dumps/01-wrong.onnx"))[-1], Path("out/net.onnx").exists()) == ("Tanh", False)


def test_init_keeps_the_flag_and_a_file_is_not_taken_for_the_folder(surgery):
    Path("p.yaml").write_text(surgery("init", "net.onnx", "--dump-passes", "net.onnx").out)
    done = surgery("run", "p.yaml")
    assert (done.status, "Name another folder" in done.err) == (2, True)

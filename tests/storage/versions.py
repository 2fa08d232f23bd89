"""Two versions of one model, such that either graph would run on the other's weights without complaint."""

import numpy as np
import onnx

from tests.models import parse, weights


def version(number):
    model = parse(
        "(float[512] x) => (float[512] y) { h = Mul(x, a)  y = Add(h, b) }",
        a=np.full(512, number, np.float32),
        b=np.full(512, number, np.float32),
    )
    model.model_version = number
    return model


def version_at(path):
    """The version that ONNX's own loader finds. Fails on a mixture."""
    model = onnx.load(path)
    assert {float(number) for array in weights(model).values() for number in array} == {model.model_version}
    return model.model_version


LAYOUTS = {
    "inline": {},
    "sidecar": {"use_external_data": True},
    "named": {"use_external_data": True, "external_data_name": "net.data"},
    "nested": {"use_external_data": True, "external_data_name": "weights/fp32/net.data"},
}

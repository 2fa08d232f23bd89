import pytest

from tests.storage.versions import LAYOUTS


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.onnx"


@pytest.fixture(params=LAYOUTS)
def layout(request):
    """The arguments of save_onnx_model for each way to store a model."""
    return LAYOUTS[request.param]

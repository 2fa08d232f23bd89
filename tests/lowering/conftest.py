import pytest


@pytest.fixture(scope="session")
def parsed(tensorrt):
    """Has TensorRT parse a model and agree on its outputs' shapes. Gives the types of the layers."""
    trt = tensorrt.trt
    logger = tensorrt.backend.get_trt_logger()
    builder = trt.Builder(logger)

    def parse(model):
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, logger)
        assert parser.parse(model.SerializeToString()), parser.get_error(0)
        shapes = [tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim) for value in model.graph.output]
        for index, shape in enumerate(shapes):
            assert 0 in shape or tuple(network.get_output(index).shape) == shape  # 0: it is not declared
        return [layer.type.name for layer in network]

    return parse

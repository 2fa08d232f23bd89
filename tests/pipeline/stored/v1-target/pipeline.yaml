input: in.onnx
output: net.onnx
target: board.yaml

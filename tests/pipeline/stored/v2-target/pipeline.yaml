input: in.onnx
output: net.onnx
target: board.yaml
dla_clock: 1229
goal: auto
max_latency: 5

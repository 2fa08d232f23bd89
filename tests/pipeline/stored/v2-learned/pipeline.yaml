input: in.onnx
output: net.onnx
target: board.yaml
on: {host: local, max_builds: 20, max_minutes: 60}
passes: [simplify, lower-for-dla, convert-dtype, place-layers: {dla: "*"}]

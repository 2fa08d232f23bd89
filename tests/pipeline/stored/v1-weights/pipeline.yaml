version: 1
input: in.onnx
output: net.onnx
frozen: ["out.*"]
passes:
  - load-weights: {checkpoint: old.npz, base: old.npz, ignore: "aux.*", epsilon: 1e-5}
  - rename-initializers: {checkpoint: old.npz, separator: /}
  - dedupe-initializers

# Run with: surgery run examples/pipeline.yaml. Paths are relative to this file.
version: 1
input: digits.onnx
output: build/digits.onnx
target: orin-jp6
shapes: {image: [1, 1, 8, 8]}  # the export's batch is dynamic, and the DLA needs it static
data: samples.npz
passes:
  - simplify
  - fold-batchnorm
  - rename-initializers: {strip_prefix: model_.}
  - lower-for-dla
  - convert-dtype: {to: fp16}
  - place-layers
require: {max_segments: 1, max_gpu_nodes: 0}  # fail unless the whole model is one DLA subgraph

# With no 'build' section, the run builds no engine. It writes build/digits.build.sh, to run on the board.
# To build a GPU engine on this machine, add: --set build.device=gpu

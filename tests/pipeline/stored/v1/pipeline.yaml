# Every key of format version 1. Files in this folder are never edited: users have ones like them.
version: 1
input: in.onnx
output: net.onnx
target: orin-jp6.0
shapes: {x: [1, 4, 8, 8]}
data: x.npy
passes:
  - simplify: {max_growth: 1024}
  - fold-batchnorm
  - rename-initializers: {strip_prefix: model_., map: {other: spare}, regex: {"^w$": kernel}}
  - lower-for-dla
  - convert-dtype: {to: fp16, keep_fp32: [b], keep_io: true}
  - place-layers: {gpu: [c]}
require: {max_segments: 2, max_gpu_nodes: 4}
verify: {enabled: true, each_pass: true, tolerance: 0.05}
save: {external_data: true, external_data_name: net.data}
build: {engine: net.engine, device: gpu, dla_core: 0}

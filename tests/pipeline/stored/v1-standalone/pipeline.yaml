version: 1
input: in.onnx
output: net.onnx
data: x.npy
passes: [simplify, lower-for-dla, calibrate, place-layers]
split: true
io: dla
build:
  script_only: true
  standalone: true
  dla_core: 1
  input_format: int8:dla_hwc4
  memory: {dla_sram: 512KiB}
  timing_cache: orin.cache

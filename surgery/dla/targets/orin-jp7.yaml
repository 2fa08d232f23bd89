version: 2
base: orin-jp6
summary: AGX Orin, JetPack 7
tensorrt: "11.4.1"
first_release: "11.4"
last_release: "11.5"
never_shipped: ["11.5.0"]
max_opset: 24
strongly_typed: true
cache_version: ""
parser:  # what TensorRT-RTX 1.7 does
  newest_ops: 24
  lacks: {remove: [BlackmanWindow, HammingWindow, HannWindow, STFT]}
  reads_linear_grid: true
  group_scales: false
  rtx_limits: true
  is_certain: false

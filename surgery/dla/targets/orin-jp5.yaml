version: 2
base: orin-jp6.0
summary: Orin, JetPack 5
tensorrt: "8.5"
first_release: "8.5"
last_release: "8.5"
cache_version: "8502"
layer_device_flag: false
build_only_flag: --buildOnly
standalone_needs_patch: true
runs_surgery: false
parser:  # from the source of onnx-tensorrt 8.5-GA
  lacks: {add: [GroupNormalization, IsInf, LayerNormalization]}
  optional_zero_point: false
  casts_bytes_freely: false
  integer_top_k: false
  computed_k: false

version: 2
base: orin-jp6
summary: Orin, JetPack 6.0
tensorrt: "8.6"
first_release: "8.6"
last_release: "8.6"
max_opset: 17
int64: false
bf16: false
cache_version: "8602"
wildcards: false
dla: {reduce_max: false, shuffle_beside_slice: false, int64_slices: true}
parser:  # from the source of onnx-tensorrt 8.6-GA
  lacks: {add: [CastLike, DeformConv, Gelu, Hardmax, Mish]}
  refuses:
    remove: [
      Attention.softcap, Attention.softmax_precision, Resize.antialias, Resize.keep_aspect_ratio_policy,
      ScatterND.reduction, TensorScatter.mode]
  ignores:
    add: [
      LpPool.ceil_mode, Resize.antialias, Resize.axes, Resize.keep_aspect_ratio_policy, ScatterElements.reduction,
      ScatterND.reduction, Shape.end, Shape.start, Split.num_outputs]
  fp32_only: {add: [DequantizeLinear, InstanceNormalization, QuantizeLinear]}
  unnamed_layers: {add: [LayerNormalization]}
  reads_axes_input: false
  functions: false
  ellipsis: false
  wraps: false

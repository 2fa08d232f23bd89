# The other packaged targets are based on this one, so it gives every key.
version: 2
summary: Orin, JetPack 6.1 or 6.2
tensorrt: "10.3"
first_release: "10.3"
last_release: "10.7"
never_shipped: []
chip: Orin
min_opset: 13  # before 13, the parser takes Softmax through rank 2
max_opset: 20
int64: true
bf16: true
strongly_typed: false
cache_version: "100300"
layer_device_flag: true
wildcards: true
build_only_flag: --skipInference
standalone_needs_patch: false
runs_surgery: true
dla:
  max_batch: 4096
  max_dim: 8192
  max_loadables: 16
  max_kernel: 32
  max_conv_stride: 8
  max_pool_window: 8
  max_pool_stride: 16
  max_nearest_scale: 32
  max_linear_scale: 4
  cbuf_banks: 16
  softmax: true
  reduce_max: true
  exclusive_average: true
  shuffle_beside_slice: true
  int64_slices: false
  int8: true
  sparsity: true
  gpu_fallback: true
  ops_known: true
  hwc4_row_bytes: 64
parser:  # from the source of onnx-tensorrt 10.1-GA, the nearest to 10.3
  newest_ops: 20
  lacks: [
    AffineGrid, Bernoulli, BitShift, BitwiseAnd, BitwiseNot, BitwiseOr, BitwiseXor, BlackmanWindow, CenterCropPad,
    Col2Im, Compress, ConcatFromSequence, ConvInteger, DFT, Det, DynamicQuantizeLinear, HammingWindow, HannWindow,
    ImageDecoder, MatMulInteger, MaxRoiPool, MaxUnpool, MelWeightMatrix, Multinomial, NegativeLogLikelihoodLoss,
    Optional, OptionalGetElement, OptionalHasElement, QLinearConv, QLinearMatMul, RegexFullMatch, STFT, SequenceAt,
    SequenceConstruct, SequenceEmpty, SequenceErase, SequenceInsert, SequenceLength, SequenceMap,
    SoftmaxCrossEntropyLoss, SplitToSequence, StringConcat, StringNormalizer, StringSplit, TfIdfVectorizer, Unique]
  refuses: [
    Attention.softcap, Attention.softmax_precision, AveragePool.dilations, LpPool.dilations, LSTM.input_forget,
    MaxPool.dilations, Resize.antialias, Resize.keep_aspect_ratio_policy, ScatterND.reduction, TensorScatter.mode]
  ignores: [GRU.layout, LSTM.layout, RNN.layout]
  fp32_only: []
  unnamed_layers: [
    Celu, Clip, CumSum, Gemm, GlobalLpPool, GRU, LogSoftmax, LpNormalization, LSTM, Mean, ReduceL2, ReduceSumSquare,
    RNN, Shrink]
  reads_axes_input: true
  reads_linear_grid: false
  functions: true
  ellipsis: true
  wraps: true
  group_scales: true
  optional_zero_point: true
  casts_bytes_freely: true
  integer_top_k: true
  computed_k: true
  max_k: 3840
  rtx_limits: false
  is_certain: true
module: agx-orin
rates:  # of an AGX Orin, as tools/fit_rates.py fits them to published measurements
  dla_mhz: 1600
  dla_macs_per_second: 2.91e+11
  dla_int8_macs_per_second: 1.03e+13
  dla_elements_per_second: 4.62e+09
  dla_int8_elements_per_second: 7.95e+10
  dla_shuffled_elements_per_second: 1.05e+09
  dla_bytes_per_second: 1.32e+11
  dla_layer_seconds: 5.89e-06
  round_trip_seconds: 1.61e-04
  transfer_bytes_per_second: 3.12e+10
  gpu_macs_per_second: 1.04e+13
  gpu_bytes_per_second: 2.42e+11
  gpu_launch_seconds: 7.43e-06
  fitted: true
  dla_error: 2.2
  gpu_error: 1.5
  two_core_speedup: 1.81  # from one published test, on an Orin NX
  least_gpu_price: 10  # a choice, not a measurement
  # One Cortex-A78AE core at 2.2 GHz, which does at most 8 MACs in a cycle. Nobody has measured these on a Jetson.
  cpu_macs_per_second: 1.0e+10
  cpu_elements_per_second: 1.0e+09
  cpu_bytes_per_second: 1.0e+10
  cpu_node_seconds: 2.0e-06
  cpu_error: 3
  cpu_evidence: derived

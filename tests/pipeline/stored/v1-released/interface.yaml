# The pipeline keys, pass options and flags that the manual of release 0.1.0 shows.
keys:
  ? ''
  : [input, output, target, shapes, data, frozen, passes, verify, split, io, require, version, save, build, golden, report]
  data: [path, limit, preset, size, fit, resize, interpolation, fill, channels, layout, range, mean, std]
  require: [max_segments, max_gpu_nodes]
  verify: [enabled, each_pass, tolerance, test_data]
  save: [external_data, external_data_name]
  build: [dla_core, gpu_fallback, standalone, input_format, output_format, memory, sparsity, timing_cache, profile, engine,
    device, host, script_only]
  build.memory: [dla_sram, dla_local_dram, dla_global_dram, workspace]
passes:
  load-weights: [checkpoint, strip_prefix, map, regex, key, base, ignore, epsilon]
  rename-initializers: [strip_prefix, map, regex, key, checkpoint, separator]
  dedupe-initializers: []
  extract: [inputs, outputs, shapes]
  strip-qdq: []
  simplify: [max_growth]
  fold-batchnorm: []
  approximate: [margin, tolerance, keep_exact]
  lower-for-dla: [max_steps, assume_finite]
  calibrate: [method, percentile, equalize, average_by_conv, correct_bias, keep_fp16, holdout, min_snr, min_top1, class_axis,
    metric, min_metric]
  convert-dtype: [to, keep_fp32, keep_io]
  place-layers: [gpu, dla]
commands:
  run: [--set, --target, --shape, --data, --preprocess, --split, --dla-io, --golden, --report, --no-verify, -v, --verbose]
  convert: [-o, --output, --target, --shape, --data, --preprocess, --precision, --approximate, --min-snr, --min-top1,
    --standalone, --split, --dla-io, --golden, --report, --no-verify, -v, --verbose]
  init: [-o, --output, --target, --shape, --data, --preprocess, --precision, --approximate, --min-snr, --min-top1, --standalone,
    --split, --dla-io, --golden, --report, --no-verify]
  check: [--target, --shape, --data, --json, -v, --verbose]
  compare: [--target, --shape, --data, --load-inputs, --preprocess, --layers, --tolerance, --min-snr, --save-inputs, --save-outputs,
    --json, -v, --verbose]
  build: [-o, --output, --on, --no-timing, --target, --shape, --data, --device, --dla-core, --gpu-fallback, --no-gpu-fallback,
    --standalone, --no-standalone, --input-format, --output-format, --memory, --sparsity, --no-sparsity, --timing-cache,
    --profile]
  audit: [--model, --target, --shape, --data, --json, -v, --verbose]
  weights list: [--filter, --json, --stubs]
  weights load: [-o, --output, --base, --ignore, --frozen, --map, --strip-prefix, --key, --epsilon, -v, --verbose]
  passes: []
  schema: []

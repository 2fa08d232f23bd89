input: in.onnx
output: net.onnx
golden: true
split: true
io: dla
build: {script_only: true, timing_cache: net.timing}

version: 1
input: in.onnx
output: net.onnx
target: orin-jp6
data: {path: photos, size: [4, 4], fit: letterbox, fill: 0, channels: bgr, range: 255, mean: [104, 117, 123], std: 58.4}
passes:
  - strip-qdq
  - calibrate: {method: percentile, percentile: 99.9, equalize: false, keep_fp16: [b], min_snr: 10}
  - place-layers
verify: {test_data: {path: photos, limit: 2}}

version: 1
input: in.onnx
output: net.onnx
data: x.npy
goal: no-gpu
camera: {order: bgr, preset: imagenet}
constants: {gain: 2}
uint8_outputs: [y]
passes: [simplify, lower-for-dla, calibrate, place-layers]

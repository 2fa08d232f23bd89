# What 'surgery convert --on' has learned from this board: Orin, no JetPack, TensorRT 10.3.0, power mode unknown.
# For the next model, give this file with --target. That needs no board. With --on too, it goes on learning.
version: 2
base: orin-jp6
dla:
  rejects:
    - op: Sigmoid
      fault: uncompilable
      only: int8
    - op: Add
      where: {operand: constant}
      fault: unsupported
      only: no-gpu-fallback
    - op: Conv
      where: {window: {min: 4}}
      fault: unsupported
      evidence: "Layer 'a' (CONV): Unsupported on DLA. Switching this layer's device type to GPU. Tried alone, 22 such layers did the same, and 3 did not."
    - op: Softmax
      fault: wrong
      evidence: "The output 'y' is off by 1 of its scale. Bisecting the model leaves y: its result is off by 1 of its scale. Tried alone, 9 such layers did the same, and 0 did not."
  accepts:
    - op: Clip
      where: {low: -1, high: 1}
      evidence: "It is invented."

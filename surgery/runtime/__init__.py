"""Runs models in ONNX Runtime, with half-precision rounding really applied."""

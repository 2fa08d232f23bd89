"""The pipeline file: from its bytes to checked settings and passes. Nothing here imports onnx."""

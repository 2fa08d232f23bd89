"""Runs a converted model, on NVIDIA's hardware or in ONNX Runtime.

The Python export is a copy of this package. So it must run on JetPack 5's Python 3.8, and of the project it imports
only the module `errors`, by a relative name.
"""

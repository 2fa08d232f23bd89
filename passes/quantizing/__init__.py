"""The INT8 passes. calibrate and strip-qdq give tensors their scales, and the final passes choose the INT8 layers."""

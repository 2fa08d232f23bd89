"""The passes of INT8. calibrate and strip-qdq give tensors their scales, and the final passes choose the layers."""

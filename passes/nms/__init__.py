"""The replace-nms-plugins pass, which rewrites TensorRT's NMS plugins as standard ops."""

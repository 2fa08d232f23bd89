"""Building TensorRT engines, here or on the board."""

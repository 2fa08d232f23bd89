"""INT8: measuring scales, choosing the layers, simulating the result, and writing it as Q/DQ."""

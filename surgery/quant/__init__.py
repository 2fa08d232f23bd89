"""INT8: measuring scales, choosing the layers, simulating the result, and writing it as Q/DQ."""

QAT_HINT = (
    "To keep them in INT8, train with quantization, export with symmetric Q/DQ nodes, and convert that model with "
    "--precision int8, which takes over its scales."
)

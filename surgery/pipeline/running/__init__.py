"""The pass manager: a model on its way through the passes, under verification. Nothing here writes a file."""

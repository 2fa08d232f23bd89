"""The `run` and `convert` commands: a pipeline from its input file to its output files."""

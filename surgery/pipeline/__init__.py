"""The pipeline file and the pass manager. Nothing here writes a file."""

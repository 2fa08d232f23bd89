"""The pipeline file, the pass manager, and what a run leaves beside the model."""

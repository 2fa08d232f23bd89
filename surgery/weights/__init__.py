"""Tracks weight provenance, freezes weights, and matches a model's weights to a checkpoint's tensors."""

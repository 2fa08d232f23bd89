"""Queries on graphs, shape inference, and the pass and rule interfaces."""

"""Showing that a result computes what the original does, and finding where it stops doing so."""

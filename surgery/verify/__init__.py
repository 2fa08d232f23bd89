"""Checks that a converted model computes what the original does, and finds where the two diverge."""

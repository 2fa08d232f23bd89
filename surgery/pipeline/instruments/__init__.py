"""Instruments watch every pass of a run: they report it, verify it, and track what must survive it."""

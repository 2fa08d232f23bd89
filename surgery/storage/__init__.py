"""Loads and saves models without losing data, and reads array files and checkpoints."""

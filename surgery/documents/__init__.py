"""Reads the YAML files that users type, and remembers the line of each value for error messages."""

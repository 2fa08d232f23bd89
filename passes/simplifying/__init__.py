"""The rewrite rules and clean-ups that the simplify pass applies."""

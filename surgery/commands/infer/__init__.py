"""The `infer` command, which runs a converted model on pictures or arrays."""

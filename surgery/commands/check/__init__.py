"""The `check` command, which predicts each node's device in a model as it is."""

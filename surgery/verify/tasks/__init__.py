"""The tasks that a model can have, and how the loss of accuracy is measured in each."""

"""The samples that a model is run on, and the input shapes that go with them."""

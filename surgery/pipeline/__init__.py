"""A pipeline file, its run, and what `check`, `compare`, `build` and `audit` do with a model."""

from surgery.pipeline import former

former.install()

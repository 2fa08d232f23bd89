"""Predicts what each target's DLA supports, and on which device that places each node of a model."""

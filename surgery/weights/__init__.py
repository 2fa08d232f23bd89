"""Weights over time: their origins, freezing them, and finding them again in a checkpoint."""

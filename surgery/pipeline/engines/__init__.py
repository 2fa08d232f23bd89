"""From a converted model to its engines, here or on a board."""

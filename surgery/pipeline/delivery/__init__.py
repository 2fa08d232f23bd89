"""A pipeline from start to end, and the files that it leaves."""

"""Loading and saving without losing anything, and reading sample data."""

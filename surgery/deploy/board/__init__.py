"""Building and running models on a board: the connection, and the trials that ask it what its DLA does."""

"""What each target's DLA runs, and where that puts a model's nodes. All of it is prediction."""

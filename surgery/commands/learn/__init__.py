"""Learning from a board: `convert --on`, which adapts a conversion to it, and `probe`, which describes it."""

"""Reading what a real build did, from its log or its exported layers."""

"""What a state may hold, and how a checkpoint describes it."""

"""From a state to the pieces that the engine saves."""

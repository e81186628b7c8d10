"""From a checkpoint to a state, be it filled in place or made anew."""

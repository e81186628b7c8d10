"""How the ranks of a run talk."""

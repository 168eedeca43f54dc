"""Whether a unit is the same cell on each day."""

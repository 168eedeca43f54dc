"""From runs to one lazy design, with one first pass over them, for every regressor."""

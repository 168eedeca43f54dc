"""A user's function as a feature space."""

"""Training a network toward recorded neurons."""

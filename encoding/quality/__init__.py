"""How good each recording site is, and whether it is the same cell from day to day."""

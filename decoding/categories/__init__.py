"""Which categories were present."""

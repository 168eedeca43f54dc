"""Tables of categories."""

"""Features read straight from the responses."""

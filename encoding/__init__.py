"""Models from stimulus to response."""

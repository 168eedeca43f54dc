"""Several fits to parts of one design, which share their work."""

"""Brain-imaging formats."""

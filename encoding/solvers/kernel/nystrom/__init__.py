"""The Nyström approximation."""

"""Passages and words from responses."""

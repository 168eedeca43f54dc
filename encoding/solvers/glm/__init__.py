"""Generalised linear models of spike counts."""

"""Experiments on a fitted model."""

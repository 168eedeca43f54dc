"""Cortical surfaces and flatmaps."""

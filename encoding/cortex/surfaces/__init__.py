"""Cortical surfaces and their files."""

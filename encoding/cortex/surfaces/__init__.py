"""Cortical surfaces, their files and their regions."""

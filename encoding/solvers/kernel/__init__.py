"""Kernel ridge."""

"""Frames and pictures of a reconstruction."""

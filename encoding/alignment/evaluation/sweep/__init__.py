"""Alignments at several strengths."""

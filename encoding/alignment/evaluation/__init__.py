"""Judging networks by neurons, behaviour and robustness."""

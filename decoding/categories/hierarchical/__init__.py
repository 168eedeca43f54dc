"""Logistic regression along a graph of categories."""

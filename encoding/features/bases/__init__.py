"""Smooth basis functions, over the values of a signal or over lags."""

"""Volterra series by boosting."""

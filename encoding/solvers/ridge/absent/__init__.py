"""Targets that some runs lack, fitted from the factors of all the runs."""

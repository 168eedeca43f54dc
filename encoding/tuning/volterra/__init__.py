"""Reading a polynomial fit."""

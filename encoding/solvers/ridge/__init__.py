"""Ridge and banded ridge."""

"""Ridge from moments with no eigendecomposition, for few targets and many columns."""

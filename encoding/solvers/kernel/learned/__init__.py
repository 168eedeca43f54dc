"""Learning a kernel from the training folds: its metric, widths and weights."""

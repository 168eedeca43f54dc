"""A monotone curve after any regressor, learnt from its held-out predictions."""

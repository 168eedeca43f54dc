"""What is held out from what: folds, repeats of a stimulus, and what was trained on."""

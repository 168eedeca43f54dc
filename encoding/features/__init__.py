"""Feature spaces: a stimulus in, a Stream of named columns out."""

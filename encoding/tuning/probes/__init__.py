"""Stimuli to probe a model with."""

"""Models from response to stimulus."""

"""Searches that go beyond trying each penalty of a fixed list on each target alone."""

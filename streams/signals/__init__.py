"""Signals that are recorded beside a response, with their own time stamps and gaps."""

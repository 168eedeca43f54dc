"""Files of spike times."""

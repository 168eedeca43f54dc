"""Files of raw voltage."""

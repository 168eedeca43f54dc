"""Spikes and raw voltage: detection, binning, frame times and trials."""

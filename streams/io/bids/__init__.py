"""BIDS folders and fMRIPrep's output."""

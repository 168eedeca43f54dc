"""Cross-validated scores, noise ceilings, significance, intervals and variance partitions."""

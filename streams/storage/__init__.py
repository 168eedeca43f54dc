"""What is kept on disk: stored types, archives, fingerprints and the cache."""

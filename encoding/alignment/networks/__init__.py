"""Opening, running and saving vision networks."""

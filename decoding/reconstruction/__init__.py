"""Movies and images from a prior's likeliest clips."""

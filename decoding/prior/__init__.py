"""Libraries of clips: finding them, indexing their features, and searching them."""

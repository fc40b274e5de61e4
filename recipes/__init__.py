"""Methods assembled from the toolkit's blocks, and the scripts that run them."""

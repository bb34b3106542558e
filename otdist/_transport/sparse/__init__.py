"""Transport on the edges that dense passes select."""

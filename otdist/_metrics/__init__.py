"""The public distances."""

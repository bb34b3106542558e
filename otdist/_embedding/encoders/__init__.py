"""Frozen models that map items to features."""

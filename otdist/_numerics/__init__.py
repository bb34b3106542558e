"""Floating-point error bounds, precision settings, and dense and sparse primitives."""

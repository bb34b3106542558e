"""Comparisons, matrices, rankings and explanations of datasets, from any source."""

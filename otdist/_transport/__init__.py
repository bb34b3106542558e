"""Optimal transport: costs, and the exact and entropic solvers."""

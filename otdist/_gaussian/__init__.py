"""Moments, covariance factors and Bures distances."""

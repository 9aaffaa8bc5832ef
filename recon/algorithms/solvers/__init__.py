"""Iterative methods, on arrays that may lie in memory or on disk."""
